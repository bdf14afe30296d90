"""The mechanisms of a discrete model, as tables."""
