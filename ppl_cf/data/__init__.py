"""The one reader of tables: what a cell means, whichever entry point it is given to."""
