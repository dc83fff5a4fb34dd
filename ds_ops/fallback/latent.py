"""Latent attention. Its `Operands` have the latents in place of K, and the rotary keys in place of V, as one KV head.

With lengths on a GPU it waits for the device.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ds_ops.fallback import pages
from ds_ops.fallback.attention import attend_in_chunks
from ds_ops.fallback.layers import normalize
from ds_ops.fallback.rectangle import of_sequences
from ds_ops.fallback.rotary import turn
from ds_ops.mixer_options import Latent
from ds_ops.options import Operands, Options, Rotation


def append_latents(operands: Operands, latent: Latent, rotation: Rotation, options: Options) -> None:
    """Turns the queries' rotary channels in place, and stores the normed latents and the turned rotary keys."""
    q, latents, rotary_keys, k, v, *_ = operands
    assert k is not None and v is not None and rotation.positions is not None
    turning = q[..., -v.shape[3] :]
    angles = rotation.positions[:, :, None] * rotation.inv_freq
    both = turn(torch.cat((turning, v), 2).float(), angles, rotation.interleaved, rotation.scale).to(q.dtype)
    if latent.splits_pairs:
        both = torch.cat((both[..., ::2], both[..., 1::2]), 3)
    turning.copy_(both[:, :, :-1])
    new = normalize(k, latent.norm, None), both[:, :, -1:]
    for sequence, place, stored in _sound_runs(operands, options):
        slots = stored + torch.arange(len(q[place]), device=q.device)
        table = options.block_table
        rows = sequence if table is None else table[sequence, slots // latents.shape[2]]
        for cache, vectors in zip((latents, rotary_keys), new, strict=True):
            cache[rows, 0, slots % latents.shape[2]] = vectors[place][:, 0]


def attend_latents(operands: Operands, latent: Latent, rotation: Rotation, options: Options) -> Tensor:
    """Appends, and attends to the latents themselves: `up` is folded into the queries and into the result."""
    append_latents(operands, latent, rotation, options)
    q, latents, rotary_keys, *_ = operands
    plain, rank = q.shape[3] - rotary_keys.shape[3], latents.shape[3]
    # As in plain attention, a GPU's few rows of float32 are summed in float64.
    dtype = torch.float64 if q.is_cuda and q.dtype is torch.float32 else q.dtype
    up, q = latent.up.to(dtype), q.to(dtype)
    folded = torch.cat((per_head(q[..., :plain], up[:, :plain]), q[..., plain:]), 3)
    mixed = q.new_full((*q.shape[:3], rank), torch.nan)
    for sequence, place, stored in _sound_runs(operands, options):
        own = of_sequences(options, slice(sequence, sequence + 1))
        keys = torch.cat(stored_tokens(operands, sequence, stored + len(q[place]), options.block_table), 3)
        mixed[place] = attend_in_chunks(folded[place][None], keys, keys, None, own)[0, :, :, :rank]
    return per_head(mixed, up[:, plain:].mT).to(latents.dtype)


def per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """x [B, S, H, inputs] times each head's matrix of [H, inputs, outputs]."""
    out = x.new_empty(*x.shape[:3], matrices.shape[2])
    out.flatten(0, 1).transpose(0, 1).baddbmm_(x.flatten(0, 1).transpose(0, 1), matrices, beta=0)
    return out


def stored_tokens(operands: Operands, sequence: int, count: int, table: Tensor | None) -> list[Tensor]:
    """One sequence's latents and rotary keys, each [1, 1, count, its width]."""
    caches = operands.k_cache, operands.v_cache
    if table is None:
        return [cache[sequence, None, :, :count] for cache in caches]
    own = table[sequence, None, : -(-count // operands.k_cache.shape[2])]
    return [pages.gather(cache, own)[:, :, :count] for cache in caches]


def _sound_runs(operands: Operands, options: Options) -> Iterator[tuple[int, tuple[int, slice], int]]:
    """Each sequence that fits its cache: its number, where its new tokens lie, and how many it has stored."""
    q, latents, _, _, _, lengths, bounds, *_ = operands
    capacity = latents.shape[2] * (1 if options.block_table is None else options.block_table.shape[1])
    if bounds is None:
        runs = [(row, 0, q.shape[1]) for row in range(len(q))]
    else:
        runs = [(0, *each) for each in pairwise(bounds.tolist())]
    stored = [capacity - q.shape[1]] * len(q) if lengths is None else lengths.tolist()
    for sequence, ((row, start, stop), length) in enumerate(zip(runs, stored, strict=True)):
        if start < stop and 0 <= length <= capacity - (stop - start):
            yield sequence, (row, slice(start, stop)), length
