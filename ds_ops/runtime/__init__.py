"""Decode steps as CUDA graphs, and the loop that generates with them."""
