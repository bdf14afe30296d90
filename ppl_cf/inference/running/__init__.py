"""Running one world for a batch of particles."""
