"""A fitted model beside its training rows: the summary, the draws for ArviZ, and the figures."""
