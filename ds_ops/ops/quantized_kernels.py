"""Chooses and launches the kernels for a projection with quantised weights."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.fallback import quantized
from ds_ops.ops import layer_kernels
from ds_ops.ops.kernels import dense_norm, is_hopper, launches, load
from ds_ops.ops.layer_kernels import ACTIVATIONS, MAX_PROJECTED_TOKENS, result_for
from ds_ops.options import Norm, Projection, QuantizedWeight

MAX_UNROUNDED_TOKENS = 128  # for more, 16-bit products take longer than reading FP8 weights
MAX_DECODED_TOKENS = 512  # for more, cuBLAS makes up for the time of expanding the weights
# Other GPUs than Hopper read the codes again for every few tokens, while that is less than expanding them would move.
_EXPANSION_BITS = 32
_LOADED_INPUTS = 8  # by a thread of any kernel
_STORED_OUTPUTS = 8  # by a thread of the kernel in tiles


def project(x: Tensor, projection: Projection, norm: Norm | None, add_to: Tensor | None) -> Tensor:
    weights, _, activation, gated, *_ = projection
    if not _are_alike(weights):
        return _part_by_part(_normalized(x, norm), projection, add_to)
    if weights[0].order is not None:
        x, norm = quantized.in_order(_normalized(x, norm), weights[0]), None
        projection = projection._replace(weights=tuple(map(quantized.without_order, weights)))
    if short := -x.shape[2] % _LOADED_INPUTS:  # rows of codes are filled up already
        x, norm = F.pad(_normalized(x, norm), (0, short)), None
        wider = (weight._replace(shape=(weight.shape[0], x.shape[2])) for weight in projection.weights)
        projection = projection._replace(weights=tuple(wider))
    x = x.contiguous()
    if gated and len(weights) == 1:
        projection = _in_halves(projection)
    if not _may_activate(x, projection):
        products = project(x, projection._replace(activation=None, gated=False), norm, None)
        return layer_kernels.finish(products, activation, gated, add_to)

    if x.dtype is not torch.float32 and (out := _with_norm(x, projection, norm, add_to)) is not None:
        return out
    x = _normalized(x, norm)
    if x.dtype is not torch.float32 and (out := _without_norm(x, projection, add_to)) is not None:
        return out
    # Our kernels read weights while the kernel before them runs, so only cuBLAS can take ones that it has just written.
    if x.dtype is torch.float32:
        return _in_float32(x, projection, add_to)
    return layer_kernels.project_in_cublas(x, _expanded(x, projection), add_to)


def expand(weights: tuple[QuantizedWeight, ...], dtype: torch.dtype) -> Tensor:
    """Matrices that are alike and have no `order`, one below the other."""
    first = weights[0]
    out = first.codes.new_empty(sum(weight.shape[0] for weight in weights), first.shape[1], dtype=dtype)
    _binding("expand", out, first).expand(out, weights)
    launches["expand"] += 1
    return out


def round_tokens(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor] | None:
    """The FP8 codes [B x S, whole runs] and the scales [B x S] of a dense x. None if the kernel cannot read it."""
    tokens, width = x.shape[0] * x.shape[1], -(-x.shape[2] // quantized.RUN) * quantized.RUN
    codes, scales = x.new_empty(tokens, width, dtype=torch.uint8), x.new_empty(tokens, dtype=torch.float32)
    if not load("round_tokens", x.device, x.dtype).binding.round_tokens(codes, scales, x, norm and dense_norm(norm)):
        return None
    launches["round_tokens"] += 1
    return codes, scales


def _with_norm(x: Tensor, projection: Projection, norm: Norm | None, add_to: Tensor | None) -> Tensor | None:
    """On the kernels that compute a norm themselves."""
    if layer_kernels.is_few(x, projection, norm):
        return _launch("project", x, projection, norm, add_to, add_to is not None)
    if _rounds_tokens(x, projection) and (rounded := round_tokens(x, norm)):
        return _launch("project_tiles_hopper", x, projection, None, add_to, add_to is not None, rounded)
    return None


def _without_norm(x: Tensor, projection: Projection, add_to: Tensor | None) -> Tensor | None:
    tokens, adds = x.shape[0] * x.shape[1], add_to is not None
    if is_hopper(x.device):
        return _launch("project_hopper", x, projection, None, add_to, adds) if tokens <= MAX_DECODED_TOKENS else None
    most_reads = min(tokens, _EXPANSION_BITS // quantized.BITS[projection.weights[0].format])
    if (fewest_reads := -(-tokens // MAX_PROJECTED_TOKENS)) > most_reads:
        return None
    out = result_for(x, _outputs(projection)) if add_to is None else add_to
    for reads in range(fewest_reads, most_reads + 1):
        slices = zip(*(each.view(1, tokens, -1).tensor_split(reads, 1) for each in (x, out)), strict=True)
        # Only the first, which is the largest, can lack the room.
        if all(_launch("project", own_x, projection, None, own_out, adds) is not None for own_x, own_out in slices):
            return out
    return None


def _launch(
    kernel: str,
    x: Tensor,
    projection: Projection,
    norm: Norm | None,
    out: Tensor | None,
    adds: bool,
    rounded: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor | None:
    """None, with nothing launched, if the kernel cannot take the call."""
    binding, activation = _binding(kernel, x, projection.weights[0]), ACTIVATIONS.index(projection.activation)
    out = result_for(x, _outputs(projection)) if out is None else out
    if not binding.project_quantized(out, adds, x, norm, projection, activation, *rounded):
        return None
    launches[kernel] += 1
    return out


def _are_alike(weights: tuple[Tensor | QuantizedWeight, ...]) -> bool:
    """Whether one launch can read them all."""
    return len(set(map(_kind, weights))) == 1


def _kind(weight: Tensor | QuantizedWeight) -> tuple[object, ...] | None:
    if isinstance(weight, QuantizedWeight):
        return weight.format, weight.group, weight.scale_rows, weight.rounds_tokens, id(weight.order)
    return None


def _rounds_tokens(x: Tensor, projection: Projection) -> bool:
    first = projection.weights[0]
    if not first.rounds_tokens or x.shape[0] * x.shape[1] <= MAX_UNROUNDED_TOKENS:
        return False
    has_kernel = first.format == "fp8" and (first.scale_rows > 1 or not first.group) and is_hopper(x.device)
    unit = first.scale_rows // 2 if first.group else _STORED_OUTPUTS  # half a tile lies in one block of scales
    return has_kernel and all(weight.shape[0] % unit == 0 for weight in projection.weights)


def _may_activate(x: Tensor, projection: Projection) -> bool:
    """Whether the kernel that computes the products can apply the activation too."""
    if projection.activation is None:
        return True
    if projection.activation not in ACTIVATIONS:
        return False
    return len(projection.weights) == 2 if projection.gated else not _rounds_tokens(x, projection)


def _in_halves(projection: Projection) -> Projection:
    """One gated matrix as two, unless a block of scales lies across them."""
    (weight,), (bias,), *_ = projection
    half = weight.shape[0] // 2
    if half % weight.scale_rows:
        return projection
    halves = quantized.rows_of(weight, 0, half), quantized.rows_of(weight, half, 2 * half)
    return projection._replace(weights=halves, biases=(None, None) if bias is None else bias.chunk(2))


def _part_by_part(x: Tensor, projection: Projection, add_to: Tensor | None) -> Tensor:
    weights, biases, activation, gated, *_ = projection
    runs = groupby(zip(weights, biases, strict=True), lambda pair: _kind(pair[0]))
    parts: list[Projection] = [Projection(*zip(*alike, strict=True)) for _, alike in runs]
    products = [(project if part.is_quantized else layer_kernels.project)(x, part, None, None) for part in parts]
    return layer_kernels.finish(torch.cat(products, -1), activation, gated, add_to)


def _in_float32(x: Tensor, projection: Projection, add_to: Tensor | None) -> Tensor:
    """With a bias, cuBLAS may sum a long row in one chain, whose error is some times larger."""
    weights, biases, activation, gated, *_ = projection
    products = F.linear(x, expand(weights, x.dtype))
    for part, bias in zip(products.split([weight.shape[0] for weight in weights], -1), biases, strict=True):
        if bias is not None:
            part += bias
    return layer_kernels.finish(products, activation, gated, add_to)


def _expanded(x: Tensor, projection: Projection) -> Projection[Tensor]:
    weights, biases, *_ = projection
    plain = expand(weights, x.dtype)
    if all(bias is None for bias in biases):
        return projection._replace(weights=(plain,), biases=(None,))
    return projection._replace(weights=plain.split([weight.shape[0] for weight in weights]))


def _normalized(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else layer_kernels.normalize(x, norm, None)


def _outputs(projection: Projection) -> int:
    return sum(weight.shape[0] for weight in projection.weights) >> projection.gated


def _binding(kernel: str, like: Tensor, weight: QuantizedWeight) -> Any:
    return load(kernel, like.device, like.dtype, weights=weight.format, group=weight.group).binding
