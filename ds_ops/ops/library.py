"""The ops as torch.library knows them. A schema holds no tuple, so the named tuples arrive field by field.

They check their inputs when they run, not when they are traced, so compiled code raises the errors of eager code.
"""

from typing import Any

import torch
from torch import Tensor

from ds_ops.ops import eager
from ds_ops.options import CacheScales, Operands, Options, Rotation

_OPTIONS = (
    "float scale, bool causal, SymInt? window, float? softcap, Tensor? alibi_slopes, Tensor? mask, Tensor? key_bias, "
    "Tensor? ancestors, Tensor? block_table"
)
_SINKS = "Tensor? sinks=None"
_ALL_OPTIONS = f"{_OPTIONS}, {_SINKS}"
_ROTATION = "Tensor? inv_freq, bool interleaved, float rotary_scale, Tensor? positions"
NO_ROTATION = (None, False, 1.0, None)
_OPTION_COUNT = Options._fields.index("cache_scales")


def fields_of(options: Options) -> tuple[Any, ...]:
    """As the schemas take them. The scales of a cache and the sinks come apart from these."""
    return eager.without_endless_window(options)[:_OPTION_COUNT]


def _options(fields: tuple[Any, ...]) -> Options:
    """From `fields_of`, and then the sinks, which torch leaves out where they are None."""
    return Options._make((*fields[:_OPTION_COUNT], None, fields[-1] if len(fields) > _OPTION_COUNT else None))


@torch.library.custom_op(
    "ds_ops::attend",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, {_ALL_OPTIONS}) -> Tensor",
)
def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, *options: Any
) -> Tensor:
    return eager.attend(q, k, v, _options(options), cu_seqlens_q, cu_seqlens_k)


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
    options_end = len(NO_ROTATION) + _OPTION_COUNT
    rotation = None if fields[0] is None else Rotation(*fields[: len(NO_ROTATION)])
    cu_seqlens_q, k_scale, v_scale, sinks = (*fields[options_end:], *[None] * 4)[:4]  # torch leaves defaults out
    options = _options((*fields[len(NO_ROTATION) : options_end], sinks))
    if (k_scale is None) != (v_scale is None):
        raise ValueError(f"{'k' if k_scale is None else 'v'}_scale is missing: give both scales, or neither")
    if k_scale is not None and v_scale is not None:
        options = options._replace(cache_scales=CacheScales(k_scale, v_scale))
    operands = Operands(q, k_cache, v_cache, k, v, cache_lengths, cu_seqlens_q)
    return eager.attend_cached(operands, rotation, options, force_fallback)


# The last four have defaults, so that a program that was exported without them still runs.
_AFTER_CACHES = (
    f"Tensor? k, Tensor? v, Tensor? cache_lengths, bool force_fallback, {_ROTATION}, {_OPTIONS}, "
    f"Tensor? cu_seqlens_q=None, Tensor? k_scale=None, Tensor? v_scale=None, {_SINKS}"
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
    "ds_ops::softmax", mutates_args=(), schema=f"(Tensor scores, bool force_fallback, {_ALL_OPTIONS}) -> Tensor"
)
def softmax(scores: Tensor, force_fallback: bool, *options: Any) -> Tensor:
    return eager.softmax(scores, _options(options), force_fallback)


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
