"""What a model computes between its attention calls: norms, projections, activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.fallback import quantized
from ds_ops.options import Activation, Norm, Projection, QuantizedWeight

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def normalize(x: Tensor, norm: Norm, add_to: Tensor | None, sum_scale: Tensor | None = None) -> Tensor:
    centred, weight, bias, eps, offset = norm
    dtype, shape = x.dtype, x.shape[-1:]
    if offset and weight is not None:  # in half precision the sum would lose most of the weight's digits
        x, weight = x.float(), weight.float() + offset
    x = torch.layer_norm(x, shape, weight, bias, eps) if centred else torch.rms_norm(x, shape, weight, eps)
    if add_to is None:
        return x.to(dtype)
    return add_to.add_(x) if sum_scale is None else add_to.add_(x).mul_(sum_scale)


def normalize_heads(q: Tensor, q_norm: Norm, k: Tensor, k_norm: Norm) -> tuple[Tensor, Tensor]:
    return normalize(q, q_norm, None), normalize(k, k_norm, None)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    function = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
    if not gated:
        return function(x)
    gate, scaled = x.chunk(2, -1)
    return function(gate) * scaled


def gate(x: Tensor, gates: Tensor) -> Tensor:
    return x.mul_(gates.sigmoid())


def project(x: Tensor, projection: Projection, norm: Norm | None, add_to: Tensor | None) -> Tensor:
    weights, biases, activation, gated, *_ = projection.in_plain_form()
    x = x if norm is None else normalize(x, norm, None)
    parts = [_linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    x = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if activation is not None:
        x = activate(x, activation, gated)
    return x if add_to is None else add_to.add_(x)


def _linear(x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
    return quantized.linear(x, weight, bias) if isinstance(weight, QuantizedWeight) else F.linear(x, weight, bias)


def project_with_norm(x: Tensor, projection: Projection, norm: Norm) -> tuple[Tensor, Tensor]:
    normed = normalize(x, norm, None)
    return project(normed, projection, None, None), normed


def embed(table: Tensor, ids: Tensor, offset: int, add_to: Tensor | None) -> Tensor:
    rows = ids + offset if offset else ids
    known = rows.clamp(0, len(table) - 1)
    found = torch.embedding(table, known).masked_fill_((known != rows)[..., None], torch.nan)
    return found if add_to is None else add_to.add_(found)
