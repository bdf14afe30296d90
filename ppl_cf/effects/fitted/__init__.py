"""The parts of a fitted model: all that prediction needs, and all that is saved."""
