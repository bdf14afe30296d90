"""Figures, in matplotlib. Imported only when something is drawn."""
