"""Samplers for long stories and many noises. They abduct on a tape of the model, which the handlers then check."""
