"""Runs batches through a decoder: decode steps as CUDA graphs, sampling, the generation loop and speculation."""
