"""Rounds, in which a pass checks some drafted tokens for each sequence."""
