"""Checks an attention call that reads and writes a cache: plain, paged, ragged or FP8."""

from typing import NoReturn

import torch
from torch import Tensor

from ds_ops.fallback import lacking_pages
from ds_ops.ops.attention_checks import check_keys, check_options, check_pair, check_queries
from ds_ops.ops.checks import MAX_BLOCK_SIZE, MOST_FACTOR, ROW_LIMIT, check_bounds, check_kind, check_positive
from ds_ops.options import FP8, CacheScales, Operands, Options, Rotation


def check_cached(operands: Operands, rotation: Rotation | None, options: Options) -> None:
    """Checks q [B, S, H, D] against the caches [B, Hkv, capacity, D], and that k and v [B, S, Hkv, D] fit in them."""
    q, k_cache, v_cache, k, v, cache_lengths, cu_seqlens_q, cu_seqlens_k, place = operands
    if cu_seqlens_k is not None or place is not None:
        raise ValueError("attend_cached takes neither cu_seqlens_k nor place: call attend or attend_placed")
    device, dtype = q.device, q.dtype
    rows, tokens, heads, head_size = check_queries(q)
    batch = rows if cu_seqlens_q is None else _check_ragged(operands, cu_seqlens_q, options)
    stored = dtype if options.cache_scales is None else _check_fp8(k_cache, v_cache, options.cache_scales, device)
    cache_shape = check_pair("k_cache", k_cache, "v_cache", v_cache, "B, Hkv, capacity, D", 4, stored, device)
    cache_batch, kv_heads, capacity, cache_size = cache_shape
    if (table := options.block_table) is not None:
        cache_batch, capacity = batch, _paged_capacity(table, batch, cache_shape, device)
        _check_page_strides(k_cache, v_cache)
    if cu_seqlens_q is not None and cache_batch != batch:
        raise ValueError(f"cu_seqlens_q must be [B + 1] = [{cache_batch + 1}] to match k_cache, not [{batch + 1}]")
    check_keys("k_cache", batch, heads, head_size, cache_batch, kv_heads, cache_size, capacity)

    if k is not None and v is not None:
        new_shape = check_pair("k", k, "v", v, "B, S, Hkv, D", 4, dtype, device)
        if new_shape != (rows, tokens, kv_heads, head_size):
            layout, first = ("B, S, Hkv, D", 0) if cu_seqlens_q is None else ("total, Hkv, D", 1)
            raise ValueError(
                f"k must be [{layout}] = {[rows, tokens, kv_heads, head_size][first:]} to match q and k_cache, "
                f"not {list(new_shape[first:])}"
            )
        if cu_seqlens_q is None and tokens > capacity:
            _refuse_overflow(capacity, tokens, "this call")
        if cu_seqlens_q is not None and tokens > capacity * batch:
            _refuse_overflow(capacity, -(-tokens // batch), "at least one sequence")
        if batch and tokens and kv_heads:
            _check_writable("k_cache", k_cache, cache_shape)
            _check_writable("v_cache", v_cache, cache_shape)
            if k_cache.data_ptr() == v_cache.data_ptr() and not k_cache.is_meta:
                raise ValueError("k_cache and v_cache are the same memory, and both are written: allocate two tensors")
    elif k is not None or v is not None:
        raise ValueError(f"{'k' if k is None else 'v'} is missing: give both k and v, or neither")

    counts = cu_seqlens_q.diff() if cu_seqlens_q is not None and cu_seqlens_q.is_cpu else tokens
    if cache_lengths is not None:
        _check_lengths(cache_lengths, batch, 0 if k is None else counts, capacity, device)
    if rotation is not None:
        _check_rotation(rotation, rows, tokens, head_size, device)
    check_options(options, batch, heads, tokens, device)
    if table is not None and cache_lengths is not None and table.is_cpu:
        _check_pages(table, cache_lengths + (0 if k is None else counts), counts, options.window, k_cache)


def _check_fp8(k_cache: Tensor, v_cache: Tensor, scales: CacheScales, device: torch.device) -> torch.dtype:
    """Checks what only an FP8 cache needs, and returns its dtype."""
    for letter, cache, scale in (("k", k_cache, scales.keys), ("v", v_cache, scales.values)):
        if cache.dtype is not FP8:
            raise TypeError(
                f"{letter}_cache is {cache.dtype}, and with k_scale, v_scale or one FP8 cache, both caches must be "
                f"{FP8}: convert it, or leave the scales out"
            )
        name = "k_scale" if letter == "k" else "v_scale"
        check_kind(name, scale, (torch.float32,), device)
        if cache.dim() == 4 and scale.shape not in ((1,), (cache.shape[1],)):
            raise ValueError(f"{name} must be [Hkv or 1] = [{cache.shape[1]} or 1], not {list(scale.shape)}")
        for value in scale.tolist() if scale.is_cpu else ():
            check_positive(name, value)
    return FP8


def _check_ragged(operands: Operands, cu_seqlens_q: Tensor, options: Options) -> int:
    """Checks what only a ragged batch needs, and returns its number of sequences."""
    q = operands.q
    if len(q) != 1:
        raise ValueError(f"with cu_seqlens_q, q must be [1, total, H, D], not {list(q.shape)}")
    check_kind("cu_seqlens_q", cu_seqlens_q, (torch.int32,), q.device)
    check_bounds("cu_seqlens_q", cu_seqlens_q, q.shape[1], q.device)
    if operands.cache_lengths is None:
        raise ValueError("cache_lengths is missing: a call with cu_seqlens_q needs each sequence's length")
    if options.ancestors is not None:
        raise ValueError("ancestors cannot be given with cu_seqlens_q: pad the trees to a batch")
    if options.mask is not None and options.mask.shape[2:3] != (1,):
        raise ValueError(
            f"with cu_seqlens_q a mask can only hide whole keys, as [B, T] or [B, H, 1, T], and this one is "
            f"{list(options.mask.shape)}: pad the sequences to a batch"
        )
    return len(cu_seqlens_q) - 1


def _check_writable(name: str, cache: Tensor, shape: torch.Size) -> None:
    _, kv_heads, capacity, head_size = shape
    strides = batch_stride, head_stride, slot_stride, channel_stride = cache.stride()
    if (
        channel_stride == 1
        and slot_stride >= head_size
        and head_stride >= slot_stride * capacity
        and batch_stride >= head_stride * kv_heads
    ):
        return
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(
                f"{name} is written, but overlaps itself, with shape {list(shape)} and strides {list(strides)}: "
                "give it memory of its own, with repeat() in place of expand()"
            )
        span += stride * (size - 1)


def _check_lengths(
    cache_lengths: Tensor, batch: int, new_tokens: int | Tensor, capacity: int, device: torch.device
) -> None:
    check_kind("cache_lengths", cache_lengths, (torch.int32,), device)
    if cache_lengths.shape != (batch,):
        raise ValueError(f"cache_lengths must be [B] = [{batch}], not {list(cache_lengths.shape)}")
    if cache_lengths.is_cpu:
        counts = new_tokens.tolist() if isinstance(new_tokens, Tensor) else [new_tokens] * batch
        for sequence, (length, count) in enumerate(zip(cache_lengths.tolist(), counts, strict=True)):
            if length < 0:
                raise ValueError(f"cache_lengths[{sequence}] is {length}, and it must be at least 0")
            if length + count > capacity:
                _refuse_overflow(capacity, length + count, f"the sequence at cache_lengths[{sequence}]")


def _paged_capacity(table: Tensor, batch: int, cache_shape: torch.Size, device: torch.device) -> int:
    blocks, _, block_size, _ = cache_shape
    check_kind("block_table", table, (torch.int32,), device)
    if table.dim() != 2 or len(table) != batch:
        raise ValueError(f"block_table must be [B, pages] = [{batch}, any number], not {list(table.shape)}")
    if not (0 < blocks < ROW_LIMIT and 0 < block_size <= MAX_BLOCK_SIZE):
        raise ValueError(
            f"k_cache is {list(cache_shape)}, and with block_table it must be [blocks, Hkv, block_size, D], "
            f"with 1 to {ROW_LIMIT - 1} blocks of 1 to {MAX_BLOCK_SIZE} tokens"
        )
    return table.shape[1] * block_size


def _check_page_strides(*caches: Tensor) -> None:
    for cache in caches:
        blocks, _, block_size, _ = cache.shape
        step = max(cache.stride(0) * (blocks > 1), cache.stride(2) * (block_size > 1)) * cache.itemsize
        if step >= 2**32:
            raise ValueError(f"a paged cache's blocks or tokens lie {step} bytes apart, and the limit is {2**32 - 1}")


def _check_pages(table: Tensor, key_counts: Tensor, tokens: int | Tensor, window: int | None, cache: Tensor) -> None:
    blocks, _, block_size, _ = cache.shape
    if isinstance(tokens, Tensor):  # a sequence that brings no token reads no page
        key_counts, tokens = key_counts * (tokens > 0), tokens[:, None]
    lacking = lacking_pages(table, key_counts, tokens, window, cache)
    for sequence, index in lacking.nonzero()[:1].tolist():
        raise ValueError(
            f"block_table[{sequence}, {index}] is {int(table[sequence, index])}, and k_cache has blocks 0 to "
            f"{blocks - 1}: give the sequence a block for each {block_size} tokens"
        )


def _check_rotation(rotation: Rotation, batch: int, tokens: int, head_size: int, device: torch.device) -> None:
    inv_freq, _, scale, positions, _ = rotation
    check_kind("the rotary's inv_freq", inv_freq, (torch.float32,), device)
    shape = inv_freq.shape
    if len(shape) != 1 or shape[0] == 0 or not inv_freq.is_contiguous():
        raise ValueError(
            f"the rotary's inv_freq must be a contiguous vector of at least 1 frequency, not {list(shape)} "
            f"with strides {list(inv_freq.stride())}"
        )
    if 2 * shape[0] > head_size:
        raise ValueError(
            f"rotary turns {2 * shape[0]} channels, and the head size is {head_size}: "
            f"give it at most {head_size // 2} frequencies"
        )
    if not -MOST_FACTOR <= scale <= MOST_FACTOR:
        raise ValueError(f"the rotary's scale must be finite, and at most {MOST_FACTOR} in size, not {scale}")
    if positions is not None:
        check_kind("position_ids", positions, (torch.int64,), device)
        if positions.shape not in ((batch, tokens), (1, tokens)):
            raise ValueError(
                f"position_ids must be [B or 1, S] = [{batch} or 1, {tokens}], not {list(positions.shape)}"
            )


def _refuse_overflow(capacity: int, needed: int, who: str) -> NoReturn:
    raise ValueError(f"k_cache holds {capacity} tokens, and {who} needs {needed}: allocate larger caches")
