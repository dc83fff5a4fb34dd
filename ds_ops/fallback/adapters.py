"""Low-rank adapters, one at a time. Nothing waits for a GPU, so a graph can hold it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.adapter_options import Adapters
from ds_ops.fallback.layers import activate
from ds_ops.options import Activation


def adapt(
    x: Tensor, base: Tensor, adapters: Adapters, picks: Tensor | None, activation: Activation | None, gated: bool
) -> Tensor:
    numbers = [0] if picks is None else picks.unique().tolist() if picks.is_cpu else range(len(adapters.parts))
    for number in (number for number in numbers if 0 <= number < len(adapters.parts)):
        for part, columns in zip(adapters.parts[number], base.split(list(adapters.outputs), 2), strict=True):
            if part is not None:
                change = F.linear(F.linear(x.to(part.down.dtype), part.down), part.up)
                change = change if picks is None else torch.where(picks[..., None] == number, change, 0)
                columns.add_(change, alpha=part.scale)
    return base if activation is None else activate(base, activation, gated)
