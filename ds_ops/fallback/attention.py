"""Attention as bmm, softmax, bmm, a chunk of queries at a time, so that memory grows linearly with the tokens."""

from itertools import pairwise

import torch
from torch import Tensor

from ds_ops.fallback.fp8_cache import from_codes
from ds_ops.fallback.transforms import transform4d_0213, transform_0213
from ds_ops.fallback.weights import Lengths, band, weigh
from ds_ops.options import Options

CHUNK_SCORES = 2**24  # 64 MB in float32; only a single token's scores may be more
CHUNK_TOKENS = 128  # enough for an efficient product, and few enough that a causal call skips most hidden keys
_FEW_TOKENS = 16
_CHEAP_COPY = 2**15  # elements of K, which take a CPU some tens of microseconds


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None
) -> Tensor:
    """Attends q [B, S, H, D] to k and v [B, T, Hkv, D]; with `cu_seqlens`, [total, H, D] to [total, Hkv, D]."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return attend_in_chunks(q, transform_0213(k), transform_0213(v), None, options)

    context = q.new_full(q.shape, torch.nan)  # what a sequence with a bad bound keeps
    slopes = options.alibi_slopes
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for sequence, ((q_start, q_stop), (k_start, k_stop)) in enumerate(bounds):
        if not (0 <= q_start <= q_stop <= len(q) and 0 <= k_start <= k_stop <= len(k)):
            continue
        if slopes is not None and len(slopes) > 1:
            options = options._replace(alibi_slopes=slopes[sequence, None])
        rows, keys = slice(q_start, q_stop), slice(k_start, k_stop)
        context[None, rows] = attend(q[None, rows], k[None, keys], v[None, keys], options, None, None)
    return context


def attend_in_chunks(q: Tensor, k: Tensor, v: Tensor, key_counts: Tensor | None, options: Options) -> Tensor:
    """Attends q [B, S, H, D] to k and v [B, Hkv, T, D], or to only the first `key_counts` [B] of their keys."""
    batch, tokens, heads, _ = q.shape
    lengths = Lengths(tokens, k.shape[2], key_counts)
    reach = band(range(tokens), lengths, options)
    if not (batch and tokens and heads and reach):
        return q.new_zeros(q.shape)

    # Once for all chunks, and only the keys in reach. On a CPU a long float32 cache is not copied.
    k, v = (_cut(x, reach.start, len(reach)) for x in (k, v))
    dtype = _working_dtype(q, k)
    if (scales := options.cache_scales) is not None:
        k, v = from_codes(k, scales.keys, dtype), from_codes(v, scales.values, dtype)
    k, v = (x.to(dtype).flatten(0, 1) for x in (k, v))
    step = max(1, min(CHUNK_TOKENS, CHUNK_SCORES // (batch * heads * len(reach))))
    if tokens <= step:
        return _attend_band(q, k, v, range(tokens), reach, lengths, options).contiguous().to(q.dtype)

    context = q.new_zeros(q.shape)
    for start in range(0, tokens, step):
        rows = range(start, min(start + step, tokens))
        if keys := band(rows, lengths, options):
            k_band, v_band = (_cut(x, keys.start - reach.start, len(keys)) for x in (k, v))
            chunk = slice(rows.start, rows.stop)
            context[:, chunk] = _attend_band(q[:, chunk], k_band, v_band, rows, keys, lengths, options)
    return context


def _working_dtype(q: Tensor, k: Tensor) -> torch.dtype:
    """A BLAS sums a group's few rows term by term, and errs more than head by head: float64, where that is cheap."""
    is_cheap = q.shape[1] <= _FEW_TOKENS and (q.is_cuda or (q.is_cpu and k.numel() <= _CHEAP_COPY))
    return torch.float64 if q.dtype is torch.float32 and is_cheap else torch.promote_types(q.dtype, torch.float32)


def _cut(x: Tensor, first_key: int, key_count: int) -> Tensor:
    return x if key_count == x.shape[-2] else x.narrow(-2, first_key, key_count)


def _attend_band(
    q: Tensor, k: Tensor, v: Tensor, rows: range, keys: range, lengths: Lengths, options: Options
) -> Tensor:
    """Attends q [B, rows, H, D] to k and v [B * Hkv, keys, D], in their dtype."""
    batch, tokens, heads, head_size = q.shape
    # The heads that share a KV head become rows of one product, so K and V are never repeated.
    grouped = transform_0213(q).to(k.dtype).reshape(k.shape[0], -1, head_size)
    # Both products are in place because autocast leaves those in float32.
    scores = k.new_empty(*grouped.shape[:2], len(keys)).baddbmm_(grouped, k.mT, beta=0, alpha=options.scale)
    weights, hidden = weigh(scores.view(batch, heads, tokens, -1), rows, keys, lengths, options)
    # By the band alone, each key here is seen by some query.
    if hidden is not None and (options.mask is not None or options.key_bias is not None or lengths.ragged is not None):
        v = _without_unseen(v, hidden, batch)
    context = v.new_empty(grouped.shape).baddbmm_(weights.view_as(scores), v, beta=0)
    return transform4d_0213(context.view(batch, heads, -1), tokens)


def _without_unseen(v: Tensor, hidden: Tensor, batch: int) -> Tensor:
    """V [B * Hkv, keys, D] with zeros for the keys that no query sees: a weight of 0 would not cancel a NaN."""
    v = v.unflatten(0, (batch, -1))
    unseen = hidden.all(2)
    if unseen.shape[1] > 1:
        unseen = unseen.unflatten(1, (v.shape[1], -1)).all(2)
    return torch.where(unseen[..., None], 0, v).flatten(0, 1)
