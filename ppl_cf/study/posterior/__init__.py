"""A posterior over response functions, as an SCM."""
