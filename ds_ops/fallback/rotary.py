"""The rotary embedding."""

import torch
from torch import Tensor

from ds_ops.options import Rotation


def rotate(q: Tensor, k: Tensor | None, positions: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor | None]:
    """Rotates q [B, S, H, D] and k [B, S, Hkv, D] to `positions` [B or 1, S], in float32, and rounds them once."""
    angles = positions[:, :, None, None] * rotation.inv_freq
    cos, sin = angles.cos(), angles.sin()
    if rotation.scale != 1:
        cos, sin = cos * rotation.scale, sin * rotation.scale

    # As one tensor, q and k take half as many calls, and calls are most of a decode step's time on a CPU.
    both = q.to(torch.float32, copy=True) if k is None else torch.cat((q.float(), k.float()), 2)
    pairs = angles.shape[3]
    if rotation.interleaved:
        x, y = both[..., 0 : 2 * pairs : 2], both[..., 1 : 2 * pairs : 2]
    else:
        x, y = both[..., :pairs], both[..., pairs : 2 * pairs]
    x_sin = x * sin
    x.mul_(cos).addcmul_(y, sin, value=-1)
    y.mul_(cos).add_(x_sin)

    both = both.to(q.dtype)
    if k is None:
        return both, None
    q, k = both.split_with_sizes((q.shape[2], k.shape[2]), 2)
    return q, k
