"""Attention over a KV cache for a ragged batch, in which each sequence brings its own number of tokens."""

from itertools import groupby

import torch
from torch import Tensor

from ds_ops.fallback import pages
from ds_ops.fallback.attention import attend_in_chunks
from ds_ops.fallback.fp8_cache import as_stored
from ds_ops.fallback.rectangle import attend_rectangle, of_sequences
from ds_ops.fallback.rotary import rotate
from ds_ops.options import Operands, Options, Rotation


def attend_ragged(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """A sequence with a bad bound, or one that does not fit, keeps its cache and gets NaN."""
    q = operands.q
    if not q.numel():
        return q.new_empty(q.shape)
    if q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return attend_padded(operands, rotation, options)
    return attend_in_runs(operands, rotation, options)


def attend_in_runs(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """Reads the bounds. Neighbours that bring equally many tokens then form a rectangle."""
    q, k_cache, v_cache, k, v, lengths, _, _, _ = operands
    assert lengths is not None
    starts, counts, _ = (each.tolist() for each in _partition(operands, options))
    context = q.new_full(q.shape, torch.nan)
    for count, group in groupby(range(len(counts)), counts.__getitem__):
        if not count:
            continue
        members = list(group)
        sequences, shape = slice(members[0], members[-1] + 1), (len(members), count)
        tokens = slice(starts[members[0]], starts[members[-1]] + count)
        own_k, own_v = (None if x is None else x[0, tokens].unflatten(0, shape) for x in (k, v))
        caches = (k_cache[sequences], v_cache[sequences]) if options.block_table is None else (k_cache, v_cache)
        own = Operands(q[0, tokens].unflatten(0, shape), *caches, own_k, own_v, lengths[sequences])
        own_rotation = rotation
        if rotation is not None and rotation.positions is not None:
            own_rotation = rotation._replace(positions=rotation.positions[0, tokens].unflatten(0, shape))
        context[0, tokens] = attend_rectangle(own, own_rotation, of_sequences(options, sequences)).flatten(0, 1)
    return context


def attend_padded(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """For a CUDA graph: the host reads nothing, so it pads every sequence to all the tokens, at B times the work."""
    q, k_cache, v_cache, k, v, _, _, _, _ = operands
    starts, counts, key_counts = _partition(operands, options)
    total, ends, table = q.shape[1], starts + counts, options.block_table
    if table is None:  # a contiguous cache has one page for each sequence
        table = torch.arange(len(counts), device=q.device)[:, None]
    tokens = torch.arange(total, device=q.device)
    owners = torch.searchsorted(starts, tokens, right=True) - 1
    from_end = tokens - ends[owners]
    is_sound, slots = from_end < 0, key_counts[owners] + from_end
    if rotation is not None:
        q, k = rotate(q, k, slots[None] if rotation.positions is None else rotation.positions, rotation)
    if k is not None and v is not None:
        new = as_stored(k[0], v[0], options.cache_scales)
        pages.store((k_cache, v_cache), new, table, owners, slots * is_sound, is_sound)

    keys, values = pages.gather(k_cache, table), pages.gather(v_cache, table)
    if options.window is not None:  # the padding's windows reach further back, to slots that may hold anything
        behind = torch.arange(values.shape[2], device=q.device) <= (key_counts - counts - options.window)[:, None]
        values = values.masked_fill(behind[:, None, :, None], 0)
    padded = q[0, (ends[:, None] - total + tokens).clamp(min=0)]
    context = attend_in_chunks(padded, keys, values, key_counts, options)[owners, from_end.clamp(max=-1)]
    lacking = pages.lacking_pages(table, key_counts, counts[:, None], options.window, k_cache).any(1)
    return context.masked_fill_((lacking[owners] | ~is_sound).view(-1, 1, 1), torch.nan)[None]


def _partition(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's first token, its new tokens and all its keys, int64 [B]. A broken one has no tokens or keys.

    As in csrc/attention/partition.cu, a sequence starts at the largest sound bound before it, so none overlap.
    """
    q, k_cache, _, k, _, lengths, bounds, _, _ = operands
    assert lengths is not None and bounds is not None
    capacity = k_cache.shape[2] * (1 if options.block_table is None else options.block_table.shape[1])
    sound_bounds = (bounds * ((bounds >= 0) & (bounds <= q.shape[1]))).long()
    sound_bounds[:1].zero_()
    sound_bounds = sound_bounds.cummax(0).values
    starts, counts = sound_bounds[:-1], sound_bounds.diff()
    key_counts = lengths.long() + (0 if k is None else counts)
    is_sound = (starts == bounds[:-1]) & (lengths >= 0) & (key_counts <= capacity)
    return starts, counts * is_sound, key_counts * is_sound
