"""Phi(x): the features of the covariates, and surfaces made of them."""
