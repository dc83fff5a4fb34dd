"""The fused tier: `forward` and `generate` on ds_ops' decoder."""
