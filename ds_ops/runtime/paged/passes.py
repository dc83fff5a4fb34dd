"""Takes flat batches through a decoder on a pool of pages, with a graph for each of a few shapes."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.adapter_options import NO_ADAPTER
from ds_ops.cache.pages import pages_for
from ds_ops.cache.store import PagedStore
from ds_ops.mixer_options import LongChunk
from ds_ops.models.batch import Batch, Taps
from ds_ops.models.decoder import Decoder
from ds_ops.models.latent import LatentAttention
from ds_ops.runtime import capturing
from ds_ops.runtime.paged.shape_graphs import ShapeGraphs
from ds_ops.runtime.paged.transfer import staged, upload

ROUND_TOKENS = 1024  # the most in a pass with drafts, since each gets a row of scores
_MOST_PADDING = 64  # more dummy tokens would cost the device more than a graph saves the host
_LEAST_RAGGED_ROWS = 32  # a ragged batch's dummy sequences cost next to nothing, so few sizes are enough


class PassInputs(NamedTuple):
    """A flat batch, on the host."""

    tokens: np.ndarray  # [total]
    fed: np.ndarray  # [any number, 2]: the place of a token that only the device has, and its row in `chosen`
    lengths: np.ndarray  # [B]: the tokens in the store
    counts: np.ndarray  # [B]: the new ones
    pages: np.ndarray  # int32 [groups, B, the most that any has]
    results: np.ndarray  # the places whose hidden states are needed
    is_decode: bool  # each sequence brings one token and its drafts, and needs all their results
    is_long: bool  # the rope is that of sequences beyond the restart length
    drafts: int = 0
    adapters: np.ndarray | None = None  # [B]: each sequence's number; None if all run on the model as it is
    state_slots: np.ndarray | None = None  # [2, B], as in `DeltaRuns`


class PassLimits(NamedTuple):
    sequences: int
    tokens: int
    graph_tokens: int  # a larger pass takes so long that it hides the host's launches
    length: int  # of a sequence
    restart_length: int | None
    drafts: int = 0  # of a sequence. They may stand past its `length`


class _Shape(NamedTuple):
    """All that a pass's launches depend on."""

    tokens: int
    sequences: int
    results: int
    width: int  # of the page tables
    is_decode: bool
    is_long: bool
    drafts: int = 0
    picks_adapters: bool = False
    long_chunks: tuple[LongChunk, ...] = ()  # a pass that has any is no graph

    def sections(self) -> list[slice]:
        """Where tokens, sources, positions, results, and the int32 adapters, lengths, bounds and slots lie."""
        picks = self.tokens if self.picks_adapters else 0
        sizes = self.tokens, self.tokens, self.tokens, self.results, picks, 2 * (self.sequences + 1)
        return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


class PagedPass:
    """`_forward` reads all that varies from two tensors, so it is both the eager pass and the captured one."""

    def __init__(
        self,
        decoder: Decoder,
        store: PagedStore,
        limits: PassLimits,
        taps: tuple[int, ...] = (),
        adapted: Decoder | None = None,
    ) -> None:
        """Each pass leaves the inputs of the layers `taps` in `tapped`. One that picks adapters runs on `adapted`."""
        self.adapted = adapted
        self._decoder, self._store, self._limits, self._taps = decoder, store, limits, taps
        device, groups = decoder.device, len(decoder.keeps.groups().windows)
        rows, round_tokens = _ragged_rows(limits.sequences), ROUND_TOKENS if limits.drafts else 0
        tokens = max(limits.tokens + _MOST_PADDING, 2 * round_tokens)  # dummy rows never double a round
        largest = _Shape(tokens, rows, tokens + rows, 0, False, False, picks_adapters=True)
        size, chosen = largest.sections()[-1].stop, max(rows, round_tokens)
        # The last pass's tokens, or the drafts, lie right before the inputs, so one lookup finds a token in either.
        self._memory = torch.zeros(chosen + size, dtype=torch.int64, device=device)
        self.chosen, self._inputs = self._memory[:chosen], self._memory[chosen:]
        width = pages_for(limits.length + limits.drafts)
        self._pages = torch.empty(groups, rows, width, dtype=torch.int32, device=device)
        tapped_width = len(taps) * decoder.layers[0].mixer_branch.input.inputs
        self.tapped = torch.empty(tokens, tapped_width, dtype=decoder.dtype, device=device)
        most_drafted = min(capturing.graph_rows(limits.sequences, device) * (1 + limits.drafts), 2 * round_tokens)
        self._drafted = decoder.memory_for_drafts(most_drafted)
        self._last_shape = largest
        positions = [0] if limits.restart_length is None else [0, limits.restart_length]
        self._rotations = [decoder.rotations(torch.tensor([[each]], device=device)) for each in positions]
        self.graphs = ShapeGraphs(decoder)

    def __call__(self, inputs: PassInputs) -> Tensor:
        """The hidden states [results, width], which the next pass may overwrite."""
        long_chunks = self._long_chunks(inputs)
        padded = None if long_chunks else self._graph_shape(inputs)
        shape = self._last_shape = padded or _exact_shape(inputs)._replace(long_chunks=long_chunks)
        self._upload(inputs, shape)
        eager_runs = 1 if shape.is_decode and not shape.drafts else 2  # many another shape never comes again
        hidden = self.graphs.run(self._forward, shape, eager_runs) if padded else self._forward(shape)
        return hidden[: len(inputs.results)]

    def accept(self, counts: np.ndarray) -> None:
        """Comes after a pass with drafts: moves each sequence's recurrent states past that many of its tokens."""
        padded = np.zeros(self._last_shape.sequences, np.int32)
        padded[: len(counts)] = counts
        self._decoder.accept(self._batch(self._last_shape), self._store, upload(padded, self._decoder.device))

    def _long_chunks(self, inputs: PassInputs) -> tuple[LongChunk, ...]:
        mixer = self._decoder.layers[0].mixer
        if inputs.is_decode or not isinstance(mixer, LatentAttention):
            return ()
        counts, keys = inputs.counts, inputs.lengths + inputs.counts
        chunks = np.stack([np.arange(len(counts)), counts.cumsum() - counts, counts, keys], 1)
        return tuple(map(LongChunk._make, chunks[ops.is_long_chunk(counts, keys, mixer.heads)].tolist()))

    def _graph_shape(self, inputs: PassInputs) -> _Shape | None:
        if not self.graphs.is_in_use:
            return None
        exact, width = _exact_shape(inputs), self._pages.shape[2]
        if exact.is_decode:
            rows = capturing.graph_rows(exact.sequences, self._decoder.device)
            tokens = rows * (1 + exact.drafts)
            return exact._replace(tokens=tokens, sequences=rows, results=tokens, width=width)
        tokens = capturing.graph_rows(exact.tokens, self._decoder.device)
        rows = _ragged_rows(exact.sequences)
        if tokens > self._limits.graph_tokens or tokens - exact.tokens >= _MOST_PADDING or exact.results > rows:
            return None
        return exact._replace(tokens=tokens, sequences=rows, results=rows, width=width)

    def _upload(self, inputs: PassInputs, shape: _Shape) -> None:
        """A dummy sequence has a negative length, and a dummy token lies past the last bound. Both give NaN."""
        sections, device, count, total = shape.sections(), self._decoder.device, len(inputs.counts), len(inputs.tokens)
        packed = np.zeros(sections[-1].stop, np.int64)
        tokens, sources, positions, results, picks, narrow = (packed[section] for section in sections)
        lengths, bounds, *_ = by_sequence = narrow.view(np.int32).reshape(4, -1)
        if inputs.state_slots is not None:
            by_sequence[2:, :count] = inputs.state_slots
        tokens[:total] = inputs.tokens
        sources[:] = np.arange(len(self.chosen), len(self.chosen) + shape.tokens)
        sources[inputs.fed[:, 0]] = inputs.fed[:, 1]
        results[: len(inputs.results)] = inputs.results
        lengths[:count], lengths[count:] = inputs.lengths, -1
        bounds[1 : count + 1], bounds[count + 1 :] = inputs.counts.cumsum(), total
        positions[:total] = np.arange(total) + (inputs.lengths - bounds[:count]).repeat(inputs.counts)
        if inputs.adapters is not None:
            picks = picks.view(np.int32)
            picks[:total], picks[total:] = inputs.adapters.repeat(inputs.counts), NO_ADAPTER
        if shape.drafts and (table := self._decoder.embedding.position_range):
            positions.clip(max=table[-1], out=positions)  # a draft past the table's end must not give NaN
        self._inputs[: len(packed)].copy_(staged(packed, device), non_blocking=True)
        self._pages[:, :count, : inputs.pages.shape[2]].copy_(staged(inputs.pages, device), non_blocking=True)

    def _forward(self, shape: _Shape) -> Tensor:
        decoder = self.adapted if shape.picks_adapters else self._decoder
        assert decoder is not None
        return decoder(self._batch(shape), self._store).flatten(0, 1)

    def _batch(self, shape: _Shape) -> Batch:
        _, sources, positions, results, picks, narrow = (self._inputs[section] for section in shape.sections())
        lengths, bounds, *_ = by_sequence = narrow.view(torch.int32).view(4, -1)
        axes = (shape.sequences, 1 + shape.drafts) if shape.is_decode else (1, shape.tokens)
        drafted = self._drafted if shape.drafts else None
        return Batch(
            tokens=self._memory.index_select(0, sources).view(axes),
            positions=positions.view(axes),
            lengths=lengths[:-1],
            rotations=self._rotations[shape.is_long],
            cu_seqlens=None if shape.is_decode else bounds,
            pages=self._pages[:, : shape.sequences, : shape.width],
            logit_rows=None if shape.is_decode else results,
            taps=Taps(self._taps, self.tapped[: shape.tokens].unflatten(0, axes)) if self._taps else None,
            adapters=picks.view(torch.int32)[: shape.tokens].view(axes) if shape.picks_adapters else None,
            state_slots=by_sequence[2:, :-1],
            drafted=None if drafted is None else drafted[:, : shape.tokens].unflatten(1, axes),
            long_chunks=shape.long_chunks,
        )


def _exact_shape(inputs: PassInputs) -> _Shape:
    sizes = len(inputs.tokens), len(inputs.counts), max(len(inputs.results), 1), inputs.pages.shape[2]
    return _Shape(*sizes, inputs.is_decode, inputs.is_long, inputs.drafts, inputs.adapters is not None)


def _ragged_rows(sequences: int) -> int:
    return max(2 ** (sequences - 1).bit_length(), _LEAST_RAGGED_ROWS)
