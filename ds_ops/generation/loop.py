"""Generates greedily or by sampling. On a GPU the host stays one step behind, so the device never waits for it."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.generation import graphs
from ds_ops.generation.step import graph_obstacle, shape_of
from ds_ops.generation.token_step import TokenStep
from ds_ops.models import passes
from ds_ops.models.decoder import Decoder, Inputs
from ds_ops.models.head import Head
from ds_ops.models.kv_cache import KVCache
from ds_ops.options import NO_TOKEN, Choice


class Request(NamedTuple):
    prompt: Inputs  # the part that the cache lacks
    cache: KVCache
    choice: Choice
    seen: Tensor  # as in `Settings`
    end_tokens: frozenset[int]
    most_tokens: int
    first_capacity: int


class Generation:
    """One call's run of steps."""

    def __init__(self, decoder: Decoder, request: Request) -> None:
        self._decoder = decoder
        self._request = request
        self._batch, self._new = request.prompt.tokens.shape[:2]
        self._prompt_length = request.cache.get_seq_length() + self._new
        self._last_position = int(request.prompt.positions[:, -1].max())
        self._launched = 0  # choices of a token
        self._pending: deque[torch.cuda.Event] = deque()

    def keeps_its_frequencies(self) -> bool:
        first = int(self._request.prompt.positions.max()) + 1
        lengths = min(first, self._last_position + 2), max(first, self._last_position + self._request.most_tokens)
        return all(rope.is_steady(*lengths) for rope in self._decoder.ropes.values())

    def run(self, head: Head, shelf: graphs.Shelf, on_tokens: Callable[[list[int]], None]) -> None:
        """Calls `on_tokens` with each step's tokens. The cache ends with all but the last of them, also on an error."""
        decoder, request = self._decoder, self._request
        rotations = decoder.rotations(request.prompt.positions)
        # The limit sizes a mask, so an output that is as good as unbounded gets the longest that a device could hold.
        shape = shape_of(decoder, request.prompt, rotations, self._prompt_length + min(request.most_tokens, 2**22))
        capacity = request.first_capacity
        if self._prompt_length >= capacity:  # or it would double at the first step
            capacity = self._prompt_length + min(request.most_tokens, capacity)
        self._workspace = request.cache.reserve(decoder, self._batch, self._prompt_length, capacity)

        with shelf.borrow((shape, head.identity()), lambda: TokenStep(decoder, shape, rotations, head)) as step:
            self._step, past, received = step, self._prompt_length - self._new, 0
            step.start(request.choice, request.end_tokens, request.seen)
            step.go_on_from(request.prompt, rotations, self._prompt_length - 1)
            step.use(self._workspace)
            hidden = passes.run(decoder, request.prompt, rotations, self._workspace, past, last_only=True)
            request.cache.commit(self._workspace, self._prompt_length)
            try:
                step.finish(hidden)
                self._note_launch()
                unfinished = set(range(self._batch))
                while unfinished and received < request.most_tokens:
                    tokens = self._receive(received)
                    if any(tokens[row] == NO_TOKEN for row in unfinished):
                        raise RuntimeError(
                            "the scores hold NaN or infinity, so no token can be drawn: check the weights, "
                            "or use bfloat16 where float16 overflows"
                        )
                    unfinished = {row for row in unfinished if tokens[row] not in request.end_tokens}
                    received += 1
                    on_tokens(tokens)
            finally:
                if decoder.device.type == "cuda":  # a step that is under way still writes to the host's memory
                    torch.cuda.current_stream(decoder.device).synchronize()
                request.cache.commit(self._workspace, self._prompt_length + max(received - 1, 0))

    def graph_obstacle(self) -> str | None:
        """After `run`: why its steps were no graph."""
        return graph_obstacle(self._decoder) or self._step.capture_failure

    def _receive(self, index: int) -> list[int]:
        if self._launched == index:
            self._launch()
        known = self._decoder.position_range
        may_go_on = self._launched < self._request.most_tokens
        # All ranks must run the same steps, whichever of them has captured its graph.
        runs_ahead = self._step.is_graph or (self._decoder.shard is not None and self._decoder.device.type == "cuda")
        if runs_ahead and may_go_on and (known is None or self._last_position + self._launched in known):
            self._launch()
        if self._pending:
            self._pending.popleft().synchronize()
        return self._step.chosen(self._prompt_length + index)

    def _launch(self) -> None:
        request, length = self._request, self._prompt_length + self._launched - 1
        self._decoder.check_positions(self._last_position + self._launched)
        if length == self._workspace.capacity:
            request.cache.commit(self._workspace, length)
            self._workspace = request.cache.reserve(self._decoder, self._batch, length + 1, request.first_capacity)
            self._step.use(self._workspace)
        self._step.run(self._workspace, length)
        self._note_launch()

    def _note_launch(self) -> None:
        self._launched += 1
        if self._decoder.device.type == "cuda":
            self._pending.append(torch.cuda.current_stream(self._decoder.device).record_event())
