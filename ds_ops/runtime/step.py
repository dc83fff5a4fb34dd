"""One token of each sequence through the decoder: launch by launch the first time, and from then on as a graph."""

import logging
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache import Workspace
from ds_ops.cache.workspace import KeysAndValues
from ds_ops.models import passes
from ds_ops.models.decoder import Decoder, Inputs, Rotations
from ds_ops.runtime import graphs
from ds_ops.runtime.caches import Caches

_LEAST_LIMIT = 2**17  # a graph serves sequences up to its limit, which costs a padded batch a byte for each token
_CAPTURE_ATTEMPTS = 3

_logger = logging.getLogger("ds_ops")


class Shape(NamedTuple):
    """All that a step's graph depends on, beside the decoder."""

    batch: int
    limit: int
    masked: bool
    rotary_scales: tuple[float, ...]
    stream: Hashable  # None where no graph can run
    frames: int = 0  # the keys of cross-attention


def graph_obstacle(decoder: Decoder) -> str | None:
    """Why this decoder's steps cannot be a graph at present."""
    if not ops.on_kernels(decoder.device, decoder.layers[0].head_size):
        return "the fallback runs"
    if not all(isinstance(layer.mlp.input.activation, str) for layer in decoder.layers):
        return "the kernels lack the model's activation"
    if decoder.shard is not None and "nccl" not in torch.distributed.get_backend(decoder.shard.group):
        return "only NCCL's all-reduce can be captured"
    if torch.cuda.is_current_stream_capturing() or not ops.unwatched():
        return "a capture or a dispatch mode is under way"
    return None


def shape_of(decoder: Decoder, inputs: Inputs, rotations: Rotations, longest: int) -> Shape:
    limit = max(_LEAST_LIMIT, 1 << (longest - 1).bit_length())
    stream = None if graph_obstacle(decoder) else torch.cuda.current_stream(decoder.device)
    scales = tuple(rotation.scale for rotation in rotations.values())
    return Shape(len(inputs.tokens), limit, inputs.mask is not None, scales, stream)


class Step:
    """Reads all that varies from tensors of its own, the place of the KV cache too. So its graph never goes stale."""

    def __init__(self, decoder: Decoder, shape: Shape, rotations: Rotations) -> None:
        device = decoder.device
        self.decoder = decoder
        self.shape = shape
        self.tokens, self.positions = (torch.zeros(shape.batch, 1, dtype=torch.int64, device=device) for _ in range(2))
        self.lengths = torch.zeros(shape.batch, dtype=torch.int32, device=device)
        self.mask = (
            torch.ones(shape.batch, 1, 1, shape.limit, dtype=torch.bool, device=device) if shape.masked else None
        )
        self._rotations = {kind: turn._replace(inv_freq=turn.inv_freq.clone()) for kind, turn in rotations.items()}
        self.caches = Caches(decoder, shape.batch, shape.limit)
        self.encoded = Caches(decoder, shape.batch, shape.frames)
        self._hidden: Tensor | None = None
        self._graph: graphs.Graph | None = None
        self._attempts = 0
        self.capture_failure: str | None = None

    def go_on_from(self, inputs: Inputs, rotations: Rotations, length: int) -> None:
        """Takes the place of the last token of `inputs`, which has `length` before it. Later tokens are no padding."""
        self.positions.copy_(inputs.positions[:, -1:])
        self.lengths.fill_(length)
        if self.mask is not None and inputs.mask is not None:
            self.mask.fill_(True)[..., : length + 1] = inputs.mask
        for kind, rotation in rotations.items():
            self._rotations[kind].inv_freq.copy_(rotation.inv_freq)

    def run(self, workspace: Workspace, length: int) -> Tensor:
        """The result of `finish`, which the next run may overwrite. `length` is the last slot that it writes."""
        if length >= min(workspace.capacity, self.shape.limit):
            raise RuntimeError(f"a step has room for {min(workspace.capacity, self.shape.limit)} tokens, not more")
        if self._graph is not None:
            self._graph.launches.replay()
            return self._graph.result
        result = self._run_directly(workspace, length)
        # Asked again, because that pass may have missed a kernel.
        if self.shape.stream is not None and self._attempts < _CAPTURE_ATTEMPTS and not self.obstacle():
            self._capture()
        return result

    @property
    def is_graph(self) -> bool:
        return self._graph is not None

    def obstacle(self) -> str | None:
        return graph_obstacle(self.decoder)

    def finish(self, hidden: Tensor) -> Tensor:
        """What follows the decoder within the graph."""
        if self._hidden is None:
            with torch.inference_mode(False):
                self._hidden = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
        return self._hidden.copy_(hidden)  # out of the memory that graphs share

    def _capture(self) -> None:
        """The step has run, so a failure, such as another thread's `torch.cuda.synchronize()`, costs only speed."""
        self._attempts += 1
        try:
            self._graph, self.capture_failure = graphs.capture(self._launch, self.decoder.device), None
        except RuntimeError as error:
            self.capture_failure = f"the capture failed: {str(error).splitlines()[0]}"
            _logger.warning("ds_ops runs a step without a graph, which is slower, because %s", self.capture_failure)
            if isinstance(error, torch.OutOfMemoryError):  # a capture cannot draw on the allocator's cache
                torch.cuda.empty_cache()

    def _run_directly(self, workspace: Workspace, length: int) -> Tensor:
        inputs = Inputs(self.tokens, self.positions, None if self.mask is None else self.mask[..., : length + 1])
        crossed = (lambda _: self.encoded.stored) if self.shape.frames else None
        return self.finish(passes.run(self.decoder, inputs, self._rotations, workspace, length, crossed=crossed))

    def _launch(self) -> Tensor:
        inputs, attend = Inputs(self.tokens, self.positions, self.mask), partial(self.caches.attend, self.lengths)
        look = partial(self.encoded.attend, None) if self.shape.frames else None
        return self.finish(self.decoder(inputs, self._rotations, attend, look))


def decode(
    decoder: Decoder,
    inputs: Inputs,
    workspace: Workspace,
    past: int,
    shelf: graphs.Shelf,
    encoded: Sequence[KeysAndValues] = (),
) -> Tensor:
    """`passes.run`, through a graph where the call is a decode step that one can serve.

    `encoded` is each layer's dense keys and values for cross-attention.
    """
    rotations = decoder.rotations(inputs.positions)
    is_step = past and inputs.tokens.shape[1:] == (1,) and inputs.key_bias is None
    if not is_step or (shape := shape_of(decoder, inputs, rotations, past + 1)).stream is None:
        return passes.run(decoder, inputs, rotations, workspace, past, crossed=(lambda _: encoded) if encoded else None)
    shape = shape._replace(frames=encoded[0][0].shape[2] if encoded else 0)
    with shelf.borrow(shape, lambda: Step(decoder, shape, rotations)) as step:
        step.tokens.copy_(inputs.tokens)
        step.go_on_from(inputs, rotations, past)
        step.caches.use(workspace)
        step.encoded.use(encoded)
        hidden = step.run(workspace, past).clone()
        step.caches.use(None)
        step.encoded.use(None)
    return hidden
