"""Where a round's tree comes from: a small model, an EAGLE drafter, or the sequence's own earlier tokens.

A proposal can only make generation faster or slower. The target decides every token. A drafter draws with the target's
own settings and noise, so one that is like the target samples as it does.
"""

import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.batch import LAST_TOKEN, Batch, Source, Taps
from ds_ops.models.drafter import Drafter
from ds_ops.options import Growth
from ds_ops.runtime.graph_store import GraphStore
from ds_ops.runtime.prefill import chunk_bounds, chunks, prefill
from ds_ops.runtime.speculation.tree import Outline

if TYPE_CHECKING:
    from ds_ops.runtime.speculation.round import Round


class Proposer(ABC):
    """`propose` and `follow` are part of a round's graph, and the other methods are not."""

    def __init__(self, target: "Round") -> None:
        self._target: Round = weakref.proxy(target)  # or a dropped round would wait for the collector

    def read_prompt(self, prompt: Batch, ids: Tensor, workspace: GrowingWorkspace) -> Tensor:
        """Takes the end of `ids` through the target, and returns its last hidden states."""
        return prefill(self._target.decoder, prompt, workspace)

    def make_room(self, slots: int, most: int) -> None:  # noqa: B027
        """As `TokenStep.make_room`."""

    def release(self) -> None:  # noqa: B027
        """Lets go of the call's memory."""

    def prepare(self, outline: Outline) -> None:  # noqa: B027
        """Comes before each round."""

    @abstractmethod
    def propose(self, outline: Outline) -> Taps | None:
        """Fills the target's tree, and says which of the target's states it needs."""

    def follow(self, outline: Outline, taps: Taps | None) -> None:  # noqa: B027
        """Comes once the target has accepted a branch."""


class LookupProposer(Proposer):
    def __init__(self, target: "Round", longest_match: int) -> None:
        super().__init__(target)
        self._longest_match = min(longest_match, 2**31 - 1)

    def propose(self, outline: Outline) -> None:
        ops.plant(self._target.progress, self._target.tree, outline.size, self._longest_match)


class _DrafterProposer(Proposer):
    def __init__(self, target: "Round", drafter: Drafter) -> None:
        super().__init__(target)
        self._drafter, self._decoder = drafter, drafter.decoder
        self._store = GraphStore(self._decoder.keeps)
        self._rotations = self._decoder.rotations(torch.tensor([[0, 1]], device=self._decoder.device))
        self._workspace: GrowingWorkspace | None = None

    def make_room(self, slots: int, most: int) -> None:
        assert self._workspace is not None
        if slots > self._room:
            self._workspace.reserve(slots, most)
            self._point_to(self._workspace)

    def release(self) -> None:
        self._store.release()
        self._workspace = None

    def _open(self, ids: Tensor, capacity: int) -> GrowingWorkspace:
        self._workspace = GrowingWorkspace(self._decoder.keeps, len(ids), ids.shape[1], capacity)
        self._point_to(self._workspace)
        return self._workspace

    def _point_to(self, workspace: GrowingWorkspace) -> None:
        self._store.point_to(workspace, self._target.shape.limit)
        self._room = min(workspace.capacity, self._target.shape.limit)

    def _nodes(self, outline: Outline, growth: Growth, slots: Tensor, mask: Tensor | None) -> Batch:
        """The nodes that the tree has gained last. With branches it is read whole, since they attend to their own."""
        tree, first = self._target.tree, 0 if outline.breadth > 1 else growth.first
        columns, is_tree = slice(1 + first, 1 + growth.size), growth.size - first > 1
        return Batch(
            tree.tokens[:, columns],
            tree.positions[:, columns],
            slots[first],
            self._rotations,
            mask,
            ancestors=tree.ancestors[:, : growth.size] if is_tree else None,
            logit_rows=slice(growth.first, None) if is_tree else None,
        )

    def _grow(self, hidden: Tensor, growth: Growth) -> None:
        progress, tree, drafter = self._target.progress, self._target.tree, self._drafter
        ops.offer(drafter.logits(hidden), progress, tree, growth.first, growth.offers, drafter.vocabulary)
        ops.grow(progress, tree, growth)


class ModelProposer(_DrafterProposer):
    """For a drafter that reads tokens, and perhaps its target's cache. It rests in rounds without drafts."""

    def __init__(self, target: "Round", drafter: Drafter, most_drafts: int) -> None:
        super().__init__(target, drafter)
        self._shift = most_drafts if drafter.shifts_positions else 0
        self._missed = 0

    def read_prompt(self, prompt: Batch, ids: Tensor, workspace: GrowingWorkspace) -> Tensor:
        own = self._open(ids, workspace.capacity)  # first, since its copy from the host waits for the device
        hidden, mask, tokens = super().read_prompt(prompt, ids, workspace), prompt.mask, ids.shape[1]
        counts = torch.arange(tokens, device=ids.device)[None] if mask is None else mask.cumsum(3)[:, 0, 0] - 1
        positions, source = self._decoder.embedding.clamp_positions(counts.clamp(min=0)), Source(workspace, tokens - 1)
        for chunk in chunks(Batch(ids, positions, 0, self._rotations, mask, source=source)):
            self._decoder.remember(chunk, own)
        self._missed = 0
        return hidden

    def prepare(self, outline: Outline) -> None:
        if not outline.drafts:
            self._missed += 1
        elif self._missed:
            self._catch_up()

    def propose(self, outline: Outline) -> None:
        target, tree = self._target, self._target.tree
        ops.plant(target.progress, tree)
        for growth in outline.growths():
            if growth.first:
                batch = self._nodes(outline, growth, tree.slots[1:], target.mask)
            else:  # the token before the root goes in again: it may be one that the drafter proposed, but never read
                last_two = tree.tokens[:, :2], tree.positions[:, :2], tree.slots[0]
                batch = Batch(*last_two, self._rotations, target.mask, logit_rows=LAST_TOKEN)
            source = Source(target.store, tree.slots[1], is_past=growth.first > 0)
            self._grow(self._decoder(self._placed(batch, source), self._store), growth)

    def follow(self, outline: Outline, taps: Taps | None) -> None:
        if outline.breadth > 1:
            self._store.move(self._target.tree.slots[1], self._target.tree.path[:, : outline.drafts])

    def _placed(self, batch: Batch, source: Source) -> Batch:
        positions = batch.positions + self._shift if self._shift else batch.positions
        return batch._replace(positions=self._decoder.embedding.clamp_positions(positions), source=source)

    def _catch_up(self) -> None:
        """Reads the tokens of the rounds in which it rested, up to the two that a round reads."""
        target, rows, missed, self._missed = self._target, self._target.sequences, self._missed, 0
        lengths, mask = target.lengths[:rows], None if target.mask is None else target.mask[:rows]
        firsts = (lengths - (1 + missed)).clamp_(min=0)  # a sequence at its final length has stood still
        for start, stop in chunk_bounds(rows, missed):
            slots = firsts[:, None] + torch.arange(start, stop, device=firsts.device)
            positions = (slots + (target.positions[:rows] - lengths[:, None])).clamp_(min=0)
            tokens = target.tree.history[:rows].gather(1, slots).long()
            batch = Batch(tokens, positions, firsts + start, self._rotations, mask)
            source = Source(target.store, torch.minimum(firsts + (stop - 1), lengths))
            self._decoder.remember(self._placed(batch, source), self._store)


class EagleProposer(_DrafterProposer):
    """The target's states are not kept, so it notes them in every round. It knows nothing of a cached prefix."""

    def __init__(self, target: "Round", drafter: Drafter) -> None:
        super().__init__(target, drafter)
        assert drafter.eagle is not None
        self._eagle, device = drafter.eagle, self._decoder.device
        # The target's, at the token before the root.
        self._state = self._new_states(target.shape.rows, 1, self._eagle.merger.outputs).zero_()
        self._cached = torch.zeros((), dtype=torch.int32, device=device)  # the tokens that its slots leave out
        self._mask = None if target.mask is None else torch.ones_like(target.mask)

    def read_prompt(self, prompt: Batch, ids: Tensor, workspace: GrowingWorkspace) -> Tensor:
        own, cached = self._open(ids, workspace.capacity), int(prompt.lengths)
        self._cached.fill_(cached)
        mask = None if prompt.mask is None else prompt.mask[..., cached : prompt.total_length]
        if self._mask is not None and mask is not None:
            self._mask.fill_(True)[: len(ids), :, :, : mask.shape[3]] = mask
        for chunk in chunks(prompt):
            taps = self._taps(*chunk.tokens.shape[:2])
            hidden = self._target.decoder(chunk._replace(taps=taps), workspace)
            states, start = self._eagle.merge(taps.states), int(chunk.lengths) - cached
            following = slice(start + 1, start + 1 + states.shape[1])
            if count := (tokens := ids[:, cached:][:, following]).shape[1]:
                seen = None if mask is None else mask[..., : start + count]
                entries = Batch(tokens, prompt.positions[:, following], start, self._rotations, seen)
                self._eagle.remember(entries._replace(states=states[:, :count]), own)
        self._state[: len(ids)] = states[:, -1:]
        return hidden

    def make_room(self, slots: int, most: int) -> None:
        super().make_room(slots, most)
        if self._mask is not None and (lacking := self._target.shape.limit - self._mask.shape[3]):
            with torch.inference_mode(False):
                self._mask = torch.nn.functional.pad(self._mask, (0, lacking), value=True)

    def propose(self, outline: Outline) -> Taps:
        """An entry lies in the slot before its token's, and has its token's position, which changes no distance."""
        tree, states = self._target.tree, self._state
        results: list[Tensor] = []
        ops.plant(self._target.progress, tree)
        self._slots = tree.slots - self._cached
        for growth in outline.growths():
            if growth.first:
                states = results[-1] if outline.breadth == 1 else self._of_parents(results, growth.size)
            batch = self._nodes(outline, growth, self._slots, self._mask)._replace(states=states)
            results.append(self._eagle(batch, self._store))
            self._grow(results[-1], growth)
        return self._taps(len(tree.tokens), outline.size)

    def follow(self, outline: Outline, taps: Taps | None) -> None:
        """Stores the accepted nodes' entries with the target's states, in place of those with its own."""
        assert taps is not None
        tree, depths = self._target.tree, 1 + outline.drafts
        path, tokens, positions = tree.path[:, :depths], tree.tokens[:, 1:], tree.positions[:, 1:]
        states = last = self._eagle.merge(taps.states)
        if outline.drafts:
            states, tokens, positions = _at(states, path), tokens.gather(1, path), positions.gather(1, path)
            states, last = torch.cat([self._state, states[:, :-1]], 1), states[:, -1:]
        entries = Batch(tokens[:, :depths], positions[:, :depths], self._slots[0], self._rotations, self._mask)
        self._eagle.remember(entries._replace(states=states if outline.drafts else self._state), self._store)
        self._state.copy_(last)

    def _of_parents(self, results: list[Tensor], size: int) -> Tensor:
        """The states of a tree's first nodes: the target's for the root, and else the result of each one's parent."""
        nodes = torch.arange(size, device=self._state.device)
        is_above = (self._target.tree.ancestors[:, :size, None] >> nodes & 1) * (nodes < nodes[:, None])
        return _at(torch.cat([self._state, *results], 1), (is_above * (nodes + 1)).amax(2))

    def _taps(self, rows: int, tokens: int) -> Taps:
        return Taps(self._eagle.taps, self._new_states(rows, tokens, self._eagle.merger.inputs))

    def _new_states(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._decoder.dtype, device=self._decoder.device)


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.gather(1, places[:, :, None].expand(-1, -1, states.shape[2]))
