"""The public attention functions: they bring their arguments to the form of `Options` and `Rotation`."""

import torch
from torch import Tensor

from ds_ops.ops import routing
from ds_ops.ops.attention_checks import refuse_packed_mask
from ds_ops.ops.checks import check_is_tensor, check_positive, check_rank
from ds_ops.ops.masks import broadcast_mask
from ds_ops.ops.rotary import Rotary, rotation_on
from ds_ops.options import FP8, CacheScales, Operands, Options


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends q [B, S, H, D] to k and v [B, T, Hkv, D], and returns q's shape. It has no backward.

    Query i stands at position T - S + i. Scores are scaled, softcapped, given ALiBi, then masked, and a query that
    sees no key gives zeros.

    Args:
        causal: a query sees no key after its own position.
        scale: multiplies the scores; 1 / sqrt(D) by default.
        window: a query sees this many keys, its own the last; without `causal`, `window - 1` more after it.
        softcap: a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: [H] or [B, H]; adds `-slope * |query position - key position|`.
        mask: [B, T], or any other rank that broadcasts to [B, H, S, T]. Bools and 0/1 integers say which keys to
            keep; floats are added.
        cu_seqlens_q: int32 [B + 1], where each of B packed sequences starts. q is then [total, H, D].
        cu_seqlens_k: the same for k and v, which are then [total, Hkv, D].
        sinks: [H], in float16, bfloat16 or float32: for each head one more logit in the softmax, which has no value.
            No other option applies to it.
    """
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    check_rank("q", q, *(("total, H, D", 3) if packed else ("B, S, H, D", 4)))
    check_rank("k", k, *(("total, Hkv, D", 3) if packed else ("B, T, Hkv, D", 4)))
    check_is_tensor("v", v)
    _check_optional_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, sinks=sinks)
    if mask is not None:
        if packed:
            refuse_packed_mask()
        mask = broadcast_mask(mask, k.shape[1], may_be_short=False)
    options = Options(_scale(scale, q), causal, window, softcap, _slopes(alibi_slopes), mask, sinks=sinks)
    return routing.attend(q, k, v, options, cu_seqlens_q, cu_seqlens_k)


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_lengths: Tensor,
    block_table: Tensor | None = None,
    rotary: Rotary | None = None,
    position_ids: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Rotates q [B, S, H, D] and k, appends k and v [B, S, Hkv, D] to the caches in place, and attends to them.

    The caches are [B, Hkv, capacity, D]. A sequence has T = `cache_lengths` + S keys, or `cache_lengths` without k
    and v. The options that are not listed here are those of `attention`.

    Args:
        cache_lengths: int32 [B] on q's device: the tokens before this call. It is not changed. A sequence that
            does not fit raises an error on a CPU; on a GPU it keeps its cache and gives NaN.
        block_table: int32 [B, pages] on q's device. The caches are then [blocks, Hkv, block_size, D], and a sequence's
            token t lies in block `block_table[b, t // block_size]`. Entries that no query needs may hold anything.
        rotary: turns q and k, but not the keys that are already cached.
        position_ids: [B, S] or [1, S], the rotary's positions; T - S + i by default.
        mask: its last dimension may have any length up to the capacity. The keys past it are hidden.
        cu_seqlens_q: int32 [B + 1] on q's device, where each sequence's new tokens start. q, k and v are then
            [total, heads, D], `position_ids` is [total], and a mask must be the same for all of a sequence's queries.
        k_scale: for caches in float8_e4m3fn, which hold k / k_scale. One value, or one for each KV head; 1 by default.
        v_scale: the same for v.
    """
    if cu_seqlens_q is not None:
        check_is_tensor("cu_seqlens_q", cu_seqlens_q)
        check_rank("q", q, "total, H, D", 3)
        q, k, v = q[None], _as_one_row("k", k, "total, Hkv, D", 3), _as_one_row("v", v, "total, Hkv, D", 3)
        position_ids = _as_one_row("position_ids", position_ids, "total", 1)
    check_rank("q", q, "B, S, H, D", 4)
    check_rank("k_cache", k_cache, "B, Hkv, capacity, D", 4)
    check_is_tensor("v_cache", v_cache)
    check_is_tensor("cache_lengths", cache_lengths)
    _check_optional_tensors(k=k, v=v, sinks=sinks)
    capacity = k_cache.shape[2]
    if block_table is not None:
        check_rank("block_table", block_table, "B, pages", 2)
        capacity *= block_table.shape[1]

    rotation = None
    if rotary is not None:
        if not isinstance(rotary, Rotary):
            raise TypeError(f"rotary must be a ds_ops.Rotary, not {type(rotary).__name__}")
        rotation = rotation_on(q.device, rotary, _positions(position_ids))
    elif position_ids is not None:
        raise ValueError("position_ids places only the rotary embedding: give rotary too, or leave it out")

    if mask is not None:
        mask = broadcast_mask(mask, capacity, may_be_short=True)
    scales = None
    if k_cache.dtype is FP8 or k_scale is not None or v_scale is not None:
        scales = CacheScales(_cache_scale("k_scale", k_scale, q), _cache_scale("v_scale", v_scale, q))
    slopes = _slopes(alibi_slopes)
    options = Options(_scale(scale, q), causal, window, softcap, slopes, mask, None, None, block_table, scales, sinks)
    context = routing.attend_cached(Operands(q, k_cache, v_cache, k, v, cache_lengths, cu_seqlens_q), rotation, options)
    return context if cu_seqlens_q is None else context[0]


def _as_one_row(name: str, tensor: Tensor | None, layout: str, rank: int) -> Tensor | None:
    if tensor is None:
        return None
    check_rank(name, tensor, layout, rank)
    return tensor[None]


def _check_optional_tensors(**arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            check_is_tensor(name, value)


def _scale(scale: float | None, q: Tensor) -> float:
    return (q.shape[-1] or 1) ** -0.5 if scale is None else scale  # the checks refuse a head size of 0


def _cache_scale(name: str, scale: Tensor | float | None, q: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        value = 1.0 if scale is None else scale
        check_positive(name, value)
        return q.new_full((1,), value, dtype=torch.float32)
    if scale.is_floating_point():
        scale = scale.float()
    return scale.flatten() if scale.dim() == 0 or scale.shape[1:] == (1, 1) else scale  # as checkpoints have them


def _slopes(slopes: Tensor | None) -> Tensor | None:
    if slopes is None:
        return None
    check_is_tensor("alibi_slopes", slopes)
    if slopes.is_floating_point():
        slopes = slopes.float()
    return slopes[None] if slopes.dim() == 1 else slopes


def _positions(position_ids: Tensor | None) -> Tensor | None:
    if position_ids is None:
        return None
    check_is_tensor("position_ids", position_ids)
    return position_ids.long() if position_ids.dtype is torch.int32 else position_ids
