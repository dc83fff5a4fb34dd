"""Quantised linear layers: their module, their formats in checkpoints, and rounding."""
