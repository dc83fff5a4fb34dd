"""Reads checkpoints: that of `init_inference`'s `checkpoint=`, and those that transformers is not left to read."""
