"""Reads transformers' models and checkpoints: the family table, and what a decoder is built from."""
