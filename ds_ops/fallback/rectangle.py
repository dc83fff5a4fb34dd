"""Attention over a KV cache, where every sequence brings S tokens: rotate, append, attend."""

import torch
from torch import Tensor

from ds_ops.fallback import pages
from ds_ops.fallback.attention import attend_in_chunks
from ds_ops.fallback.fp8_cache import as_stored
from ds_ops.fallback.rotary import rotate
from ds_ops.fallback.transforms import transform_0213
from ds_ops.options import Operands, Options, Rotation


def attend_rectangle(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """Appends k and v [B, S, Hkv, D] to the caches [B, Hkv, capacity, D], and attends q [B, S, H, D] to them."""
    q, k_cache, v_cache, k, v, cache_lengths, _, _, _ = operands
    if cache_lengths is None:
        return _attend_full(operands, rotation, options)
    key_counts = cache_lengths.long() + (0 if k is None else q.shape[1])
    if key_counts.is_cpu and len(key_counts):  # reading them stalls nothing, and saves the work on unused slots
        counts = key_counts.tolist()
        if options.block_table is not None:
            options = options._replace(block_table=options.block_table[:, : -(-max(counts) // k_cache.shape[2])])
        else:
            operands = Operands(q, k_cache[:, :, : max(counts)], v_cache[:, :, : max(counts)], k, v)
            if min(counts) == max(counts):
                return _attend_full(operands, rotation, options)
    return attend_unequal(operands, key_counts, rotation, options)


def _attend_full(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """Every sequence fills the caches, and the new tokens go to their last slots."""
    q, k_cache, v_cache, k, v, _, _, _, _ = operands
    tokens, key_count = q.shape[1], k_cache.shape[2]
    start = key_count - tokens
    if rotation is not None:
        positions = rotation.positions
        if positions is None:
            positions = torch.arange(start, key_count, device=q.device)[None]
        q, k = rotate(q, k, positions, rotation)
    if k is not None and v is not None:
        k, v = as_stored(k, v, options.cache_scales)
        k_cache.narrow(2, start, tokens).copy_(transform_0213(k))
        v_cache.narrow(2, start, tokens).copy_(transform_0213(v))
    return attend_in_chunks(q, k_cache, v_cache, None, options)


def attend_unequal(operands: Operands, key_counts: Tensor, rotation: Rotation | None, options: Options) -> Tensor:
    """The host never reads `key_counts`, int64 [B]. A sequence that does not fit keeps its cache and gets NaN."""
    q, k_cache, v_cache, k, v, _, _, _, _ = operands
    tokens, table = q.shape[1], options.block_table
    capacity = k_cache.shape[2] * (1 if table is None else table.shape[1])
    fitting_counts = key_counts.clamp(0 if k is None else tokens, capacity)
    slots = fitting_counts[:, None] + torch.arange(-tokens, 0, device=q.device)
    broken = fitting_counts != key_counts
    if rotation is not None:
        q, k = rotate(q, k, slots if rotation.positions is None else rotation.positions, rotation)
    if k is not None and v is not None and k.numel():
        k, v = as_stored(k, v, options.cache_scales)
        sequences = torch.arange(len(q), device=q.device)[:, None]
        if table is None:
            for cache, new in ((transform_0213(k_cache), k), (transform_0213(v_cache), v)):
                cache[sequences, slots] = torch.where(broken.view(-1, 1, 1, 1), cache[sequences, slots], new)
        else:
            pages.store((k_cache, v_cache), (k, v), table, sequences, slots, ~broken[:, None])
    if table is None:
        context = attend_in_chunks(q, k_cache, v_cache, fitting_counts, options)
    else:
        broken |= pages.lacking_pages(table, key_counts, tokens, options.window, k_cache).any(1)
        context = q.new_empty(q.shape)
        for rows, width in pages.in_groups(table, fitting_counts, k_cache):
            keys, values = (pages.gather(cache, table[rows, :width]) for cache in (k_cache, v_cache))
            context[rows] = attend_in_chunks(q[rows], keys, values, fitting_counts[rows], of_sequences(options, rows))
    return context.masked_fill_(broken.view(-1, 1, 1, 1), torch.nan)


def of_sequences(options: Options, sequences: slice | list[int]) -> Options:
    def cut(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or len(tensor) == 1 else tensor[sequences]

    return options._replace(
        alibi_slopes=cut(options.alibi_slopes),
        mask=cut(options.mask),
        key_bias=cut(options.key_bias),
        ancestors=cut(options.ancestors),
        block_table=cut(options.block_table),
    )
