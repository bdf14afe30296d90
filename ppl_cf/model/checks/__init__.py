"""Whether a reading of a model can be trusted: for this question, with these draws, and still."""
