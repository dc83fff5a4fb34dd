"""A gated delta net in float32, a chunk of tokens at a time. It waits for the device, to learn the slots."""

from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.mixer_options import DeltaNet, DeltaRuns, DeltaShape, DeltaStates

CHUNK_TOKENS = 64
_LENGTH_EPS = 1e-6


def mix_delta(projected: Tensor, net: DeltaNet, states: DeltaStates, runs: DeltaRuns) -> Tensor:
    batch, tokens, _ = projected.shape
    rows = projected.flatten(0, 1)
    out = rows.new_full((len(rows), net.shape.value_heads * net.shape.value_size), torch.nan)
    for count, group in groupby(sorted(_sound_runs(runs, batch, tokens, len(states.matrices))), lambda run: run[0]):
        _, firsts, lengths, sources, targets = torch.tensor(list(group), device=rows.device).t()
        places = firsts[:, None] + torch.arange(count, device=rows.device)
        is_new = (lengths == 0).view(-1, 1, 1, 1)
        before = DeltaStates(*(each[sources].masked_fill_(is_new, 0) for each in states))
        with torch.autocast(rows.device.type, enabled=False):
            result, after = _advance(rows[places], net, before)
        out[places] = result.to(out.dtype)
        if not runs.is_trial:
            states.matrices[targets], states.history[targets] = after
    return out.unflatten(0, (batch, tokens))


def head_channels(shape: DeltaShape, device: torch.device) -> Tensor:
    """int64 [Hv, 2 x Dk + Dv]: each value head's q, k and v, among the channels of the convolution."""
    key_heads, value_heads, key_size, value_size, _ = shape
    keys = key_heads * key_size
    q, k, v = torch.arange(shape.channels, device=device).split_with_sizes((keys, keys, value_heads * value_size))
    q, k = (each.view(key_heads, 1, -1).expand(-1, value_heads // key_heads, -1).flatten(0, 1) for each in (q, k))
    return torch.cat((q, k, v.view(value_heads, -1)), 1)


def _sound_runs(runs: DeltaRuns, batch: int, tokens: int, slots: int) -> list[tuple[int, ...]]:
    """The count, first token, length, source and target of each sequence that has something to do."""
    bounds = [row * tokens for row in range(batch + 1)] if runs.cu_seqlens is None else runs.cu_seqlens.tolist()
    counts = [stop - start for start, stop in pairwise(bounds)]
    if runs.accepted is not None:
        counts = list(map(min, counts, runs.accepted.tolist()))
    lengths = runs.lengths.tolist() if isinstance(runs.lengths, Tensor) else [runs.lengths] * len(counts)
    sources, targets = [range(len(counts))] * 2 if runs.slots is None else runs.slots.tolist()
    return [
        (count, first, length, source, target)
        for count, first, length, source, target in zip(counts, bounds, lengths, sources, targets, strict=False)
        if count > 0 and length >= 0 and 0 <= source < slots and 0 <= target < slots
    ]


def _advance(projected: Tensor, net: DeltaNet, before: DeltaStates) -> tuple[Tensor, DeltaStates]:
    """Of a rectangle [B, S, width]."""
    _, _, key_size, value_size, taps = shape = net.shape
    qkv, z, b, a = _parts(projected, net)
    channels = head_channels(shape, projected.device)
    inputs = torch.cat((before.history, qkv[:, :, channels].permute(0, 2, 3, 1)), 3)
    filters, tokens = net.filters[channels].float(), projected.shape[1]
    mixed = torch.stack([inputs[..., 1 + tap : 1 + tap + tokens] * filters[..., tap, None] for tap in range(taps)])
    q, k, v = F.silu(mixed.sum(0)).mT.split_with_sizes((key_size, key_size, value_size), 3)
    q, k = (each * (each.square().sum(3, keepdim=True) + _LENGTH_EPS).rsqrt() for each in (q, k))
    decays = -net.decay_log.float().exp() * F.softplus(a.float() + net.decay_bias)
    matrices, results = before.matrices, []
    terms = q * key_size**-0.5, k, v, decays.mT[..., None], b.float().sigmoid().mT[..., None]
    for q, k, v, decays, rates in zip(*(each.split(CHUNK_TOKENS, 2) for each in terms), strict=True):
        result, matrices = _chunk(matrices, q, k, v, decays, rates)
        results.append(result)
    assert net.norm.weight is not None
    normed = torch.rms_norm(torch.cat(results, 2), (value_size,), net.norm.weight.float(), net.norm.eps)
    return normed.transpose(1, 2).flatten(2) * F.silu(z.float()), DeltaStates(matrices, inputs[..., -taps:])


def _parts(projected: Tensor, net: DeltaNet) -> tuple[Tensor, ...]:
    """Q, K and V together, z, b and a."""
    key_heads, value_heads, key_size, value_size, _ = net.shape
    sizes = net.shape.channels, value_heads * value_size, value_heads, value_heads
    if not net.by_key_head:
        return projected.split_with_sizes(sizes, 2)
    group = value_heads // key_heads
    vectors, gates = (each.unflatten(2, (key_heads, -1)) for each in projected.tensor_split([sum(sizes[:2])], 2))
    parts = *vectors.split([key_size, key_size, group * value_size, group * value_size], 3), *gates.chunk(2, 3)
    q, k, v, *rest = (each.flatten(2) for each in parts)
    return torch.cat((q, k, v), 2), *rest


def _chunk(matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
    """Each token adds an outer product of its k and an update. One triangular system gives all the updates.

    The tensors are [B, Hv, tokens, any size], and `decays` are logarithms.
    """
    since_start = decays.double().cumsum(2)  # in float32, the differences of large sums would lose their digits
    between = (since_start - since_start.mT).float().tril_().exp_().tril_()
    kept = since_start.float().exp()
    updates = rates * (v - kept * (k @ matrices))
    if k.shape[2] > 1:
        updates = torch.linalg.solve_triangular(rates * between * (k @ k.mT), updates, upper=False, unitriangular=True)
    result = kept * (q @ matrices) + (between * (q @ k.mT)) @ updates
    return result, kept[:, :, -1:] * matrices + k.mT @ (between[:, :, -1:].mT * updates)
