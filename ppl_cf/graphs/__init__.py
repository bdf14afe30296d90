"""Graphs, apart from any model or data."""
