"""A paged cache, as a contiguous copy of each sequence's pages."""

import torch
from torch import Tensor


def lacking_pages(table: Tensor, key_counts: Tensor, tokens: int, window: int | None, cache: Tensor) -> Tensor:
    """Which entries of a block table [B, pages] name no block, though one of the last `tokens` may see their keys."""
    blocks, _, block_size, _ = cache.shape
    starts = torch.arange(table.shape[1], device=table.device) * block_size
    used = starts < key_counts[:, None]
    if window is not None and window < table.shape[1] * block_size:
        used &= starts + block_size > key_counts[:, None] - tokens - window + 1
    return used & ((table < 0) | (table >= blocks))


def gather(cache: Tensor, table: Tensor) -> Tensor:
    """[B, Hkv, pages x block_size, D]. A page that the cache lacks reads as another."""
    return cache[table.clamp(0, len(cache) - 1)].transpose(1, 2).flatten(2, 3)


def store(cache: Tensor, table: Tensor, gathered: Tensor, slots: Tensor, fits: Tensor) -> None:
    """Copies some slots [B, S] of the sequences that fit [B] back from `gathered`, where the cache has their page."""
    block_size = cache.shape[2]
    pages = table.gather(1, slots // block_size)
    wanted = (fits[:, None] & (pages >= 0) & (pages < len(cache))).flatten()
    # The host never learns which are wanted. The others repeat a wanted write, or if there is none, change nothing.
    chosen = torch.where(wanted, torch.arange(len(wanted), device=wanted.device), wanted.int().argmax())
    pages, rows = pages.flatten()[chosen].clamp(0, len(cache) - 1), slots.flatten()[chosen]
    new = gathered[chosen // slots.shape[1], :, rows]
    place = pages, slice(None), rows % block_size
    cache[place] = torch.where(wanted[chosen, None, None], new, cache[place])
