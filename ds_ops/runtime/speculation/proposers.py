"""Where a round's proposal comes from: a small model, or the sequence's own earlier tokens.

A proposal can only make generation faster or slower. The target decides every token.
"""

import weakref

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.batch import LAST_TOKEN, Batch, Source
from ds_ops.models.drafter import Drafter
from ds_ops.runtime.graph_store import GraphStore
from ds_ops.runtime.prefill import prefill
from ds_ops.runtime.sampling import branched
from ds_ops.runtime.speculation.tree import Layout, Tree
from ds_ops.runtime.token_step import TokenStep


class ModelProposer:
    """Drafts with the target's own settings and noise, so a drafter that is like the target samples as it does."""

    def __init__(self, drafter: Drafter, target: TokenStep, layout: Layout, is_penalised: bool) -> None:
        self._decoder, self._head, _, _, shifts_positions = drafter
        self._target: TokenStep = weakref.proxy(target)  # or a dropped round would wait for the collector
        self._layout, self._is_penalised = layout, is_penalised
        self._progress = branched(target.progress, 1)
        self._previous = torch.zeros_like(target.tokens)
        self._store = GraphStore(self._decoder.keeps)
        first_two = torch.tensor([[0, 1]], device=self._decoder.device)
        self._rotations = self._decoder.rotations(first_two)
        self._shift = layout.drafts if shifts_positions else 0
        self._last_two = first_two - 1
        self._workspace: GrowingWorkspace | None = None

    def start(self, ids: Tensor, mask: Tensor | None, workspace: GrowingWorkspace) -> None:
        """Reads the whole prompt, which the target's workspace holds."""
        decoder, (sequences, tokens) = self._decoder, ids.shape
        counts = torch.arange(tokens, device=ids.device)[None] if mask is None else mask.cumsum(3)[:, 0, 0] - 1
        positions, source = decoder.embedding.clamp_positions(counts.clamp(min=0)), Source(workspace, tokens - 1)
        self._workspace = GrowingWorkspace(decoder.keeps, sequences, tokens, workspace.capacity)
        prompt = Batch(ids, positions, 0, self._rotations, mask, logit_rows=LAST_TOKEN, source=source)
        prefill(decoder, prompt, self._workspace)
        self._point_to(self._workspace)
        self._previous[:sequences] = ids[:, -1:]
        self._progress.marks.copy_(self._target.progress.marks)

    def make_room(self, slots: int, most: int) -> None:
        assert self._workspace is not None
        if slots > self._room:
            self._workspace.reserve(slots, most)
            self._point_to(self._workspace)

    def release(self) -> None:
        self._store.release()
        self._workspace = None

    def propose(self, last: Batch) -> Tree:
        """The tokens that may follow the target's `last` ones."""
        target, own = self._target, self._progress
        own.lengths.copy_(target.lengths)
        own.positions.copy_(target.positions + self._shift if self._shift else target.positions)
        own.finished.copy_(target.progress.finished)
        if self._is_penalised:
            own.marks.copy_(target.progress.marks)

        # The token before the last goes in again: it may be a leaf, or a draft that the drafter never read.
        tokens, positions = torch.cat([self._previous, last.tokens], 1), own.positions + self._last_two
        lengths, trunk, logits = own.lengths - 1, [last.tokens], []
        shared = last._replace(
            rotations=self._rotations, logit_rows=LAST_TOKEN, source=Source(target.store, last.lengths)
        )
        for _ in range(self._layout.drafts):
            positions = self._decoder.embedding.clamp_positions(positions)
            batch = shared._replace(tokens=tokens, positions=positions, lengths=target.stored_lengths(lengths))
            logits.append(self._head(self._decoder(batch, self._store)))
            ops.choose(logits[-1][:, 0], own)
            trunk.append(own.tokens.clone())
            tokens, positions, lengths = own.tokens, own.positions, own.lengths
        if self._layout.leaves:
            return self._layout.with_leaves(torch.cat(trunk, 1), torch.cat(logits, 1))
        return self._layout.chain(torch.cat(trunk, 1))

    def accept(self, last_accepted: Tensor, emitted: Tensor) -> None:
        self._previous.copy_(last_accepted)

    def _point_to(self, workspace: GrowingWorkspace) -> None:
        self._store.point_to(workspace, self._target.shape.limit)
        self._room = min(workspace.capacity, self._target.shape.limit)


class LookupProposer:
    """Proposes what followed the longest, and among those the latest, earlier run of the sequence's last tokens."""

    def __init__(self, longest_match: int, target: TokenStep, layout: Layout) -> None:
        self._target: TokenStep = weakref.proxy(target)
        self._layout, self._longest_match = layout, longest_match
        # It also holds the last token, which has no slot yet.
        self._history = target.tokens.new_zeros(target.shape.rows, target.shape.limit + 1)
        self._slots = torch.arange(target.shape.limit + 1, device=self._history.device)

    def start(self, ids: Tensor, mask: Tensor | None, workspace: GrowingWorkspace) -> None:
        sequences, tokens = ids.shape
        self._history.zero_()[:sequences, :tokens] = ids
        self._history[:, tokens, None] = self._target.tokens

    def make_room(self, slots: int, most: int) -> None:
        if (room := self._target.shape.limit + 1) > len(self._slots):
            with torch.inference_mode(False):
                self._history = pad(self._history, (0, room - len(self._slots)))
                self._slots = torch.arange(room, device=self._history.device)

    def release(self) -> None:
        """It holds no memory of the call's."""

    def propose(self, last: Batch) -> Tree:
        history, end = self._history, self._target.lengths[:, None].long()
        matches, scores = self._slots < end, self._slots
        for back in range(min(self._longest_match, len(self._slots))):
            matches = matches & (history.roll(back, 1) == history.gather(1, (end - back).clamp(min=0)))
            scores = scores.add(matches, alpha=len(self._slots))
        match = scores.masked_fill(self._slots >= end, 0).argmax(1, keepdim=True)
        # Where the run reaches the present, it repeats.
        followers = history.gather(1, match + 1 + self._layout.trunk[:, :-1] % (end - match))
        return self._layout.chain(torch.cat([last.tokens, followers], 1))

    def accept(self, last_accepted: Tensor, emitted: Tensor) -> None:
        """`emitted` [rows, 1 + drafts] begins with the tokens that follow the sequences' last ones."""
        self._history.scatter_(1, self._target.lengths[:, None] + 1 + self._layout.trunk, emitted)
