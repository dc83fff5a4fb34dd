"""ALiBi as BLOOM has it."""

import torch
from torch import Tensor


def slopes(heads: int, device: torch.device) -> Tensor:
    """float32 [1, H]. A power of two of heads fall evenly to 2^-8; further heads take the steps half way between."""
    even = 1 << (heads.bit_length() - 1)
    steps = [*range(1, even + 1), *(head + 0.5 for head in range(heads - even))]
    return torch.tensor([[2 ** (-8 * step / even) for step in steps]], dtype=torch.float32, device=device)


def gap_bias(slopes: Tensor, mask: Tensor) -> Tensor | None:
    """The key bias that takes padding out of the distances, for a mask [B, 1, 1, T]. Left padding needs none."""
    padding = ~mask
    padding_after = (padding.sum(3, keepdim=True) - padding.cumsum(3)) * mask
    return slopes[:, :, None, None] * padding_after if padding_after.any() else None
