"""The only guard before the kernels: whatever passes here cannot reach a CUDA fault.

They run in every decode step, so a passing check reads each attribute once and formats nothing.
"""

from itertools import pairwise
from numbers import Integral, Real
from typing import NoReturn

import torch
from torch import Tensor

from ds_ops.fallback import lacking_pages
from ds_ops.options import FP8, MAX_TREE_TOKENS, CacheScales, Choice, Operands, Options, Rotation

# The kernels count in int32: sums and differences of two token counts must fit, and so must the rows of a call.
TOKEN_LIMIT = 2**30
_ROW_LIMIT = 2**30
MAX_BLOCK_SIZE = 2**20

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MASK_DTYPES = (torch.bool, *DTYPES)
LEAST_FACTOR, MOST_FACTOR = 1e-18, 1e18  # the product or the quotient of two still fits float32


def check_attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """Checks q [B, S, H, D] against k and v [B, T, Hkv, D]."""
    device, dtype = q.device, q.dtype
    batch, tokens, heads, head_size = _check_queries(q)
    k_batch, key_count, kv_heads, k_size = _check_pair("k", k, "v", v, "B, T, Hkv, D", 4, dtype, device)
    _check_keys("k", batch, heads, head_size, k_batch, kv_heads, k_size, key_count)
    _check_options(options, batch, heads, tokens, device)


def check_packed(q: Tensor, k: Tensor, v: Tensor, options: Options, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    """Checks q [total, H, D] against k and v [total, Hkv, D], and the bounds of their sequences."""
    device, dtype = q.device, q.dtype
    check_rank("q", q, "total, H, D", 3)
    _, tokens, heads, head_size = _check_queries(q[None])
    key_count, kv_heads, k_size = _check_pair("k", k, "v", v, "total, Hkv, D", 3, dtype, device)
    _check_keys("k", 1, heads, head_size, 1, kv_heads, k_size, key_count)
    check_bounds("cu_seqlens_q", cu_seqlens_q, tokens, device)
    check_bounds("cu_seqlens_k", cu_seqlens_k, key_count, device)
    if len(cu_seqlens_q) != len(cu_seqlens_k):
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries and cu_seqlens_k has {len(cu_seqlens_k)}: "
            "both must be [B + 1]"
        )
    if options.mask is not None or options.key_bias is not None:
        refuse_packed_mask()
    _check_options(options, len(cu_seqlens_q) - 1, heads, tokens, device)


def check_cached(operands: Operands, rotation: Rotation | None, options: Options) -> None:
    """Checks q [B, S, H, D] against the caches [B, Hkv, capacity, D], and that k and v [B, S, Hkv, D] fit in them."""
    q, k_cache, v_cache, k, v, cache_lengths, cu_seqlens_q, cu_seqlens_k, place = operands
    if cu_seqlens_k is not None or place is not None:
        raise ValueError("attend_cached takes neither cu_seqlens_k nor place: call attend or attend_placed")
    device, dtype = q.device, q.dtype
    rows, tokens, heads, head_size = _check_queries(q)
    batch = rows if cu_seqlens_q is None else _check_ragged(operands, cu_seqlens_q, options)
    stored = dtype if options.cache_scales is None else _check_fp8(k_cache, v_cache, options.cache_scales, device)
    cache_shape = _check_pair("k_cache", k_cache, "v_cache", v_cache, "B, Hkv, capacity, D", 4, stored, device)
    cache_batch, kv_heads, capacity, cache_size = cache_shape
    if (table := options.block_table) is not None:
        cache_batch, capacity = batch, _paged_capacity(table, batch, cache_shape, device)
        _check_page_strides(k_cache, v_cache)
    if cu_seqlens_q is not None and cache_batch != batch:
        raise ValueError(f"cu_seqlens_q must be [B + 1] = [{cache_batch + 1}] to match k_cache, not [{batch + 1}]")
    _check_keys("k_cache", batch, heads, head_size, cache_batch, kv_heads, cache_size, capacity)

    if k is not None and v is not None:
        new_shape = _check_pair("k", k, "v", v, "B, S, Hkv, D", 4, dtype, device)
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
    _check_options(options, batch, heads, tokens, device)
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
        _check_kind(name, scale, (torch.float32,), device)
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
    _check_kind("cu_seqlens_q", cu_seqlens_q, (torch.int32,), q.device)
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


def check_rotate(x: Tensor, angles: Tensor) -> None:
    """Checks x [B, S, H, D] against angles [B or 1, S, R / 2]."""
    batch, tokens, _, head_size = _check_queries(x)
    _check_kind("angles", angles, (torch.float32,), x.device)
    if angles.shape[:-1] not in ((batch, tokens), (1, tokens)) or not 0 < 2 * angles.shape[2] <= head_size:
        raise ValueError(
            f"angles must be [B or 1, S, R / 2] = [{batch} or 1, {tokens}, 1 to {head_size // 2}], "
            f"not {list(angles.shape)}"
        )


def check_softmax(scores: Tensor, options: Options) -> None:
    """Checks scores [B, H, S, T]."""
    check_rank("scores", scores, "B, H, S, T", 4)
    _check_kind("scores", scores, DTYPES, scores.device)
    batch, heads, tokens, key_count = scores.shape
    if max(tokens, key_count) >= TOKEN_LIMIT or batch * heads * tokens >= _ROW_LIMIT:
        _refuse_size("scores", max(tokens, key_count), batch * heads * tokens)
    _check_options(options, batch, heads, tokens, scores.device)


def check_choices(choices: Tensor, logits: Tensor) -> None:
    """Checks `Progress.choice` against logits [B, V]."""
    _check_kind("the choice", choices, (torch.float64,), logits.device)
    rows, fields = len(logits), len(Choice._fields)
    if choices.shape not in ((fields,), (1, fields), (rows, fields)) or choices.stride(-1) != 1:
        raise ValueError(
            f"the choice must be [B or 1, fields] = [{rows} or 1, {fields}] with dense rows, not "
            f"{list(choices.shape)} with strides {list(choices.stride())}"
        )


def check_is_tensor(name: str, value: object) -> None:
    """Checks an argument before its first attribute is read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_rank(name: str, tensor: Tensor, layout: str, rank: int) -> None:
    """Checks an argument before one of its sizes is read."""
    if not isinstance(tensor, Tensor) or tensor.dim() != rank:
        check_is_tensor(name, tensor)
        _refuse_rank(name, tensor, layout, rank)


def refuse_packed_mask() -> NoReturn:
    raise ValueError(
        "mask cannot be given with cu_seqlens: leave the hidden tokens out, or pad the sequences to a batch"
    )


def _check_queries(q: Tensor) -> torch.Size:
    shape = q.shape
    if len(shape) != 4:
        _refuse_rank("q", q, "B, S, H, D", 4)
    batch, tokens, heads, head_size = shape
    if q.dtype not in DTYPES:
        _refuse_dtype("q", q, DTYPES)
    if head_size == 0:
        raise ValueError("q has a head size of 0, and it must be at least 1")
    if tokens >= TOKEN_LIMIT or batch * tokens * heads >= _ROW_LIMIT:
        _refuse_size("q", tokens, batch * tokens * heads)
    return shape


def _check_pair(
    k_name: str, k: Tensor, v_name: str, v: Tensor, layout: str, rank: int, dtype: torch.dtype, device: torch.device
) -> torch.Size:
    """Checks that keys and values are like q and have one shape, and returns it."""
    if k.dtype is not dtype or v.dtype is not dtype or k.device != device or v.device != device:
        for name, tensor in ((k_name, k), (v_name, v)):
            if tensor.dtype is not dtype:
                raise TypeError(f"{name} is {tensor.dtype} and q is {dtype}: convert one of them")
            _check_kind(name, tensor, (dtype,), device)
    shape = k.shape
    if len(shape) != rank:
        _refuse_rank(k_name, k, layout, rank)
    if v.shape != shape:
        raise ValueError(f"{v_name} must have {k_name}'s shape, {list(shape)}, not {list(v.shape)}")
    return shape


def _check_keys(
    name: str, batch: int, heads: int, head_size: int, k_batch: int, kv_heads: int, k_size: int, key_count: int
) -> None:
    if k_batch != batch:
        raise ValueError(f"{name} has a batch of {k_batch} and q has a batch of {batch}: they must be equal")
    if k_size != head_size:
        raise ValueError(f"{name} has a head size of {k_size} and q has a head size of {head_size}: they must be equal")
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {kv_heads} KV heads of {name}: "
            "check the head counts and the order of the dimensions"
        )
    if key_count >= TOKEN_LIMIT:
        _refuse_size(name, key_count, 0)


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
    _check_kind("cache_lengths", cache_lengths, (torch.int32,), device)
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
    _check_kind("block_table", table, (torch.int32,), device)
    if table.dim() != 2 or len(table) != batch:
        raise ValueError(f"block_table must be [B, pages] = [{batch}, any number], not {list(table.shape)}")
    if not (0 < blocks < _ROW_LIMIT and 0 < block_size <= MAX_BLOCK_SIZE):
        raise ValueError(
            f"k_cache is {list(cache_shape)}, and with block_table it must be [blocks, Hkv, block_size, D], "
            f"with 1 to {_ROW_LIMIT - 1} blocks of 1 to {MAX_BLOCK_SIZE} tokens"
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


def check_bounds(name: str, bounds: Tensor, total: int | None, device: torch.device) -> None:
    """Checks the running sum of some lengths, and its values if they are on the host."""
    _check_kind(name, bounds, (torch.int32,), bounds.device if bounds.is_cpu else device)
    least = 2 if total else 1
    if bounds.dim() != 1 or not least <= len(bounds) <= TOKEN_LIMIT:
        raise ValueError(f"{name} must be [B + 1], with {least} to {TOKEN_LIMIT} entries, not {list(bounds.shape)}")
    if bounds.is_cpu:
        entries = bounds.tolist()
        if entries[0] != 0:
            raise ValueError(f"{name} must start at 0, not {entries[0]}")
        for start, stop in pairwise(entries):
            if stop < start:
                raise ValueError(f"{name} falls from {start} to {stop}: give the running sum of the lengths")
        if total is not None and entries[-1] != total:
            raise ValueError(f"{name} must end at the total of {total} tokens, not {entries[-1]}")


def _check_rotation(rotation: Rotation, batch: int, tokens: int, head_size: int, device: torch.device) -> None:
    inv_freq, _, scale, positions, _ = rotation
    _check_kind("the rotary's inv_freq", inv_freq, (torch.float32,), device)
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
        _check_kind("position_ids", positions, (torch.int64,), device)
        if positions.shape not in ((batch, tokens), (1, tokens)):
            raise ValueError(
                f"position_ids must be [B or 1, S] = [{batch} or 1, {tokens}], not {list(positions.shape)}"
            )


def _check_options(options: Options, batch: int, heads: int, tokens: int, device: torch.device) -> None:
    scale, causal, window, softcap, slopes, mask, key_bias, ancestors, _, _, sinks = options
    check_positive("scale", scale)
    if causal is not True and causal is not False:
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if window is not None:
        if not isinstance(window, (int, Integral)) or window is True:
            raise TypeError(f"window must be an int or None, not {window!r}")
        if window < 1:
            raise ValueError(f"window must be at least 1, the query's own key, not {window}: None means no window")
    if softcap is not None:
        check_positive("softcap", softcap)
    if slopes is not None:
        _check_kind("alibi_slopes", slopes, (torch.float32,), device)
        if slopes.shape not in ((batch, heads), (1, heads)):
            raise ValueError(f"alibi_slopes must be [B or 1, H] = [{batch} or 1, {heads}], not {list(slopes.shape)}")
    if mask is not None:
        _check_term("mask", mask, MASK_DTYPES, batch, heads, tokens, device)
    if key_bias is not None:
        _check_term("key_bias", key_bias, DTYPES, batch, heads, 1, device)
    if ancestors is not None:
        _check_kind("ancestors", ancestors, (torch.int64,), device)
        if ancestors.shape != (batch, tokens) or tokens > MAX_TREE_TOKENS or not causal:
            raise ValueError(f"ancestors must be [B, S] for a causal call of up to {MAX_TREE_TOKENS} tokens")
    if sinks is not None:
        _check_kind("sinks", sinks, DTYPES, device)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must be [H] = [{heads}], one logit for each query head, not {list(sinks.shape)}")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not LEAST_FACTOR <= value <= MOST_FACTOR:
        raise ValueError(f"{name} must be above 0, from {LEAST_FACTOR} to {MOST_FACTOR}, not {value}")


def _check_term(
    name: str, term: Tensor, dtypes: tuple[torch.dtype, ...], batch: int, heads: int, tokens: int, device: torch.device
) -> None:
    _check_kind(name, term, dtypes, device)
    shape = term.shape
    if len(shape) != 4 or shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2] not in (1, tokens):
        hint = ": one of two dimensions is read as [B, 1, 1, T]" if shape[1:3] == (1, 1) else ""
        raise ValueError(
            f"{name} must broadcast to [B, H, S, T] = [{batch}, {heads}, {tokens}, T], not {list(shape)}{hint}"
        )
    if shape[3] >= TOKEN_LIMIT:
        _refuse_size(name, shape[3], 0)


def _check_kind(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if tensor.dtype not in dtypes:
        _refuse_dtype(name, tensor, dtypes)
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and the call runs on {device}: move it there")


def _refuse_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> NoReturn:
    raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}: convert it")


def _refuse_rank(name: str, tensor: Tensor, layout: str, rank: int) -> NoReturn:
    raise ValueError(f"{name} must have {rank} dimensions, [{layout}], not {tensor.dim()}: {list(tensor.shape)}")


def _refuse_size(name: str, tokens: int, rows: int) -> NoReturn:
    if tokens >= TOKEN_LIMIT:
        raise ValueError(f"{name} spans {tokens} tokens, and the limit is {TOKEN_LIMIT - 1}")
    raise ValueError(f"{name} has B x S x H = {rows} rows, and the limit is {_ROW_LIMIT - 1}: split the batch")


def _refuse_overflow(capacity: int, needed: int, who: str) -> NoReturn:
    raise ValueError(f"k_cache holds {capacity} tokens, and {who} needs {needed}: allocate larger caches")
