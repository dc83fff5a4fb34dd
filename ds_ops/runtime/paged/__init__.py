"""Runs flat batches on a pool of pages, for sequences that join and leave at every step."""
