"""Runs a decoder's batches: it owns the graphs, and the loop that generates."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch
from ds_ops.models.decoder import Decoder
from ds_ops.options import NO_TOKEN
from ds_ops.runtime import capturing
from ds_ops.runtime.graph_cache import GraphCache
from ds_ops.runtime.prefill import prefill
from ds_ops.runtime.speculation.round import Drafting, Round
from ds_ops.runtime.step import HiddenStep, Shape, Step
from ds_ops.runtime.token_step import Request, TokenStep

_LONGEST_OUTPUT = 2**29  # more than a device could hold, and few enough for lengths in int32


class Summary(NamedTuple):
    why_no_graph: str | None
    tokens_per_pass: float | None  # the mean gain of a sequence from a step
    state_lengths: set[int]  # the tokens that the sequences' recurrent states have seen, if the request keeps those


class Runner:
    def __init__(self, decoder: Decoder, first_slots: int) -> None:
        """A new workspace may have `first_slots`, over all its sequences, before they are needed."""
        self.decoder = decoder
        self._first_slots = first_slots
        self._graphs = GraphCache()

    def first_capacity(self, sequences: int, tokens: int, most_new: int | None = None) -> int:
        """The slots for each sequence of a new workspace, which takes `tokens` now and up to `most_new` later."""
        share = self._first_slots // sequences
        return share if most_new is None else tokens + min(most_new, max(share, tokens // 2))

    def forward(self, batch: Batch, store: Store) -> Tensor:
        """The decoder's result for a rectangle with one length. A decode step goes through a graph."""
        is_step = batch.lengths and batch.tokens.shape[1] == 1 and batch.key_bias is None and batch.images is None
        if not is_step or capturing.is_watched(self.decoder.device):
            return prefill(self.decoder, batch, store)
        purpose = batch.tokens.dim(), batch.source and batch.source.lengths
        shape = self._shape(HiddenStep, batch, batch.total_length, purpose)
        with self._graphs.borrow(shape, partial(HiddenStep, self.decoder, shape, batch)) as step:
            step.start(batch, store)
            return step.run()[: step.sequences].clone()

    def generate(
        self,
        request: Request,
        workspace: GrowingWorkspace,
        on_tokens: Callable[[list[int]], None],
        drafting: Drafting | None = None,
    ) -> Summary:
        """Calls `on_tokens` with the sequences' next tokens, until all have ended.

        By then the workspace holds the prompt and all earlier tokens. It must have room for the prompt.
        """
        prompt, head, sampling = request.prompt, request.head, request.sampling
        tokens = self.first_capacity(len(prompt.tokens), prompt.total_length, sampling.most_tokens)
        make: Callable[[], TokenStep]
        if drafting is None:
            shape = self._shape(TokenStep, prompt, tokens, head.identity())
            make = partial(TokenStep, self.decoder, shape, request)
        else:
            purpose = head.identity(), drafting.identity()
            shape = self._shape(Round, prompt, tokens + drafting.size, purpose)
            make = partial(Round, self.decoder, shape, request, drafting)
            if drafting.decoder is not None:  # a round keeps its drafter's weights alive
                self._graphs.discard(lambda step: isinstance(step, Round) and step.has_other_drafter(drafting))
        loop = _Loop(self.decoder, request, workspace)
        with self._graphs.borrow(shape, make) as step:
            try:
                return loop.run(step, on_tokens)
            finally:
                if prompt.tokens.is_cuda:  # a step that is under way still writes to the host's memory
                    torch.cuda.current_stream(self.decoder.device).synchronize()

    def _shape(self, kind: type[Step], batch: Batch, tokens: int, purpose: Hashable) -> Shape:
        device = self.decoder.device
        rows = capturing.graph_rows(len(batch.tokens), device)
        return Shape(
            rows=rows,
            limit=kind.limit_for(rows, tokens),
            masked=batch.mask is not None,
            rotary_scales=tuple(rotation.scale for rotation in batch.rotations.values()),
            stream=torch.cuda.current_stream(device) if device.type == "cuda" else None,
            may_be_graph=not capturing.graph_obstacle(self.decoder),
            purpose=(kind, purpose),
        )


class _Loop:
    """One generation. With a graph the host stays one step behind, so the device never waits for it."""

    def __init__(self, decoder: Decoder, request: Request, workspace: GrowingWorkspace) -> None:
        prompt = request.prompt
        self._decoder, self._request, self._workspace = decoder, request, workspace
        self._last_position = int(prompt.positions[:, -1].max())
        positions = decoder.embedding.position_range
        room = _LONGEST_OUTPUT if positions is None else positions.stop - self._last_position
        self._most_tokens = min(request.sampling.most_tokens, room)
        self._outcomes: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()  # launched, and not yet read
        self._tokens: list[list[int]] = [[] for _ in range(len(prompt.tokens))]  # read, and perhaps not yet passed on
        self._going = set(range(len(prompt.tokens)))  # the sequences whose end token has not been read
        self._passes = self._gained = 0  # the steps that such sequences took and the tokens that they got, summed

    def run(self, step: TokenStep, on_tokens: Callable[[list[int]], None]) -> Summary:
        sampling, observer, unfinished = self._request.sampling, self._request.observer, set(self._going)
        stopped: set[int] = set()  # by the observer; they stay unfinished if nothing pads them
        self._note(step.begin(self._request, self._workspace, self._most_tokens))
        if self._request.keeps_states:
            self._workspace.keep_states()
        for index in range(sampling.most_tokens):
            self._decoder.embedding.check_positions(self._last_position + index)
            while (fewest := min(map(len, self._tokens))) <= index:
                if not self._outcomes:
                    self._launch(step)
                may_need_another = fewest + step.most_gain < self._most_tokens
                if step.is_graph and len(self._outcomes) == 1 and may_need_another:
                    self._launch(step)  # it runs while the host reads the step before it
                self._read(step)
            tokens = [row[index] for row in self._tokens]
            if any(tokens[row] == NO_TOKEN for row in unfinished):
                raise RuntimeError(
                    "the scores hold NaN or infinity, so no token can be drawn: check the weights, "
                    "or use bfloat16 where float16 overflows"
                )
            if observer is not None:
                tokens = [token if row in unfinished else sampling.choice.pad_token for row, token in enumerate(tokens)]
                stopped |= observer.take_tokens(tokens, unfinished)
            on_tokens(tokens)
            unfinished = {row for row in unfinished if tokens[row] not in sampling.end_tokens}
            if unfinished <= stopped:
                break
            if stopped and sampling.pads_stopped:
                self._pad(step, unfinished & stopped)
                unfinished -= stopped
        lengths = set(step.lengths[: step.sequences].tolist()) if self._request.keeps_states else set()
        return Summary(step.why_no_graph(), self._gained / self._passes if self._passes else None, lengths)

    def _pad(self, step: TokenStep, rows: set[int]) -> None:
        """Gives these sequences pad tokens after the token that was read last.

        A step that runs ahead is fed that token, as it should be. Only its choice is wrong, which no step has used.
        """
        for row in rows:
            step.finish(row)
            if self._outcomes:
                step.replace_token(row, self._request.sampling.choice.pad_token)

    def _launch(self, step: TokenStep) -> None:
        # The longest output that the device can have reached, since it may be ahead of the host.
        output = min(max(map(len, self._tokens)) + len(self._outcomes) * step.most_gain, self._most_tokens)
        # The step writes its slots from that of the newest token on.
        other_slots = self._request.prompt.total_length - 1 + step.size
        step.make_room(self._workspace, other_slots + output, other_slots + self._most_tokens)
        self._note(step.launch())

    def _note(self, outcome: Tensor) -> None:
        device = self._decoder.device
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._outcomes.append((outcome, event))

    def _read(self, step: TokenStep) -> None:
        outcome, event = self._outcomes.popleft()
        if event is not None:
            event.synchronize()
        is_first, gains = not self._tokens[0], []  # the first token comes from the prompt, and not from a step
        for row, new in enumerate(step.read(outcome)):
            if new and row in self._going:
                gains.append(len(new))
                if new[-1] in self._request.sampling.end_tokens:
                    self._going.remove(row)
            self._tokens[row] += new
        if not is_first:
            self._passes += len(gains)
            self._gained += sum(gains)
            step.note_gains(gains)
