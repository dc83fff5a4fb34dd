"""The PyTorch path, for any device: bias-add, transform, bmm, softmax, bmm, transform. It takes checked inputs."""

from ds_ops.fallback.attention import attend
from ds_ops.fallback.cache import attend_cached, move, with_norms_applied
from ds_ops.fallback.choose import choose
from ds_ops.fallback.layers import activate, embed, gate, normalize, normalize_heads, project, project_with_norm
from ds_ops.fallback.pages import lacking_pages
from ds_ops.fallback.rotary import turn
from ds_ops.fallback.transforms import bias_add_transform_0213, transform4d_0213
from ds_ops.fallback.weights import softmax

__all__ = [
    "activate",
    "attend",
    "attend_cached",
    "bias_add_transform_0213",
    "choose",
    "embed",
    "gate",
    "lacking_pages",
    "move",
    "normalize",
    "normalize_heads",
    "project",
    "project_with_norm",
    "softmax",
    "transform4d_0213",
    "turn",
    "with_norms_applied",
]
