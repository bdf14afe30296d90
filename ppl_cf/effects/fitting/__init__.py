"""The stages that lead from checked rows to a posterior."""
