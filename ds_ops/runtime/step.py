"""A decode step: a pass that reads all that varies from tensors of its own, so that one graph of it can be replayed."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch, Source
from ds_ops.models.decoder import Decoder
from ds_ops.runtime import capturing, graphs
from ds_ops.runtime.graph_store import GraphStore


class Shape(NamedTuple):
    """All that a step's graph depends on, beside its decoder."""

    rows: int  # the sequences, and dummy rows after them
    limit: int  # the longest sequence that it serves
    masked: bool
    rotary_scales: tuple[float, ...]
    stream: Hashable  # that replays it
    may_be_graph: bool
    purpose: Hashable = None  # what else a kind of step depends on


class Step(ABC):
    """Runs `forward` launch by launch the first time, then captures that same function, and from then on replays it."""

    least_limit = 2**17  # of a small batch; a sequence that passes its limit needs a new capture
    large_tokens = 128  # more in a step make it large: a token's logits and temporaries take about a megabyte
    size = 1  # the slots that it writes for each sequence
    form: Hashable = None  # of the next pass, where `forward` has several; each gets a graph

    def __init__(self, decoder: Decoder, shape: Shape, batch: Batch) -> None:
        device, rows = decoder.device, shape.rows
        self.decoder, self.shape = decoder, shape
        self.tokens, self.positions = (torch.zeros(rows, 1, dtype=torch.int64, device=device) for _ in range(2))
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.mask = torch.ones(rows, 1, 1, shape.limit, dtype=torch.bool, device=device) if shape.masked else None
        self.is_real = torch.ones(rows, dtype=torch.bool, device=device)
        self.store = GraphStore(decoder.keeps)
        self.sequences = rows
        self.length = 0  # of the sequences, without their newest token
        self._rotations = {
            kind: each._replace(inv_freq=each.inv_freq.clone()) for kind, each in batch.rotations.items()
        }
        self._no_length = torch.tensor(-1, dtype=torch.int32, device=device)
        self._has_host_length = not shape.may_be_graph
        self._graphs: dict[Hashable, graphs.Graph] = {}
        self._failures = 0  # the captures that have failed since the last good one
        self._attempts_left = 0  # the captures that all ranks may still try in this call
        self._capture_failure: str | None = None

    @classmethod
    def limit_for(cls, rows: int, tokens: int) -> int:
        """A power of two that is at least `tokens`. A large batch starts lower, since the mask is [rows, limit]."""
        least = cls.least_limit * capturing.EXACT_ROWS // max(rows, capturing.EXACT_ROWS)
        return 2 ** (max(tokens, least) - 1).bit_length()

    @abstractmethod
    def forward(self) -> Tensor: ...

    def start(self, batch: Batch, store: Store) -> None:
        """Takes over the sequences of a rectangle, as they stand before its last token."""
        sequences, length = len(batch.tokens), batch.total_length
        if sequences != self.sequences:
            self.is_real.fill_(True)[sequences:] = False
            self.sequences = sequences
        self.positions[:sequences] = batch.positions[:, -1:]
        self.length = length - 1
        self.lengths.fill_(self.length)
        if self.mask is not None and batch.mask is not None:
            self.mask[:sequences, :, :, :length] = batch.mask
        for kind, rotation in batch.rotations.items():
            self._rotations[kind].inv_freq.copy_(rotation.inv_freq)
        self.store.point_to(store, self.shape.limit)
        attempts = capturing.CAPTURE_ATTEMPTS - self._failures if self.shape.may_be_graph else 0
        alive = sum(graph.is_alive for graph in self._graphs.values())
        fewest, most, self._attempts_left = capturing.least_among_replayers(self.decoder, alive, -alive, attempts)
        if not len(self._graphs) == fewest == -most:
            self._graphs = {}

    def release(self) -> None:
        """Lets go of the call's memory."""
        self.store.release()

    def raise_limit(self, limit: int) -> None:
        """The next run captures a new graph."""
        if self.mask is not None:
            self.mask = pad(self.mask, (0, limit - self.shape.limit), value=True)
        self.shape, self._graphs = self.shape._replace(limit=limit), {}

    def run(self) -> Tensor:
        """The result of `forward`, which the next run may overwrite."""
        if (graph := self._graphs.get(self.form)) is not None and graph.is_alive:
            return graph.replay()
        result = self.forward()
        if self._attempts_left:
            self._capture()
        return result

    @property
    def is_graph(self) -> bool:
        return any(graph.is_alive for graph in self._graphs.values())

    @property
    def is_large(self) -> bool:
        """Whether it holds much memory, and takes so long that a new capture matters little."""
        return self.shape.rows * self.size > self.large_tokens

    def obstacle(self) -> str | None:
        return capturing.graph_obstacle(self.decoder)

    def why_no_graph(self) -> str | None:
        if self.is_graph:
            return None
        if reason := self.obstacle() or self._capture_failure:
            return reason
        return None if self._attempts_left else "another rank cannot capture"

    def stored_lengths(self, lengths: Tensor) -> Tensor:
        """`lengths` as a `GraphStore` takes them: negative for the dummy rows."""
        may_have_dummies = self.shape.rows > capturing.EXACT_ROWS
        return torch.where(self.is_real, lengths, self._no_length) if may_have_dummies else lengths

    def batch(self, source: Source | None = None) -> Batch:
        """The step's own tensors. A step that cannot be a graph takes the host's length, which suits the fallback."""
        lengths = self.length if self._has_host_length else self.stored_lengths(self.lengths)
        return Batch(self.tokens, self.positions, lengths, self._rotations, self.mask, source=source)

    def _capture(self) -> None:
        self._attempts_left -= 1
        beside = next((graph for graph in self._graphs.values() if graph.is_alive), None)  # they run one at a time
        try:
            self._graphs[self.form] = capturing.capture_on_all_ranks(self.forward, self.decoder, self.obstacle, beside)
            self._capture_failure, self._failures, self._attempts_left = None, 0, capturing.CAPTURE_ATTEMPTS
        except capturing.CaptureFailed as failure:
            self._capture_failure = str(failure)
            self._failures += 1


class HiddenStep(Step):
    """The decoder alone, for a caller that has its own head and loop."""

    large_tokens = 1024  # it holds no logits, and its caller may run other steps between any two tokens

    def __init__(self, decoder: Decoder, shape: Shape, batch: Batch) -> None:
        super().__init__(decoder, shape, batch)
        if batch.tokens.dim() == 3:  # the caller embeds the tokens itself, as a vision-language model does
            self.tokens = batch.tokens.new_zeros(shape.rows, *batch.tokens.shape[1:])
        given = batch.layer_embeddings
        self._layer_embeddings = None if given is None else given.new_zeros(shape.rows, *given.shape[1:])
        self._source_store = GraphStore(decoder.keeps)
        self._source_lengths = batch.source and torch.full_like(self.lengths, int(batch.source.lengths))

    def start(self, batch: Batch, store: Store) -> None:
        super().start(batch, store)
        self.tokens[: self.sequences] = batch.tokens
        if self._layer_embeddings is not None and batch.layer_embeddings is not None:
            self._layer_embeddings[: self.sequences] = batch.layer_embeddings
        if batch.source is not None:
            self._source_store.point_to(batch.source.store, int(batch.source.lengths))

    def release(self) -> None:
        super().release()
        self._source_store.release()

    def forward(self) -> Tensor:
        lengths = self._source_lengths
        source = None if lengths is None else Source(self._source_store, self.stored_lengths(lengths))
        return self.decoder(self.batch(source)._replace(layer_embeddings=self._layer_embeddings), self.store)
