"""Paged caches for the tests. Pages are shuffled, unused slots hold NaN, and unused table entries name no block."""

import torch

from ds_ops import ops
from ds_ops.options import Operands
from tests import oracle
from tests.ops.harness import assert_appended, cached_attention, options_for, shifted

STRAYS = [-1, 2**31 - 1, -(2**31), 10**6]


def scatter(caches, key_counts, block_size):
    """A block table, and the caches [B, Hkv, capacity, D] as pages, between two blocks that belong to no cache."""
    batch, kv_heads, _, _ = caches[0].shape
    needed = [-(-count // block_size) for count in key_counts]
    free = torch.randperm(sum(needed) + 2).tolist()
    table = torch.tensor(STRAYS)[torch.randint(len(STRAYS), (batch, max(needed) + 1))].int()
    paged = [cache.new_full((len(free) + 2, kv_heads, block_size, cache.shape[3]), torch.nan)[1:-1] for cache in caches]
    for sequence, pages in enumerate(needed):
        for index in range(pages):
            table[sequence, index] = page = free.pop()
            for pool, cache in zip(paged, caches, strict=True):
                tokens = cache[sequence, :, index * block_size : (index + 1) * block_size]
                pool[page, :, : tokens.shape[1]] = tokens
    return table.to(caches[0].device), paged


def gathered(pool, table, key_counts, like):
    cache = torch.full_like(like, torch.nan)
    for sequence, (pages, count) in enumerate(zip(table.tolist(), key_counts, strict=True)):
        if count:
            used = pages[: -(-count // pool.shape[2])]
            cache[sequence, :, :count] = torch.cat([pool[page] for page in used], 1)[:, :count]
    return cache


def check_paged(target, q, k_cache, v_cache, k, v, lengths, block_size, rotation=None, shifts=None, **options):
    counts = [length + (0 if k is None else k.shape[1]) for length in lengths]
    table, pools = scatter((k_cache, v_cache), counts, block_size)
    allowed = target.kernels_for(q, *pools, mask=options.get("mask"))
    with target.launching(allowed if block_size % 8 == 0 or "decode" in allowed else {"prefill_portable"}):
        paging = options_for(q, block_table=table, **options)
        context = ops.attend_cached(Operands(shifted(q, shifts), *pools, k, v, target.ints(lengths)), rotation, paging)

    assert_appended(
        *(gathered(pool, table, counts, k_cache) for pool in pools), k_cache, v_cache, k, v, lengths, rotation
    )
    for pool in pools:
        assert (~pool._base.isnan()).sum() == sum(counts) * pool.shape[1] * pool.shape[3], "an unused slot was written"
    oracle.assert_accurate(
        context, lambda dtype: cached_attention(q.to(dtype), k_cache, v_cache, k, v, lengths, rotation, **options)
    )
