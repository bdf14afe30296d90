"""Gibbs sampling over which features each head holds, with their weights integrated out."""
