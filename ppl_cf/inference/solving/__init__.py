"""Exact evidence on continuous sites, which is met by solving for their noise."""
