"""Causal stories, one to a file. Each is an ordinary Pyro function named after its file."""
