"""One decoder, driven by a description of a transformers model family."""
