"""From effects to decisions: groups, ratios, assignments, held-out checks and sensitivity."""
