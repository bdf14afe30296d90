"""Answers, their diagnostics and their export to ArviZ."""
