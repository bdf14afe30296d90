"""From what a study shows to bounds on a query, and to their sampling error."""
