"""Decode calls that are like an earlier one.

The host pays for a decode call in every layer, and most of that goes to splitting the input and to checks that
give the same answer each time. So a context keeps a plan for each signature that has passed them. What changes
from call to call, the workspace and the terms that grow with T, is still checked each time.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import jit, ops
from ds_ops.cache import InferenceContext
from ds_ops.cache.workspace import Layout
from ds_ops.op_binding import arguments
from ds_ops.ops.attention_kernels import FusedDecode
from ds_ops.ops.checks import TOKEN_LIMIT
from ds_ops.ops.routing import unwatched
from ds_ops.options import Options, Rotation

_MAX_PLANS = 1024  # bounds the memory of a caller whose settings never repeat


class Plan(NamedTuple):
    kernel: FusedDecode
    k: Layout
    heads: int
    has_mask: bool
    has_alibi: bool
    has_positions: bool


def signature_of(
    qkv: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    positions: Tensor | None,
    token_idx: Tensor | None,
    settings: tuple[object, ...],
) -> Hashable | None:
    """All that a plan depends on, or None for a call that must go through the ops."""
    if qkv is None or not unwatched(qkv, mask, alibi, positions, token_idx):
        return None
    return (
        settings,
        jit.backend(),
        qkv.shape,
        qkv.dtype,
        qkv.device,
        None if mask is None else (mask.dim(), mask.shape[:-1], mask.dtype, mask.device),
        None if alibi is None else (alibi.dim(), alibi.dtype),
        None if positions is None else (positions.shape, positions.dtype, positions.device),
    )


def remember(
    context: InferenceContext, signature: Hashable, q: Tensor, k: Tensor, rotation: Rotation | None, options: Options
) -> None:
    """Makes the plan from a call that the ops have served. It is None where the decode kernel cannot have one."""
    if signature in context.plans:
        return
    if q.is_cuda and (torch.cuda.is_current_stream_capturing() or q.get_device() != torch.cuda.current_device()):
        return  # this call can make no plan, and a later one may
    if len(context.plans) >= _MAX_PLANS:
        context.plans.clear()
    kernel = ops.fused_decode(q, k, rotation, options)
    has_positions = rotation is not None and rotation.positions is not None
    given = options.mask is not None, options.key_bias is not None, has_positions
    context.plans[signature] = kernel and Plan(kernel, Layout(k.shape, k.dtype, k.device), q.shape[2], *given)


def repeat(
    plan: Plan,
    context: InferenceContext,
    qkv: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    positions: Tensor | None,
    token_idx: Tensor | None,
    layer_id: int,
    num_layers: int,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The op's results. None, with nothing written, if the call must go through the ops after all."""
    kernel, k, heads, has_mask, has_alibi, has_positions = plan
    batch = k.shape[0]
    workspace, slots = context.make_room(layer_id, num_layers, k, False, token_idx)
    mask = ops.as_mask(mask) if has_mask and mask is not None else None
    if mask is not None and mask.shape[-1] > slots:
        return None
    key_bias = (
        arguments.key_bias_of(alibi, batch, heads, slots, qkv, may_be_short=token_idx is not None)
        if has_alibi
        else None
    )
    positions = arguments.positions_of(positions) if has_positions else None
    views = workspace.untracked_views(layer_id, slots, k)
    if views is None or slots >= TOKEN_LIMIT:
        return None
    keys, values = views
    output = kernel.attend(qkv, keys, values, mask, key_bias, positions, token_idx)
    if output is None:
        return None
    context.ledger.record(layer_id, batch, slots, False, token_idx)
    if layer_id == num_layers - 1:
        context.ledger.advance()
    return output, keys, values
