"""Why it happened, and what would have changed it. Each answer is many counterfactuals on one abduction."""
