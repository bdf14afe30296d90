"""Query text to terms and worlds."""
