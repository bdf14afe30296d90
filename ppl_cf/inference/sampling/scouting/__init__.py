"""Look from the evidence's side, since no diagnostic of a sampler can see what it never visited."""
