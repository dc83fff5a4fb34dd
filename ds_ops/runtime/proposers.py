"""Where a round's proposal comes from: a small model, or the sequence's own earlier tokens.

A proposal can only make generation faster or slower. The target decides every token.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ds_ops import ops
from ds_ops.cache import Workspace
from ds_ops.cache.workspace import KeysAndValues
from ds_ops.models import passes
from ds_ops.models.decoder import Decoder, Inputs, Look
from ds_ops.models.head import Head
from ds_ops.models.kv_cache import KVCache
from ds_ops.options import Progress
from ds_ops.runtime.caches import Caches
from ds_ops.runtime.chooser import branched
from ds_ops.runtime.tree import Layout, Tree


class Drafter(NamedTuple):
    decoder: Decoder
    head: Head


class Target(NamedTuple):
    """What a drafter reads of the target's step."""

    sequences: Progress
    mask: Tensor | None
    limit: int
    look: Look


class ModelProposer:
    """Drafts with the target's own settings and noise, so a drafter that is like the target samples as it does."""

    def __init__(self, drafter: Drafter, target: Target, layout: Layout, is_penalised: bool) -> None:
        self._decoder, self._head = drafter
        self._target, self._layout, self._is_penalised = target, layout, is_penalised
        self._progress = branched(target.sequences, 1)
        self._previous = torch.zeros_like(target.sequences.tokens)
        self._caches = Caches(self._decoder, len(self._previous), target.limit)
        first_two = torch.tensor([[0, 1]], device=self._decoder.device)
        self._rotations = self._decoder.rotations(first_two)
        # ColossalAI's drafters were made to stand that many tokens further on.
        self._shift = layout.drafts if self._decoder.glimpse and self._decoder.glimpse.colossal else 0
        self._last_two = first_two - 1
        self._cache: KVCache | None = None

    def start(self, ids: Tensor, mask: Tensor | None, workspace: Workspace) -> None:
        """Reads the whole prompt, which the target's workspace holds."""
        decoder, (batch, tokens) = self._decoder, ids.shape
        counts = torch.arange(tokens, device=ids.device)[None] if mask is None else mask.cumsum(3)[:, 0, 0] - 1
        self._cache = KVCache.adopt(DynamicCache())
        own = self._cache.reserve(decoder, batch, tokens, workspace.capacity)
        prompt = Inputs(ids, decoder.nearest_known(counts.clamp(min=0)), mask)

        def keys_before(length: int) -> list[KeysAndValues]:
            return [workspace.slots(workspace.layers - 1, 0, length - 1)] * len(decoder.layers)

        passes.run(decoder, prompt, self._rotations, own, 0, last_only=True, crossed=keys_before)
        self._cache.commit(own, tokens)
        self._use(own)
        self._previous.copy_(ids[:, -1:])
        self._progress.marks.copy_(self._target.sequences.marks)

    def reserve(self, slots: int, capacity: int) -> None:
        """Makes room for `slots`. The cache grows to the target's `capacity`, so that it moves as seldom."""
        assert self._cache is not None
        if slots > self._capacity:
            self._caches.use(None)
            self._use(self._cache.reserve(self._decoder, len(self._previous), capacity, capacity))

    def end(self) -> None:
        self._caches.use(None)
        self._cache = None

    def propose(self) -> Tree:
        (sequences, mask, _, look), own = self._target, self._progress
        own.lengths.copy_(sequences.lengths)
        own.positions.copy_(sequences.positions + self._shift if self._shift else sequences.positions)
        own.finished.copy_(sequences.finished)
        if self._is_penalised:
            own.marks.copy_(sequences.marks)

        # The token before the last goes in again: it may be a leaf, or a draft that the drafter never read.
        tokens, positions = torch.cat([self._previous, sequences.tokens], 1), own.positions + self._last_two
        lengths, trunk, logits = own.lengths - 1, [sequences.tokens], []
        for _ in range(self._layout.drafts):
            inputs = Inputs(tokens, self._decoder.nearest_known(positions), mask)
            hidden = self._decoder(inputs, self._rotations, partial(self._caches.attend, lengths), look, last_only=True)
            logits.append(self._head(hidden))
            ops.choose(logits[-1][:, 0], own)
            trunk.append(own.tokens.clone())
            tokens, positions, lengths = own.tokens, own.positions, own.lengths
        if self._layout.leaves:
            return self._layout.with_leaves(torch.cat(trunk, 1), torch.cat(logits, 1))
        return self._layout.chain(torch.cat(trunk, 1))

    def accept(self, last_accepted: Tensor, emitted: Tensor) -> None:
        self._previous.copy_(last_accepted)

    def _use(self, own: Workspace) -> None:
        self._caches.use(own)
        self._capacity = own.capacity


class LookupProposer:
    """Proposes what followed the longest, and among those the latest, earlier run of the sequence's last tokens."""

    def __init__(self, longest_match: int, room: int, progress: Progress, layout: Layout) -> None:
        self._sequences, self._layout = progress, layout
        device = progress.tokens.device
        self._history = torch.zeros(len(progress.tokens), room, dtype=torch.int64, device=device)
        self._slots = torch.arange(room, device=device)
        self._longest_match = min(longest_match, room)

    def start(self, ids: Tensor, mask: Tensor | None, workspace: Workspace) -> None:
        self._history.zero_()[:, : ids.shape[1]] = ids
        self._history[:, ids.shape[1], None] = self._sequences.tokens

    def reserve(self, slots: int, capacity: int) -> None:
        """The history has all its room from the start."""

    def end(self) -> None:
        """It holds no memory of the call's."""

    def propose(self) -> Tree:
        history, last = self._history, self._sequences.lengths[:, None].long()
        matches, scores = self._slots < last, self._slots
        for back in range(self._longest_match):
            matches = matches & (history.roll(back, 1) == history.gather(1, (last - back).clamp(min=0)))
            scores = scores.add(matches, alpha=len(self._slots))
        match = scores.masked_fill(self._slots >= last, 0).argmax(1, keepdim=True)
        # Where the run reaches the present, it repeats.
        followers = history.gather(1, match + 1 + self._layout.trunk[:, :-1] % (last - match))
        return self._layout.chain(torch.cat([self._sequences.tokens, followers], 1))

    def accept(self, last_accepted: Tensor, emitted: Tensor) -> None:
        """`emitted` [B, 1 + drafts] begins with the tokens that follow the sequences' last ones."""
        self._history.scatter_(1, self._sequences.lengths[:, None] + 1 + self._layout.trunk, emitted)
