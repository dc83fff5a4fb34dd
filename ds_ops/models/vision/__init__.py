"""The attention layer of a vision tower."""

from ds_ops.models.vision.layer import VisionAttention

__all__ = ["VisionAttention"]
