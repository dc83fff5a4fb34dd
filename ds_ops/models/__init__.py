"""The decoder that all families run on, and its parts; and the vision layer, GLIDE and Megatron's checkpoints."""
