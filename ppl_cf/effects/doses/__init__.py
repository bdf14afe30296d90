"""A treatment that is an amount. The dose is one more input of a model with a single arm."""
