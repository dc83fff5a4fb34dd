"""The rotary embedding that users hand to `attention_with_cache`."""

import math

import torch
from torch import Tensor

from ds_ops.ops.checks import check_is_tensor
from ds_ops.options import Rotation


class Rotary:
    """Turns the first `2 * len(inv_freq)` channels of each head, pair i by the angle `position * inv_freq[i]`.

    Pair i is channels i and i + len(inv_freq), or with `interleaved` 2i and 2i + 1. `scale` multiplies cos and sin.
    The frequencies are kept in float32, and serve tensors on any device.
    """

    def __init__(self, inv_freq: Tensor, interleaved: bool = False, scale: float = 1.0) -> None:
        check_is_tensor("inv_freq", inv_freq)
        if inv_freq.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"inv_freq must be torch.float32, not {inv_freq.dtype}, which gives wrong angles at far positions: "
                "compute the frequencies again in float32, since a cast back does not restore them"
            )
        if inv_freq.dim() != 1 or len(inv_freq) == 0:
            raise ValueError(f"inv_freq must be a vector of at least 1 frequency, not {list(inv_freq.shape)}")
        if not -math.inf < scale < math.inf:
            raise ValueError(f"scale must be finite, not {scale}")
        self._inv_freq = inv_freq.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        self._interleaved = bool(interleaved)
        self._scale = float(scale)
        self._copies: dict[str, Tensor] = {}

    @property
    def inv_freq(self) -> Tensor:
        return self._inv_freq

    @property
    def interleaved(self) -> bool:
        return self._interleaved

    @property
    def scale(self) -> float:
        return self._scale

    def __repr__(self) -> str:
        return f"Rotary({len(self._inv_freq)} frequencies, interleaved={self._interleaved}, scale={self._scale})"


def rotation_on(device: torch.device, rotary: Rotary, positions: Tensor | None) -> Rotation:
    """The rotary for a call on a device. Its frequencies are copied there once."""
    inv_freq = rotary._inv_freq
    if inv_freq.device != device:
        name = str(device)
        if name in rotary._copies:
            inv_freq = rotary._copies[name]
        else:
            inv_freq = inv_freq.to(device)
            if type(inv_freq) is Tensor:  # a tracer's stand-in must not outlive its trace
                rotary._copies[name] = inv_freq
    return Rotation(inv_freq, rotary._interleaved, rotary._scale, positions)
