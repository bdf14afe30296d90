"""What a Pyro model says: its sites, parents, tables and hidden noise."""
