"""The softmax stage: which keys a query sees, and how its scores become weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.options import HIDING_TERM, Options


class Lengths(NamedTuple):
    """The S and T of a call, which place query i at position T - S + i."""

    tokens: int
    keys: int
    ragged: Tensor | None = None  # int64 [B]: each sequence's own T, at most `keys`; the host never reads it


def softmax(scores: Tensor, options: Options) -> Tensor:
    """The weights of unscaled scores [B, H, S, T], computed in float32, in the scores' dtype."""
    weights = scores.new_zeros(scores.shape)
    lengths = Lengths(scores.shape[2], scores.shape[3])
    rows = range(lengths.tokens)
    keys = band(rows, lengths, options)
    if rows and keys:
        scaled = scores[..., keys.start : keys.stop].float() * options.scale
        weights[..., keys.start : keys.stop], _ = weigh(scaled, rows, keys, lengths, options)
    return weights


def band(rows: range, lengths: Lengths, options: Options) -> range:
    """The keys that any of some queries may see."""
    first, stop = 0, lengths.keys
    shift = lengths.keys - lengths.tokens
    if options.window is not None:
        stop = min(stop, rows.stop + shift + options.window - 1)
        if lengths.ragged is None:  # a shorter sequence's window starts earlier
            first = max(0, (rows.start if options.ancestors is None else 0) + shift - options.window + 1)
    if options.causal:
        stop = min(stop, rows.stop + shift)
    for term in (options.mask, options.key_bias):
        if term is not None:
            stop = min(stop, term.shape[3])
    return range(first, stop)


def weigh(scores: Tensor, rows: range, keys: range, lengths: Lengths, options: Options) -> tuple[Tensor, Tensor | None]:
    """Turns the scaled scores [B, H, rows, keys] of a band into weights, overwriting them on the way.

    Also returns which scores were hidden, [B or 1, H or 1, rows or 1, keys], or None if none was.
    """
    if options.softcap is not None:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)

    hiders = []
    banded = options.causal or options.window is not None
    # A lone query sees the whole of its own band, so a plain decode step needs no positions.
    is_spread = len(rows) > 1 or options.ancestors is not None
    if (banded and is_spread) or lengths.ragged is not None or options.alibi_slopes is not None:
        key_counts = lengths.keys if lengths.ragged is None else lengths.ragged.view(-1, 1, 1, 1)
        key_at = torch.arange(keys.start, keys.stop, device=scores.device)
        query_at = torch.arange(rows.start, rows.stop, device=scores.device).view(1, 1, -1, 1)
        query_at = query_at + (key_counts - lengths.tokens)
        if options.ancestors is not None:
            query_at, key_at, elsewhere = _in_tree(options.ancestors, rows, key_at, key_counts - lengths.tokens)
            hiders.append(elsewhere)
        if options.alibi_slopes is not None:
            scores.addcmul_(options.alibi_slopes[:, :, None, None], (query_at - key_at).abs_().float(), value=-1)
        if options.causal:
            hiders.append(key_at > query_at)
        elif lengths.ragged is not None:
            hiders.append(key_at >= key_counts)
        if options.window is not None:
            hiders.append((key_at <= query_at - options.window) | (key_at >= query_at + options.window))

    for term in (options.key_bias, options.mask):
        if term is None:
            continue
        term = term[:, :, slice(rows.start, rows.stop) if term.shape[2] > 1 else slice(None), keys.start : keys.stop]
        if term.dtype == torch.bool:
            hiders.append(~term)
        else:
            scores.add_(term)
            hiders.append(term <= HIDING_TERM)

    if not hiders:
        return _softmax(scores, options.sinks), None
    hidden = hiders[0]
    for hider in hiders[1:]:
        hidden = hidden | hider
    # Filling, unlike adding, drops a NaN: first that of a hidden key, then that of a row which sees no key.
    return _softmax(scores.masked_fill_(hidden, -torch.inf), options.sinks).masked_fill_(hidden, 0), hidden


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    logits = sinks.to(scores.dtype).clamp(max=torch.finfo(scores.dtype).max)  # or the softmax would take inf - inf
    return torch.cat((scores, logits[:, None, None].expand(*scores.shape[:3], 1)), -1).softmax(-1)[..., :-1]


def _in_tree(ancestors: Tensor, rows: range, slots: Tensor, first_new: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions of some queries and keys where the new tokens form a tree, and which keys are on other branches."""
    batch, tokens = ancestors.shape
    follows = (ancestors[:, None, :, None] >> torch.arange(tokens, device=ancestors.device) & 1).bool()
    positions = follows.sum(3, keepdim=True) - 1 + first_new
    is_new = slots >= first_new
    token = (slots - first_new).clamp(0, tokens - 1).expand(batch, 1, len(rows), -1)
    key_at = torch.where(is_new, positions.mT.gather(3, token[:, :, :1]), slots)
    on_branch = follows[:, :, rows.start : rows.stop].gather(3, token) & (slots < first_new + tokens)
    return positions[:, :, rows.start : rows.stop], key_at, is_new & ~on_branch
