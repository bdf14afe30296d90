"""Approximate methods, which draw the noise and report their own error."""
