"""Generates greedily or by sampling. On a GPU the host stays one step behind, so the device never waits for it."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.models import passes
from ds_ops.models.decoder import Decoder, Inputs, Rotations
from ds_ops.models.head import Head
from ds_ops.models.kv_cache import KVCache
from ds_ops.options import NO_TOKEN
from ds_ops.runtime import chooser, graphs
from ds_ops.runtime.settings import Settings
from ds_ops.runtime.step import Shape, shape_of
from ds_ops.runtime.token_step import TokenStep

# The length limit sizes a mask, so an output that is as good as unbounded gets the longest that a device could hold.
_LONGEST_OUTPUT = 2**22


class Request(NamedTuple):
    prompt: Inputs  # the part that the cache lacks
    cache: KVCache
    settings: Settings
    first_capacity: int


class Generation:
    """One call's run of steps."""

    _SPARE_SLOTS = 0  # what a step may write past the last token
    _step: Any

    def __init__(self, decoder: Decoder, request: Request) -> None:
        self._decoder = decoder
        self._request = request
        self._batch, self._new = request.prompt.tokens.shape[:2]
        self._prompt_length = request.cache.get_seq_length() + self._new
        self._longest = self._prompt_length + min(request.settings.most_tokens, _LONGEST_OUTPUT) + self._SPARE_SLOTS
        self._last_position = int(request.prompt.positions[:, -1].max())
        self._launched = 0
        self._pending: deque[torch.cuda.Event] = deque()

    def keeps_its_frequencies(self) -> bool:
        first, most = int(self._request.prompt.positions.max()) + 1, self._request.settings.most_tokens
        lengths = min(first, self._last_position + 2), max(first, self._last_position + most)
        return all(rope.is_steady(*lengths) for rope in self._decoder.ropes.values())

    def run(self, head: Head, shelf: graphs.Shelf, on_tokens: Callable[[list[int]], None]) -> None:
        """Calls `on_tokens` with each step's tokens. The cache ends with all but the last of them, also on an error."""
        decoder, (prompt, cache, settings, capacity) = self._decoder, self._request
        rotations = decoder.rotations(prompt.positions)
        if self._prompt_length + self._SPARE_SLOTS >= capacity:  # or it would double at the first step
            capacity = self._prompt_length + min(settings.most_tokens, capacity) + self._SPARE_SLOTS
        self._workspace = cache.reserve(decoder, self._batch, self._prompt_length, capacity)

        with self._borrow_step(shelf, shape_of(decoder, prompt, rotations, self._longest), rotations, head) as step:
            self._step, past, received = step, self._prompt_length - self._new, 0
            chooser.start(step.progress, settings)
            step.go_on_from(prompt, rotations, self._prompt_length - 1)
            step.caches.use(self._workspace)
            hidden = passes.run(decoder, prompt, rotations, self._workspace, past, last_only=True)
            cache.commit(self._workspace, self._prompt_length)
            try:
                self._begin(hidden)
                unfinished = set(range(self._batch))
                while unfinished and received < settings.most_tokens:
                    tokens = self._receive(received)
                    if any(tokens[row] == NO_TOKEN for row in unfinished):
                        raise RuntimeError(
                            "the scores hold NaN or infinity, so no token can be drawn: check the weights, "
                            "or use bfloat16 where float16 overflows"
                        )
                    unfinished = {row for row in unfinished if tokens[row] not in settings.end_tokens}
                    received += 1
                    on_tokens(tokens)
            finally:
                if decoder.device.type == "cuda":  # a step that is under way still writes to the host's memory
                    torch.cuda.current_stream(decoder.device).synchronize()
                step.caches.use(None)
                cache.commit(self._workspace, self._prompt_length + max(received - 1, 0))

    def graph_obstacle(self) -> str | None:
        """After `run`: why its steps were no graph."""
        return self._step.obstacle() or self._step.capture_failure

    def _borrow_step(
        self, shelf: graphs.Shelf, shape: Shape, rotations: Rotations, head: Head
    ) -> AbstractContextManager[Any]:
        return shelf.borrow((shape, head.identity()), lambda: TokenStep(self._decoder, shape, rotations, head))

    def _begin(self, hidden: Tensor) -> None:
        self._step.finish(hidden)
        self._note_launch()

    def _receive(self, index: int) -> list[int]:
        if self._launched == index:
            self._launch()
        known = self._decoder.position_range
        may_go_on = self._launched < self._request.settings.most_tokens
        # All ranks must run the same steps, whichever of them has captured its graph.
        runs_ahead = self._step.is_graph or (self._decoder.shard is not None and self._decoder.device.type == "cuda")
        if runs_ahead and may_go_on and (known is None or self._last_position + self._launched in known):
            self._launch()
        if self._pending:
            self._pending.popleft().synchronize()
        return self._step.chosen(self._prompt_length + index)

    def _launch(self) -> None:
        length = self._prompt_length + self._launched - 1
        self._decoder.check_positions(self._last_position + self._launched)
        self._make_room(length + 1)
        self._step.run(self._workspace, length)
        self._note_launch()

    def _make_room(self, slots: int) -> None:
        if slots > self._workspace.capacity:
            self._step.caches.use(None)
            self._workspace = self._request.cache.reserve(self._decoder, self._batch, slots, slots)
            self._step.caches.use(self._workspace)

    def _note_launch(self) -> None:
        self._launched += 1
        if self._decoder.device.type == "cuda":
            self._pending.append(torch.cuda.current_stream(self._decoder.device).record_event())
