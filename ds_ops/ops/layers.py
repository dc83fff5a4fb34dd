"""The ops between a model's attention calls. They check nothing: their caller has read the shapes off the weights."""

from torch import Tensor

from ds_ops import fallback
from ds_ops.options import Norm, Projection


def normalize(x: Tensor, norm: Norm, *, add_to: Tensor | None = None) -> Tensor:
    """The norm of x [B, S, width] or [B, S, H, width]. With `add_to`, it is added to that tensor in place."""
    return fallback.normalize(x, norm, add_to)


def project(x: Tensor, projection: Projection, *, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """The projection of x [B, S, inputs], after `norm`. With `add_to`, it is added to that tensor in place."""
    return fallback.project(x, projection, norm, add_to)
