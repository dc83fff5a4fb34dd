"""A projection with low-rank adapters, of which each token may have its own, and the launch of csrc/adapters."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ds_ops.adapter_options import Adapters, LowRank
from ds_ops.fallback import adapters as fallback
from ds_ops.ops import layers
from ds_ops.ops.kernels import launches, load
from ds_ops.ops.layer_kernels import ACTIVATIONS, finish, result_for
from ds_ops.options import Activation, Norm, Projection

_MOST_PARTS = 4
_PIECE = 8  # the elements that the kernels move at a time
_RANK_UNIT = 16
_SPLIT_INPUTS, _MOST_SPLITS, _MOST_SPLIT_TOKENS = 1024, 16, 256  # blocks share the inputs of few tokens


def adapters_of(parts: Sequence[Sequence[LowRank | None]], projection: Projection, dtype: torch.dtype) -> Adapters:
    """For a projection of tokens in that dtype. It copies a table to the device, so it is no part of a step."""
    inputs, outputs = projection.weights[0].shape[1], tuple(weight.shape[0] for weight in projection.weights)
    device, entries, ranks = projection.weights[0].device, [], []
    fits = dtype is not torch.float32 and len(outputs) <= _MOST_PARTS and device.type == "cuda"
    fits &= not any(width % _PIECE for width in (inputs, *outputs, sum(outputs) >> projection.gated))
    fits &= not projection.gated or outputs[1:] in ((), outputs[:1])
    for own in parts:
        for part, rows in zip(own, outputs, strict=True):
            if part is None:
                entries.append((0, 0, 0, 0))
                continue
            down, up, scale = part
            if (down.shape[1:], up.shape, down.device, up.device) != ((inputs,), (rows, len(down)), device, device):
                raise ValueError(
                    f"an adapter has weights {list(down.shape)} and {list(up.shape)} on {down.device}, and its layer "
                    f"has {inputs} inputs and {rows} outputs on {device}: use an adapter that was made for this model"
                )
            fits &= all(each.dtype is dtype and each.is_contiguous() and not each.data_ptr() % 16 for each in part[:2])
            entries.append((down.data_ptr(), up.data_ptr(), len(down), struct.unpack("q", struct.pack("d", scale))[0]))
            ranks.append(len(down))
    table = torch.tensor(entries, dtype=torch.int64, device=device) if fits and ranks else None
    return Adapters(tuple(map(tuple, parts)), outputs, max(ranks, default=0), table)


def project_adapted(
    x: Tensor,
    projection: Projection,
    adapters: Adapters,
    picks: Tensor | None = None,
    *,
    norm: Norm | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """`project`, with each token's adapter added before the activation.

    `picks`, int32 [B, S], numbers them; any number that is no adapter's means none. Without it all take the first.
    """
    activation, gated = projection.activation, projection.gated
    linear = projection._replace(activation=None, gated=False)
    if activation is not None and add_to is not None:
        return add_to.add_(project_adapted(x, projection, adapters, picks, norm=norm))
    if norm is not None and add_to is None and not projection.is_quantized:
        base, x = layers.project_with_norm(x, linear, norm)
    else:
        x = x if norm is None else layers.normalize(x, norm)
        base = layers.project(x, linear, add_to=add_to)
    kernel = fallback.adapt if adapters.table is None else _launch
    return layers.run_on(kernel, fallback.adapt, x, base, adapters, picks, activation, gated)


def _launch(
    x: Tensor, base: Tensor, adapters: Adapters, picks: Tensor | None, activation: Activation | None, gated: bool
) -> Tensor:
    if activation not in ACTIVATIONS:
        return finish(_launch(x, base, adapters, picks, None, False), activation, gated, None)
    binding, tokens = load("adapt", x.device, x.dtype).binding, x.shape[0] * x.shape[1]
    splits = min(-(-x.shape[2] // _SPLIT_INPUTS), _MOST_SPLITS) if tokens <= _MOST_SPLIT_TOKENS else 1
    ranks = -(-adapters.most_rank // _RANK_UNIT) * _RANK_UNIT
    inner = x.new_empty(splits, tokens, len(adapters.outputs), ranks, dtype=torch.float32)
    out = result_for(x, base.shape[2] // 2) if gated else base
    arguments = adapters.table, adapters.outputs, picks, inner, ACTIVATIONS.index(activation), gated
    binding.adapt(out, base, x.contiguous(), *arguments)
    launches["adapt"] += 1
    return out
