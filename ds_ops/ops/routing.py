"""Sends a call through torch's dispatcher only when something is watching: it costs more than a decode kernel."""

import torch
from torch import Tensor
from torch.nn import Parameter

from ds_ops import fallback
from ds_ops.ops import eager, library, no_backward
from ds_ops.options import Operands, Options, Rotation
from ds_ops.torch_compat import dispatch_modes, is_tracing, may_transform


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    heads_first: bool = False,
) -> Tensor:
    """Attends q [B, S, H, D] to k and v [B, T, Hkv, D]; with `cu_seqlens`, [total, H, D] to [total, Hkv, D].

    With `heads_first`, q is [B, H, S, D] and k and v are [B, Hkv, T, D]. The result is [B, S, H, D] all the same.
    """
    terms = options.alibi_slopes, options.mask, options.key_bias, options.sinks
    is_direct = unwatched(q, k, v, cu_seqlens_q, cu_seqlens_k, *terms)
    if heads_first:
        q = q.transpose(1, 2)
        if is_direct:
            return eager.attend_cached(Operands(q, k, v), None, options, False)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    if is_direct:
        return eager.attend(q, k, v, options, cu_seqlens_q, cu_seqlens_k)
    fields = *library.fields_of(options), options.sinks
    return no_backward.call(library.attend, q, k, v, cu_seqlens_q, cu_seqlens_k, *fields)


def attend_cached(
    operands: Operands, rotation: Rotation | None, options: Options, *, force_fallback: bool = False
) -> Tensor:
    """Rotates q [B, S, H, D] and k, appends k and v [B, S, Hkv, D] to the caches, and attends to them."""
    inv_freq, _, _, positions = rotation_fields = rotation[:-1] if rotation else library.NO_ROTATION
    terms = options.alibi_slopes, options.mask, options.key_bias, options.block_table, options.sinks
    scales = options.cache_scales or ()
    if unwatched(*operands, inv_freq, positions, *terms, *scales):
        return eager.attend_cached(operands, rotation, options, force_fallback)
    operands, _ = fallback.with_norms_applied(operands, rotation)
    op = library.attend_stored if operands.k is None else library.attend_cached
    *tensors, cu_seqlens_q, _, _ = operands
    fields = *rotation_fields, *library.fields_of(options)
    return no_backward.call(
        op, *tensors, force_fallback, *fields, cu_seqlens_q, *(scales or (None, None)), options.sinks
    )


def rotate(x: Tensor, angles: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns the first R channels of x [B, S, H, D] by float32 angles [B or 1, S, R / 2], paired as in `Rotary`."""
    if unwatched(x, angles):
        return eager.rotate(x, angles, interleaved)
    return no_backward.call(library.rotate, x, angles, interleaved)


def softmax(scores: Tensor, options: Options, *, force_fallback: bool = False) -> Tensor:
    """The weights of unscaled scores [B, H, S, T], computed in float32, in the scores' dtype."""
    if unwatched(scores, options.alibi_slopes, options.mask, options.key_bias, options.sinks):
        return eager.softmax(scores, options, force_fallback)
    return no_backward.call(library.softmax, scores, force_fallback, *library.fields_of(options), options.sinks)


def unwatched(*tensors: Tensor | None) -> bool:
    """Whether no compiler, tracer, dispatch mode, tensor subclass or autograd needs to see the call."""
    if torch.compiler.is_compiling() or dispatch_modes() or is_tracing() or may_transform():
        return False
    records_grad = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if (type(tensor) is not Tensor and type(tensor) is not Parameter) or (records_grad and tensor.requires_grad):
            return False
    return True
