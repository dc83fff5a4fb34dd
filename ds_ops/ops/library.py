"""The ops as torch.library knows them. A schema holds no tuple, so the named tuples arrive field by field.

They check their inputs when they run, not when they are traced, so compiled code raises the errors of eager code.
"""

from typing import Any

import torch
from torch import Tensor

from ds_ops.ops import eager
from ds_ops.options import Operands, Options, Rotation

_OPTIONS = (
    "float scale, bool causal, SymInt? window, float? softcap, Tensor? alibi_slopes, Tensor? mask, Tensor? key_bias, "
    "Tensor? ancestors, Tensor? block_table"
)
_ROTATION = "Tensor? inv_freq, bool interleaved, float rotary_scale, Tensor? positions"
NO_ROTATION = (None, False, 1.0, None)


@torch.library.custom_op(
    "ds_ops::attend",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, {_OPTIONS}) -> Tensor",
)
def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, *options: Any
) -> Tensor:
    return eager.attend(q, k, v, Options(*options), cu_seqlens_q, cu_seqlens_k)


def _attend_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_lengths: Tensor | None,
    force_fallback: bool,
    *fields: Any,
) -> Tensor:
    options_end = len(NO_ROTATION) + len(Options._fields)
    rotation = None if fields[0] is None else Rotation(*fields[: len(NO_ROTATION)])
    options = Options(*fields[len(NO_ROTATION) : options_end])
    operands = Operands(q, k_cache, v_cache, k, v, cache_lengths, *fields[options_end:])
    return eager.attend_cached(operands, rotation, options, force_fallback)


# `cu_seqlens_q` comes last, with a default, so that a program that was exported without it still runs.
_AFTER_CACHES = (
    f"Tensor? k, Tensor? v, Tensor? cache_lengths, bool force_fallback, {_ROTATION}, {_OPTIONS}, "
    "Tensor? cu_seqlens_q=None"
)
attend_cached = torch.library.custom_op(
    "ds_ops::attend_cached",
    _attend_cached,
    mutates_args=("k_cache", "v_cache"),
    schema=f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_AFTER_CACHES}) -> Tensor",
)
# For a call without k and v. Told of a write, autograd would refuse some views, and a compiler would copy the caches.
attend_stored = torch.library.custom_op(
    "ds_ops::attend_stored",
    _attend_cached,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k_cache, Tensor v_cache, {_AFTER_CACHES}) -> Tensor",
)


@torch.library.custom_op(
    "ds_ops::softmax", mutates_args=(), schema=f"(Tensor scores, bool force_fallback, {_OPTIONS}) -> Tensor"
)
def softmax(scores: Tensor, force_fallback: bool, *options: Any) -> Tensor:
    return eager.softmax(scores, Options(*options), force_fallback)


@torch.library.custom_op("ds_ops::rotate", mutates_args=())
def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    return eager.rotate(x, angles, interleaved)


@rotate.register_fake
@attend.register_fake
@attend_cached.register_fake
@attend_stored.register_fake
@softmax.register_fake
def _contiguous_like_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)
