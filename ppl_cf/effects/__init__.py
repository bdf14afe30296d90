"""Treatment effects from a table of covariates, a treatment and an outcome."""
