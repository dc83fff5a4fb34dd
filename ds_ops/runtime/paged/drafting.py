"""Runs a drafter on the page numbers of its target.

A drafter has an entry for each token, in the slot where the target has that token. It sees a sequence from the first
page that the target still holds, so a length here counts from that page, and a position from the first token.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.pages import PAGE_SIZE, pages_for
from ds_ops.cache.store import PagedStore
from ds_ops.models.batch import LAST_TOKEN, Batch, Source
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.options import Choice
from ds_ops.runtime import capturing
from ds_ops.runtime.paged.passes import ROUND_TOKENS, PassInputs, PassLimits
from ds_ops.runtime.paged.shape_graphs import ShapeGraphs
from ds_ops.runtime.paged.transfer import staged, upload
from ds_ops.runtime.sampling import new_scratch, on_scratch

_FIELDS = len(Choice._fields)


class Entries(NamedTuple):
    """A run of a drafter's entries for each of B sequences, on the host."""

    tokens: np.ndarray  # [total]
    positions: np.ndarray  # [B]: of each run's first
    lengths: np.ndarray  # [B]: the entries before it
    counts: np.ndarray  # [B]
    pages: np.ndarray  # int32 [B, the most that any has]


class DraftInputs(NamedTuple):
    last: Entries  # equally many of each sequence, up to the one with its last token
    choices: np.ndarray  # as in `Draw`, so that a draft has the noise of the token that it guesses
    lengths: np.ndarray
    drafts: int


class _Shape(NamedTuple):
    """All that the launches of a chain of drafts depend on."""

    rows: int
    entries: int  # of each row in the first pass
    drafts: int
    width: int  # of the page tables

    def views(self, packed: Any, kinds: Any) -> list[Any]:
        """The parts of the int64 inputs, with `kinds` being torch or numpy.

        The first pass's tokens, slots and positions, each later pass's positions, the choices, and in int32 each
        pass's lengths, the target's lengths, and those that the noise follows from.
        """
        rows, entries, drafts, _ = self
        sizes = *[entries] * 3, drafts - 1, _FIELDS, drafts + 2
        *first, later, choices, narrow = (packed[rows * a : rows * b] for a, b in pairwise(accumulate((0, *sizes))))
        return [
            *(each.reshape(rows, entries) for each in first),
            later.reshape(drafts - 1, rows, 1),
            choices.view(kinds.float64).reshape(rows, _FIELDS),
            narrow.view(kinds.int32).reshape(-1, rows)[: drafts + 2],
        ]

    @property
    def size(self) -> int:
        return self.rows * (3 * self.entries + 2 * self.drafts + 1 + _FIELDS)


def page_group(drafter: Drafter, target: Decoder) -> int:
    """The target's group of layers whose page numbers it uses: the one that it glimpses, else the widest."""
    _, windows, places = target.keeps.groups()
    if any(layer.cross is not None for layer in drafter.decoder.layers):
        return places[-1][0]
    return max(range(len(windows)), key=lambda group: windows[group] or np.inf)


def token_bytes(drafter: Drafter) -> int:
    """What it keeps in each slot of the pool."""
    states = drafter.eagle.merger.outputs * drafter.decoder.dtype.itemsize if drafter.eagle else 0
    return sum(drafter.decoder.keeps.token_bytes()) + states


class DraftMemory:
    """A drafter's part of the pool. An EAGLE drafter's also has the target's states, so that it can catch up later."""

    def __init__(self, drafter: Drafter, pages: int) -> None:
        keeps, eagle = drafter.decoder.keeps, drafter.eagle
        one_group = tuple(layer._replace(window=None) for layer in keeps.layers)
        self.store = PagedStore(keeps._replace(layers=one_group), pages)
        shape = (pages * PAGE_SIZE, eagle.merger.outputs) if eagle else (0, 0)
        self.states = torch.empty(shape, dtype=keeps.dtype, device=keeps.device)


class PagedDrafter:
    """`_chain` reads all that varies from two tensors, so it is both the eager chain and the captured one."""

    def __init__(
        self,
        drafter: Drafter,
        memory: DraftMemory,
        target: Decoder,
        source: PagedStore,
        limits: PassLimits,
        vocabulary: int,
    ) -> None:
        """`source` and `vocabulary` are the target's."""
        self._drafter, self._memory, self._target, self._source = drafter, memory, target, source
        self._group, self._groups = page_group(drafter, target), len(target.keeps.groups().windows)
        self._vocabulary, device = vocabulary, target.device
        rows = capturing.graph_rows(min(limits.sequences, ROUND_TOKENS // 2), device)
        padded = 2 * ROUND_TOKENS  # a round's tokens with those of its dummy rows
        self._inputs = torch.zeros(5 * padded + rows * _FIELDS, dtype=torch.int64, device=device)
        self._pages = torch.empty(rows, pages_for(limits.length + limits.drafts), dtype=torch.int32, device=device)
        self._scratch = new_scratch(rows, vocabulary, device)
        self._rotations = drafter.decoder.rotations(torch.tensor([[0, 1]], device=device))
        self.graphs = ShapeGraphs(target, drafter.decoder)

    def keep_states(self, inputs: PassInputs, tapped: Tensor) -> None:
        """Comes after each pass of an EAGLE drafter's target, with what it has tapped, [total, layers x width]."""
        assert self._drafter.eagle is not None
        slots = _slots(inputs.lengths, inputs.counts, inputs.pages[self._group])
        self._memory.states.index_copy_(0, upload(slots, tapped.device), self._drafter.eagle.merge(tapped[None])[0])

    def catch_up(self, entries: Entries) -> None:
        """Stores entries that the drafter has missed."""
        decoder, store, device = self._drafter.decoder, self._memory.store, self._target.device
        tokens, starts, lengths, counts, pages = entries
        wide = np.stack([tokens, self._clamped(_runs(starts, counts)), _slots(lengths, counts, pages)])
        narrow = np.concatenate([lengths, lengths + counts - 1, [0], counts.cumsum()]).astype(np.int32)
        ids, positions, slots = upload(wide, device)[:, None]
        own, glimpsed, bounds = upload(narrow, device).split_with_sizes((len(counts), len(counts), len(counts) + 1))
        batch = self._batch(ids, positions, own, upload(pages, device), glimpsed)._replace(cu_seqlens=bounds)
        decoder.remember(batch._replace(states=self._states_at(slots) if self._drafter.eagle else None), store)

    def draft(self, inputs: DraftInputs, out: Tensor) -> None:
        """Writes tokens of the target's vocabulary to `out` [B, drafts], whatever the drafter's scores are."""
        rows, width = inputs.last.pages.shape
        if self.graphs.is_in_use:
            rows, width = capturing.graph_rows(rows, out.device), self._pages.shape[1]
        shape = _Shape(rows, int(inputs.last.counts[0]), inputs.drafts, width)
        self._upload(inputs, shape)
        drafts = self.graphs.run(self._chain, shape, eager_runs=2)  # a single try of the drafter is worth no graph
        torch.clamp(drafts[:, : len(out), 0].T, 0, self._vocabulary - 1, out=out)
        if (shard := self._target.shard) is not None:  # a rank that had rounded otherwise would spoil the target's pass
            dist.broadcast(out, group=shard.group, group_src=0)

    def _upload(self, inputs: DraftInputs, shape: _Shape) -> None:
        """A dummy row has negative lengths."""
        (ids, starts, stored, counts, pages), device = inputs.last, self._target.device
        packed, count, drafts = np.zeros(shape.size, np.int64), len(counts), shape.drafts
        tokens, slots, positions, later, choices, lengths = shape.views(packed, np)
        shifted = starts[:, None] + (drafts if self._drafter.shifts_positions else 0)
        every = self._clamped(shifted + np.arange(shape.entries + drafts - 1))
        tokens[:count] = ids.reshape(count, -1)
        if self._drafter.eagle:
            slots[:count] = _slots(stored, counts, pages).reshape(count, -1)
        positions[:count], later[:, :count, 0] = every[:, : shape.entries], every[:, shape.entries :].T
        choices[:count], choices[count:] = inputs.choices, Choice()
        lengths[:-1, count:] = -1
        lengths[0, :count], lengths[1:drafts, :count] = stored, stored + counts + np.arange(drafts - 1)[:, None]
        lengths[-2, :count], lengths[-1, :count] = stored + counts - 1, inputs.lengths
        self._inputs[: len(packed)].copy_(staged(packed, device), non_blocking=True)
        self._pages[:count, : pages.shape[1]].copy_(staged(pages, device), non_blocking=True)

    def _chain(self, shape: _Shape) -> Tensor:
        """The drafts [drafts, rows, 1]."""
        tokens, slots, positions, later, choices, (*lengths, glimpsed, drawn) = shape.views(self._inputs, torch)
        drafter, rows, pages = self._drafter, shape.rows, self._pages[: shape.rows, : shape.width]
        drafts = tokens.new_empty(shape.drafts, rows, 1)
        states = self._states_at(slots) if drafter.eagle else None
        for draft, own_positions, own_lengths in zip(drafts, (positions, *later), lengths, strict=True):
            batch = self._batch(tokens, own_positions, own_lengths, pages, glimpsed)
            hidden = drafter.decoder(batch._replace(logit_rows=LAST_TOKEN, states=states), self._memory.store)
            progress = on_scratch(self._scratch, choices, draft, drawn)
            ops.choose(drafter.logits(hidden)[:, 0], progress, drafter.vocabulary)
            tokens, states = draft, hidden if drafter.eagle else None
        return drafts

    def _batch(self, tokens: Tensor, positions: Tensor, lengths: Tensor, pages: Tensor, glimpsed: Tensor) -> Batch:
        source = Source(self._source, glimpsed, pages=pages.expand(self._groups, -1, -1))
        return Batch(tokens, positions, lengths, self._rotations, pages=pages[None], source=source)

    def _states_at(self, slots: Tensor) -> Tensor:
        return self._memory.states.index_select(0, slots.flatten()).unflatten(0, slots.shape)

    def _clamped(self, positions: np.ndarray) -> np.ndarray:
        """The drafter's table of positions may be shorter than the target's."""
        table = self._drafter.decoder.embedding.position_range
        return positions if table is None else np.minimum(positions, table[-1])


def _runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """That many numbers from each start, one run after the other."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def _slots(lengths: np.ndarray, counts: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """Where in the pool the tokens after `lengths` lie, as page x page size + offset."""
    places, owners = _runs(lengths, counts), np.arange(len(counts)).repeat(counts)
    return pages[owners, places // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + places % PAGE_SIZE
