"""The `checkpoint=` setting of `init_inference`."""
