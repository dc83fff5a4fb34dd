"""Reads published EAGLE-3 drafters, in the original layout and in that of `speculators`."""
