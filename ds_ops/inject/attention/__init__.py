"""The attention tier: a model keeps its modules, and gets ds_ops' attention."""
