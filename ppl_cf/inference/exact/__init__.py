"""Exact methods: variable elimination on the twin network, and enumeration of the noise."""
