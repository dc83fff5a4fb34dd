"""Rounds a matrix to the nearest codes, with no calibration."""

import torch
from torch import Tensor

from ds_ops.fallback.quantized import CODE_DTYPES, GROUPS, Codes
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.options import WeightFormat

_SLAB = 2**22  # the weights that are held in float32 at a time
_LARGEST = {"fp8": 448, "int8": 127, "int4": 15}


def scheme_for(name: WeightFormat, inputs: int) -> Scheme:
    if name != "int4":
        return Scheme(name, rounds_tokens=name == "fp8")
    # compressed-tensors reads only whole groups.
    return Scheme(name, width=next((size for size in GROUPS if inputs % size == 0), None), has_zeros=True)


def rounded(weight: Tensor, scheme: Scheme, device: torch.device) -> Codes:
    """On `device`, of a weight [outputs, inputs] that may lie elsewhere. NaN or infinity in it shows in the scales."""
    name, (outputs, inputs) = scheme.format, weight.shape
    block, shape, step = scheme.block(outputs, inputs), scheme.scales_shape(outputs, inputs), max(_SLAB // inputs, 1)
    codes = torch.empty(outputs, inputs, dtype=CODE_DTYPES[name], device=device)
    scales = torch.empty(shape, dtype=torch.float32, device=device)
    zeros = torch.empty(shape, dtype=torch.uint8, device=device) if scheme.has_zeros else None
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        values = weight[rows].detach().to(device).float().unflatten(1, (-1, block[1]))
        low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
        scale = _scale((torch.maximum(high, -low) if zeros is None else high - low) / _LARGEST[name])
        values = values / scale if name == "fp8" else (values / scale).round_()
        if zeros is not None:
            zero = (-low / scale).round_()
            zeros[rows], values = zero[..., 0], values.add_(zero).clamp_(0, _LARGEST[name])
        codes[rows], scales[rows] = values.flatten(1), scale[..., 0]
    return Codes(name, codes, scales, block, zeros, None, scheme.rounds_tokens)


def _scale(least: Tensor) -> Tensor:
    """Rounded up to a bfloat16, so that a model of any dtype stores it exactly and no weight is clipped."""
    upward = ((least.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return upward.where(least.isfinite(), least).masked_fill_(least < torch.finfo(torch.float32).tiny, 1)
