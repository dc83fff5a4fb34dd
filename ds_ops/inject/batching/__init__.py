"""Continuous batching on an engine: the `Batcher`, and transformers' `generate_batch` on it."""
