"""Launches the kernels of csrc/layers, and cuBLAS for the projections that they leave."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ds_ops import fallback
from ds_ops.ops.kernels import dense_norm, empty, is_hopper, launches, load
from ds_ops.options import FP8, Activation, Norm, Projection

ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")  # in the order of csrc/layer_params.h
MAX_PROJECTED_TOKENS = 8
MAX_STAGED_BYTES = 2**15
# On Hopper the kernel in tiles takes over from here. A gate's large matrices fill the GPU with its tiles sooner.
MAX_JOINED_TOKENS, MAX_GATED_TOKENS = 256, 127
MAX_OUTPUT_TOKENS = 128  # of an output projection. For more, cuBLAS is as fast


def normalize(x: Tensor, norm: Norm, add_to: Tensor | None, sum_scale: Tensor | None = None) -> Tensor:
    if sum_scale is not None and sum_scale.dtype is not x.dtype:
        return normalize(x, norm, add_to).mul_(sum_scale)
    binding = _binding("normalize", x)
    out = result_for(x, x.shape[-1]) if add_to is None else add_to
    binding.normalize(out, add_to is not None, x if x.stride(-1) == 1 else x.contiguous(), dense_norm(norm), sum_scale)
    launches["normalize"] += 1
    return out


def embed(table: Tensor, ids: Tensor, offset: int, add_to: Tensor | None) -> Tensor:
    if not table.is_contiguous():
        return fallback.embed(table, ids, offset, add_to)
    binding = _binding("embed", table)
    out = table.new_empty(*ids.shape, table.shape[1]) if add_to is None else add_to
    binding.embed(out, add_to is not None, ids.long(), table, offset)
    launches["embed"] += 1
    return out


def project(x: Tensor, projection: Projection, norm: Norm | None, add_to: Tensor | None) -> Tensor:
    x = x.contiguous()
    is_quick = is_few(x, projection, norm) and not _crowds_rings(x, projection, norm)
    if is_quick and (out := _project("project", x, projection, norm, add_to)) is not None:
        return out

    if norm is not None:
        x = normalize(x, norm, None)
    projection = projection.in_plain_form()
    if (kernel := _hopper_kernel(x, projection)) and (out := _project(kernel, x, projection, None, add_to)) is not None:
        return out
    return project_in_cublas(x, projection, add_to)


def project_in_cublas(x: Tensor, projection: Projection[Tensor], add_to: Tensor | None) -> Tensor:
    weights, biases, activation, gated, *_ = projection
    batch, tokens, inputs = x.shape
    if add_to is not None and len(weights) == 1 and biases[0] is None and activation is None:
        add_to.view(batch * tokens, -1).addmm_(x.view(-1, inputs), weights[0].t())
        return add_to
    x = linear(x, weights[0], biases[0]) if len(weights) == 1 else _side_by_side(x, weights, biases)
    return finish(x, activation, gated, add_to)


def finish(x: Tensor, activation: Activation | None, gated: bool, add_to: Tensor | None) -> Tensor:
    """What follows a projection's products."""
    if activation is not None:
        x = _activate(x, activation, gated)
    return x if add_to is None else add_to.add_(x)


def project_with_norm(x: Tensor, projection: Projection, norm: Norm) -> tuple[Tensor, Tensor]:
    if is_few(x, projection, norm):
        normed = result_for(x, x.shape[2])
        if (out := _project("project", x.contiguous(), projection, norm, None, normed)) is not None:
            return out, normed
    normed = normalize(x, norm, None)
    return project(normed, projection, None, None), normed


def gate(x: Tensor, gates: Tensor) -> Tensor:
    if not _binding("gate", x).gate(x, gates):
        return fallback.gate(x, gates)
    launches["gate"] += 1
    return x


def move(caches: list[Tensor], places: Tensor, slots: Tensor, path: Tensor) -> None:
    _, kv_heads, _, head_size = caches[0].shape
    is_fp8 = caches[0].dtype is FP8
    binding = load("move", places.device, torch.float16 if is_fp8 else caches[0].dtype, fp8_cache=is_fp8).binding
    binding.move(places, slots.contiguous(), path, kv_heads, head_size)
    launches["move"] += 1


def is_few(x: Tensor, projection: Projection, norm: Norm | None) -> bool:
    """Whether to try the kernel for few tokens."""
    batch, tokens, _ = x.shape
    may_fuse = x.dtype is not torch.float32 and projection.activation in ACTIVATIONS
    # The kernel reads the norm while earlier kernels still run, so it cannot take a copy that one of them makes.
    return may_fuse and batch * tokens <= MAX_PROJECTED_TOKENS and (norm is None or dense_norm(norm) is norm)


def _crowds_rings(x: Tensor, projection: Projection, norm: Norm | None) -> bool:
    """Whether the tokens would take so much of that kernel's shared memory that a norm and Hopper's are quicker."""
    return norm is not None and x.nbytes > MAX_STAGED_BYTES and _hopper_kernel(x, projection) is not None


def _hopper_kernel(x: Tensor, projection: Projection) -> str | None:
    """Ours serves where cuBLAS would need several launches, or one more for the gate or to sum its splits."""
    weights, _, activation, gated, is_output, *_ = projection
    if x.dtype is torch.float32 or activation not in ACTIVATIONS or not is_hopper(x.device):
        return None
    if (tokens := x.shape[0] * x.shape[1]) <= (MAX_GATED_TOKENS if gated else MAX_JOINED_TOKENS):
        return "project_hopper" if len(weights) > 1 or (is_output and tokens <= MAX_OUTPUT_TOKENS) else None
    return "project_tiles_hopper" if len(weights) > 1 or gated else None


def _project(
    kernel: str,
    x: Tensor,
    projection: Projection,
    norm: Norm | None,
    add_to: Tensor | None,
    normed: Tensor | None = None,
) -> Tensor | None:
    """None, with nothing launched, if the kernel cannot take these weights or this many tokens."""
    weights, _, activation, gated, _, by_input, *_ = projection
    binding, rows = _binding(kernel, x), weights[0].shape[1] if by_input else _row_count(weights)
    out = result_for(x, rows >> gated) if add_to is None else add_to
    if not binding.project(out, add_to is not None, x, norm, normed, projection, ACTIVATIONS.index(activation)):
        return None
    launches[kernel] += 1
    return out


def result_for(x: Tensor, width: int) -> Tensor:
    """A dense tensor of x's shape, but for its last axis."""
    if len(shape := x.shape) != 3:
        return x.new_empty(*shape[:-1], width)
    return empty(x, (shape[0], shape[1], width), (shape[1] * width, width, 1))


def _row_count(weights: tuple[Tensor, ...]) -> int:
    return weights[0].shape[0] if len(weights) == 1 else sum([weight.shape[0] for weight in weights])


def _side_by_side(x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...]) -> Tensor:
    """Has cuBLAS write each product straight to its columns of the result."""
    out, rows = result_for(x, _row_count(weights)), x.flatten(0, 1)
    columns = out.flatten(0, 1).split_with_sizes([weight.shape[0] for weight in weights], 1)
    for weight, bias, part in zip(weights, biases, columns, strict=True):
        if bias is None:
            torch.mm(rows, weight.t(), out=part)
        else:
            torch.addmm(bias, rows, weight.t(), out=part)
    return out


def _activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if activation not in ACTIVATIONS:
        return fallback.activate(x, activation, gated)
    out = result_for(x, x.shape[2] >> gated)
    _binding("activate", x).activate(out, x, ACTIVATIONS.index(activation), gated)
    launches["activate"] += 1
    return out


def _binding(kernel: str, like: Tensor) -> Any:
    return load(kernel, like.device, like.dtype).binding
