"""Keys and values in an FP8 cache. The fallback moves them as bytes, which all of torch's indexing takes."""

import torch
from torch import Tensor

from ds_ops.options import FP8, CacheScales

_LARGEST = torch.finfo(FP8).max


def to_codes(vectors: Tensor, scale: Tensor) -> Tensor:
    """Rounds vectors [..., Hkv, D] to uint8. A value that is too large saturates, and a NaN stays one."""
    return (vectors.float() / scale.view(-1, 1)).clamp_(-_LARGEST, _LARGEST).to(FP8).view(torch.uint8)


def from_codes(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a cache [B, Hkv, T, D], in float32 or float64."""
    return codes.view(FP8).to(dtype).mul_(scale.view(-1, 1, 1))


def as_stored(k: Tensor, v: Tensor, scales: CacheScales | None) -> tuple[Tensor, Tensor]:
    """New K and V [..., Hkv, D], as their cache holds them."""
    return (k, v) if scales is None else (to_codes(k, scales.keys), to_codes(v, scales.values))
