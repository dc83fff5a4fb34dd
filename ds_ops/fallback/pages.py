"""A paged cache, as a contiguous copy of each sequence's pages."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Of K in one copy, unless a single sequence has more. A CPU's should stay in its cache, and a GPU needs few launches.
CPU_GATHER_BYTES, GPU_GATHER_BYTES = 2**22, 2**28


def lacking_pages(table: Tensor, key_counts: Tensor, tokens: int | Tensor, window: int | None, cache: Tensor) -> Tensor:
    """Which entries of a block table [B, pages] name no block, though one of the last `tokens` may see their keys.

    `tokens` may be [B, 1].
    """
    blocks, _, block_size, _ = cache.shape
    starts = torch.arange(table.shape[1], device=table.device) * block_size
    used = starts < key_counts[:, None]
    if window is not None and window < table.shape[1] * block_size:
        used &= starts + block_size > key_counts[:, None] - tokens - window + 1
    return used & ((table < 0) | (table >= blocks))


def in_groups(table: Tensor, key_counts: Tensor, cache: Tensor) -> Iterator[tuple[slice | list[int], int]]:
    """Sequences to gather together, with the pages that cover them. On a CPU those of like length go together."""
    sequences, width = table.shape
    most_pages = (CPU_GATHER_BYTES if table.is_cpu else GPU_GATHER_BYTES) // max(cache[0].nbytes, 1)
    if not table.is_cpu or sequences * width <= most_pages:
        size = max(most_pages // max(width, 1), 1)
        yield from ((slice(start, start + size), width) for start in range(0, sequences, size))
        return
    counts, order = (each.tolist() for each in key_counts.sort(descending=True))
    start = 0
    while start < sequences:
        width = -(-counts[start] // cache.shape[2])
        size = max(most_pages // max(width, 1), 1)
        yield order[start : start + size], width
        start += size


def gather(cache: Tensor, table: Tensor) -> Tensor:
    """[B, Hkv, pages x block_size, D]. A page that the cache lacks reads as another."""
    return cache[table.clamp(0, len(cache) - 1)].transpose(1, 2).flatten(2, 3)


def store(
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    table: Tensor,
    sequences: Tensor,
    slots: Tensor,
    wanted: Tensor,
) -> None:
    """Writes new K and V [..., Hkv, D] to their sequences' `slots` [...], where that is wanted and the page exists."""
    blocks, _, block_size, _ = caches[0].shape
    pages = table[sequences, slots // block_size]
    wanted = (wanted & (pages >= 0) & (pages < blocks)).flatten()
    # The host never learns which are wanted. The others repeat a wanted write, or if there is none, change nothing.
    chosen = torch.where(wanted, torch.arange(len(wanted), device=wanted.device), wanted.int().argmax())
    place = pages.flatten()[chosen].clamp(0, blocks - 1), slice(None), slots.flatten()[chosen] % block_size
    for cache, vectors in zip(caches, new, strict=True):
        cache[place] = torch.where(wanted[chosen, None, None], vectors.flatten(0, -3)[chosen], cache[place])
