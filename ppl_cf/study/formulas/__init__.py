"""Why an answer is identified: its formula, or the obstacle to one."""
