"""Stateless attention ops: check, then kernel or fallback."""

from ds_ops.ops.choice import MAX_HEAD_SIZE, Path, has_extension, path, prepare
from ds_ops.ops.eager import fused_decode
from ds_ops.ops.functional import attention, attention_with_cache
from ds_ops.ops.layers import normalize, project
from ds_ops.ops.masks import as_mask
from ds_ops.ops.rotary import Rotary
from ds_ops.ops.routing import attend, attend_cached, softmax

__all__ = [
    "MAX_HEAD_SIZE",
    "Path",
    "Rotary",
    "as_mask",
    "attend",
    "attend_cached",
    "attention",
    "attention_with_cache",
    "fused_decode",
    "has_extension",
    "normalize",
    "path",
    "prepare",
    "project",
    "softmax",
]
