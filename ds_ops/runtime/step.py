"""A decode step: a pass that reads all that varies from tensors of its own, so that one graph of it can be replayed."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch, Source
from ds_ops.models.decoder import Decoder
from ds_ops.runtime import graphs
from ds_ops.runtime.graph_store import GraphStore
from ds_ops.torch_compat import WHY_ALWAYS_WATCHED

EXACT_ROWS = 8  # a batch up to this size gets no dummy rows, since each would slow the projection kernel down
CAPTURE_ATTEMPTS = 3

_logger = logging.getLogger("ds_ops")


class Shape(NamedTuple):
    """All that a step's graph depends on, beside its decoder."""

    rows: int  # the sequences, and dummy rows after them
    limit: int  # the longest sequence that it serves
    masked: bool
    rotary_scales: tuple[float, ...]
    stream: Hashable  # that replays it
    may_be_graph: bool
    purpose: Hashable = None  # what else a kind of step depends on


def graph_rows(sequences: int, device: torch.device) -> int:
    """The batch size whose graph serves this many: at most 7 rows or an eighth more."""
    if device.type != "cuda" or sequences <= EXACT_ROWS:
        return sequences
    power_of_two = 2 ** (sequences.bit_length() - 1)  # the largest that is not above `sequences`
    unit = max(EXACT_ROWS, power_of_two // 8)
    return -(-sequences // unit) * unit


def graph_obstacle(decoder: Decoder) -> str | None:
    """Why this decoder's steps cannot be a graph at present."""
    sizes, is_fp8 = {layer.head_size for layer in decoder.keeps.layers}, decoder.keeps.scales is not None
    if not all(ops.on_kernels(decoder.device, size, is_fp8) for size in sizes):
        return "the fallback runs"
    for layer in decoder.layers:
        if obstacle := layer.mixer.graph_obstacle or layer.mlp.graph_obstacle:
            return obstacle
    if decoder.shard is not None and not _uses_nccl(decoder):
        return "only NCCL's all-reduce can be captured"
    if is_watched(decoder.device):
        return WHY_ALWAYS_WATCHED or "a capture or a dispatch mode is under way"
    return graphs.obstacle()


def is_watched(device: torch.device) -> bool:
    """Whether a tracer, a dispatch mode or the caller's own capture has to see each launch."""
    return not ops.unwatched() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def least_on_any_rank(group: Any, device: torch.device, *values: int) -> list[int]:
    least = torch.tensor(values, dtype=torch.int32, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN, group)
    return least.tolist()


def least_among_replayers(decoder: Decoder, *values: int) -> list[int]:
    """NCCL needs all ranks to replay a graph, or none."""
    if decoder.shard is None or not _uses_nccl(decoder):
        return list(values)
    return least_on_any_rank(decoder.shard.group, decoder.device, *values)


class CaptureFailed(Exception):
    """As when another thread synchronizes the GPU. That costs only speed."""


def capture_on_all_ranks(
    forward: Callable[[], Tensor],
    decoder: Decoder,
    obstacle: Callable[[], str | None],
    beside: graphs.Graph | None = None,
) -> graphs.Graph:
    """The graph of a pass that has just run. If any rank has none, all raise `CaptureFailed`."""
    graph, failure, shard = None, "the capture failed on another rank", decoder.shard
    try:
        if not obstacle():  # asked again, because the pass may have missed a kernel
            graph = graphs.capture(forward, decoder.device, shard and shard.group, beside)
    except RuntimeError as error:
        failure = f"the capture failed: {str(error).splitlines()[0]}"
        _logger.warning("ds_ops runs a step without a graph, which is slower, because %s", failure)
        if isinstance(error, torch.OutOfMemoryError):  # a capture cannot draw on the allocator's cache
            torch.cuda.empty_cache()
    if not all(least_among_replayers(decoder, graph is not None)) or graph is None:
        raise CaptureFailed(failure)
    return graph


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
        least = cls.least_limit * EXACT_ROWS // max(rows, EXACT_ROWS)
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
        attempts = CAPTURE_ATTEMPTS - self._failures if self.shape.may_be_graph else 0
        alive = sum(graph.is_alive for graph in self._graphs.values())
        fewest, most, self._attempts_left = least_among_replayers(self.decoder, alive, -alive, attempts)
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
        return graph_obstacle(self.decoder)

    def why_no_graph(self) -> str | None:
        if self.is_graph:
            return None
        if reason := self.obstacle() or self._capture_failure:
            return reason
        return None if self._attempts_left else "another rank cannot capture"

    def stored_lengths(self, lengths: Tensor) -> Tensor:
        """`lengths` as a `GraphStore` takes them: negative for the dummy rows."""
        return lengths if self.shape.rows <= EXACT_ROWS else torch.where(self.is_real, lengths, self._no_length)

    def batch(self, source: Source | None = None) -> Batch:
        """The step's own tensors. A step that cannot be a graph takes the host's length, which suits the fallback."""
        lengths = self.length if self._has_host_length else self.stored_lengths(self.lengths)
        return Batch(self.tokens, self.positions, lengths, self._rotations, self.mask, source=source)

    def _capture(self) -> None:
        self._attempts_left -= 1
        beside = next((graph for graph in self._graphs.values() if graph.is_alive), None)  # they run one at a time
        try:
            self._graphs[self.form] = capture_on_all_ranks(self.forward, self.decoder, self.obstacle, beside)
            self._capture_failure, self._failures, self._attempts_left = None, 0, CAPTURE_ATTEMPTS
        except CaptureFailed as failure:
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


def _uses_nccl(decoder: Decoder) -> bool:
    return (
        decoder.shard is not None and decoder.device.type == "cuda" and "nccl" in dist.get_backend(decoder.shard.group)
    )
