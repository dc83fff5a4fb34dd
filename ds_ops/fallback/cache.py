"""Attention over a KV cache: rotate, append, attend."""

import torch
from torch import Tensor

from ds_ops.fallback import pages
from ds_ops.fallback.attention import attend_in_chunks
from ds_ops.fallback.rotary import rotate
from ds_ops.fallback.transforms import transform_0213
from ds_ops.options import Operands, Options, Rotation


def attend_cached(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """Appends k and v [B, S, Hkv, D] to the caches [B, Hkv, capacity, D], and attends q [B, S, H, D] to them."""
    q, k_cache, v_cache, k, v, cache_lengths, _, _, _ = operands
    if cache_lengths is None:
        return _attend_full(q, k_cache, v_cache, k, v, rotation, options)
    key_counts = cache_lengths.long() + (0 if k is None else q.shape[1])
    if options.block_table is not None:
        return _attend_paged(q, k_cache, v_cache, k, v, key_counts, rotation, options, options.block_table)
    if key_counts.is_cpu and len(key_counts):  # reading them stalls nothing, and saves the work on unused slots
        counts = key_counts.tolist()
        k_cache, v_cache = k_cache[:, :, : max(counts)], v_cache[:, :, : max(counts)]
        if min(counts) == max(counts):
            return _attend_full(q, k_cache, v_cache, k, v, rotation, options)
    return attend_ragged(q, k_cache, v_cache, k, v, key_counts, rotation, options)


def _attend_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    key_counts: Tensor,
    rotation: Rotation | None,
    options: Options,
    table: Tensor,
) -> Tensor:
    tokens, block_size = q.shape[1], k_cache.shape[2]
    if key_counts.is_cpu and len(key_counts):
        table = table[:, : -(-int(key_counts.max()) // block_size)]
    keys, values = pages.gather(k_cache, table), pages.gather(v_cache, table)
    context = attend_ragged(q, keys, values, k, v, key_counts, rotation, options)
    if k is not None and k.numel():
        fitting_counts, slots = _fit(key_counts, tokens, True, keys.shape[2])
        for cache, gathered in ((k_cache, keys), (v_cache, values)):
            pages.store(cache, table, gathered, slots, fitting_counts == key_counts)
    lacking = pages.lacking_pages(table, key_counts, tokens, options.window, k_cache)
    return context.masked_fill_(lacking.any(1).view(-1, 1, 1, 1), torch.nan)


def _attend_full(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotation: Rotation | None,
    options: Options,
) -> Tensor:
    """Every sequence fills the caches, and the new tokens go to their last slots."""
    tokens, key_count = q.shape[1], k_cache.shape[2]
    start = key_count - tokens
    if rotation is not None:
        positions = rotation.positions
        if positions is None:
            positions = torch.arange(start, key_count, device=q.device)[None]
        q, k = rotate(q, k, positions, rotation)
    if k is not None and v is not None:
        k_cache.narrow(2, start, tokens).copy_(transform_0213(k))
        v_cache.narrow(2, start, tokens).copy_(transform_0213(v))
    return attend_in_chunks(q, k_cache, v_cache, None, options)


def attend_ragged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    key_counts: Tensor,
    rotation: Rotation | None,
    options: Options,
) -> Tensor:
    """The host never reads `key_counts`, int64 [B]. A sequence that does not fit keeps its cache and gets NaN."""
    fitting_counts, slots = _fit(key_counts, q.shape[1], k is not None, k_cache.shape[2])
    misfits = (fitting_counts != key_counts).view(-1, 1, 1, 1)
    if rotation is not None:
        q, k = rotate(q, k, slots if rotation.positions is None else rotation.positions, rotation)
    if k is not None and v is not None:
        index = torch.arange(len(q), device=q.device)[:, None], slots
        for cache, new in ((transform_0213(k_cache), k), (transform_0213(v_cache), v)):
            cache[index] = torch.where(misfits, cache[index], new)
    return attend_in_chunks(q, k_cache, v_cache, fitting_counts, options).masked_fill_(misfits, torch.nan)


def _fit(key_counts: Tensor, tokens: int, appends: bool, capacity: int) -> tuple[Tensor, Tensor]:
    """The nearest counts [B] that a cache can hold, and the slots [B, S] of the last tokens under those."""
    counts = key_counts.clamp(tokens if appends else 0, capacity)
    return counts, counts[:, None] + torch.arange(-tokens, 0, device=counts.device)


def move(caches: list[Tensor], places: Tensor, sources: Tensor, targets: Tensor) -> None:
    rows = torch.arange(len(caches[0]), device=sources.device)  # a graph's dummy rows come after them
    for cache in caches:
        cache[rows, :, targets[rows]] = cache[rows, :, sources[rows]]
