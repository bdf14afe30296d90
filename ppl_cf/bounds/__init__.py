"""The least and greatest answers over response functions: polynomials, polytopes and solvers."""
