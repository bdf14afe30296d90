"""Abduction by each method, the shared action and prediction steps, and the twin network."""
