"""Generates in rounds, each of which gives every sequence a number of tokens of its own."""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import Tensor

from ds_ops.models.decoder import Decoder, Rotations
from ds_ops.models.head import Head
from ds_ops.options import MAX_TREE_TOKENS
from ds_ops.runtime import graphs
from ds_ops.runtime.loop import Generation, Request
from ds_ops.runtime.proposers import Drafter
from ds_ops.runtime.round import Drafting, Round
from ds_ops.runtime.step import Shape

_LEAST_HISTORY = 4096  # prompt lookup searches all its room in every round


class Speculation(Generation):
    """The rounds' tokens wait here until every sequence has one for the step that the loop asks for."""

    _SPARE_SLOTS = MAX_TREE_TOKENS
    _step: Round

    def __init__(self, decoder: Decoder, request: Request, drafting: Drafting, ids: Tensor) -> None:
        """`ids` is the whole prompt, also the part that the cache holds."""
        super().__init__(decoder, request)
        self._drafting, self._ids = drafting, ids
        self._tokens: list[list[int]] = []
        self._outcomes: deque[Tensor] = deque()  # of the rounds that the host has not read
        self._unfinished: set[int] = set()
        self._passes = self._gained = 0  # summed over the sequences, each until its end

    @property
    def tokens_per_pass(self) -> float | None:
        return self._gained / self._passes if self._passes else None

    @contextmanager
    def _borrow_step(self, shelf: graphs.Shelf, shape: Shape, rotations: Rotations, head: Head) -> Iterator[Round]:
        drafting, is_penalised = self._drafting, self._request.settings.choice.penalty != 1
        source = drafting.source
        identity: Hashable = source
        if isinstance(source, Drafter):
            identity, drafter = (source.decoder, source.head.identity()), source.decoder
            # A round holds its drafter's weights.
            shelf.discard(lambda step: isinstance(step, Round) and step.drafter not in (None, drafter))
        else:
            shape = shape._replace(limit=max(_LEAST_HISTORY, 1 << (self._longest - 1).bit_length()))
        kind = shape, head.identity(), identity, drafting.drafts, drafting.leaves, is_penalised
        with shelf.borrow(kind, lambda: Round(self._decoder, shape, rotations, head, drafting, is_penalised)) as step:
            try:
                yield step
            finally:
                step.proposer.end()

    def _begin(self, hidden: Tensor) -> None:
        known, most = self._decoder.position_range, self._longest - self._SPARE_SLOTS - self._prompt_length
        self._most = most if known is None else min(most, known.stop - self._last_position)
        self._tokens = [[token] for token in self._step.begin(hidden, self._prompt_length - 1 + self._most)]
        ends = self._request.settings.end_tokens
        self._unfinished = {row for row, [token] in enumerate(self._tokens) if token not in ends}
        self._step.proposer.start(self._ids, self._request.prompt.mask, self._workspace)

    def _receive(self, index: int) -> list[int]:
        self._decoder.check_positions(self._last_position + index)
        while (fewest := min(map(len, self._tokens))) <= index:
            if not self._outcomes:
                self._launch()
            if self._step.is_graph and len(self._outcomes) == 1 and fewest + 1 + self._drafting.drafts < self._most:
                self._launch()
            self._read_round()
        return [tokens[index] for tokens in self._tokens]

    def _launch(self) -> None:
        step = self._step
        most_gained = max(map(len, self._tokens)) + len(self._outcomes) * (1 + self._drafting.drafts)
        slots = self._prompt_length - 1 + min(most_gained, self._most) + step.layout.size
        self._make_room(slots)
        step.proposer.reserve(slots, self._workspace.capacity)
        self._outcomes.append(step.run(self._workspace, slots - 1).to("cpu", non_blocking=True, copy=True))
        self._note_launch()

    def _read_round(self) -> None:
        if self._pending:
            self._pending.popleft().synchronize()
        for row, (gained, *tokens) in enumerate(self._outcomes.popleft().tolist()):
            self._tokens[row] += tokens[:gained]
            if gained and row in self._unfinished:
                self._passes += 1
                self._gained += gained
                if tokens[gained - 1] in self._request.settings.end_tokens:
                    self._unfinished.remove(row)
