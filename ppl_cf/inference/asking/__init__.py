"""From a checked question to an estimate or to particles: rows, targets, and the choice of a method."""
