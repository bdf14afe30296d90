"""Counterfactuals from a graph and discrete data."""
