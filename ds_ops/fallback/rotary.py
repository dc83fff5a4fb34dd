"""The rotary embedding."""

import torch
from torch import Tensor

from ds_ops.options import Rotation


def rotate(q: Tensor, k: Tensor | None, positions: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor | None]:
    """Rotates q [B, S, H, D] and k [B, S, Hkv, D] to `positions` [B or 1, S], in float32, and rounds them once."""
    # As one tensor, q and k take half as many calls, and calls are most of a decode step's time on a CPU.
    both = q if k is None else torch.cat((q.float(), k.float()), 2)  # autocast refuses some other dtypes
    both = turn(both, positions[:, :, None] * rotation.inv_freq, rotation.interleaved, rotation.scale).to(q.dtype)
    if k is None:
        return both, None
    q, k = both.split_with_sizes((q.shape[2], k.shape[2]), 2)
    return q, k


def turn(vectors: Tensor, angles: Tensor, interleaved: bool, scale: float = 1.0) -> Tensor:
    """Turns vectors [B, S, H, D] by angles [B or 1, S, R / 2], in float32. Autograd can follow it."""
    angles = angles[:, :, None]
    cos, sin = angles.cos(), angles.sin()
    if scale != 1:
        cos, sin = cos * scale, sin * scale

    turned = vectors.clone(memory_format=torch.contiguous_format)
    pairs = angles.shape[3]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = vectors[..., first], vectors[..., second]
    turned[..., first] = (x * cos).addcmul_(y, sin, value=-1)
    turned[..., second] = (y * cos).addcmul_(x, sin)
    return turned
