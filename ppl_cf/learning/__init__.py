"""An SCM learned from a graph and a table."""
