"""Decides which tokens the next pass takes. It knows no model and no tensor."""

from collections import OrderedDict, deque
from typing import Generic, NamedTuple, TypeVar

from ds_ops.batching.forecast import Forecast
from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.sequence import Sequence

IDLE_FACTOR = 4  # while no stream is under way, nobody feels a pass that is this many times as long
_LEAST_CHUNK = 256  # a shorter one would take as long, since the pass must read the weights
_REMEMBERED_OUTPUTS = 64

_Sequence = TypeVar("_Sequence", bound=Sequence)


class Limits(NamedTuple):
    max_running: int
    step_tokens: int  # of a pass in which some streamed sequence decodes
    costly_length: int  # a token that attends to this many costs twice as much as one that attends to none
    restart_length: int | None = None  # a longer sequence has another rope, and is computed again when it gets there
    # Fewer leave a pass waiting for the weights, so one more gains even if it is set back later.
    busy_running: int = 128


class Plan(Generic[_Sequence]):
    """One pass: a run of tokens for each of some sequences. The first three lists go together."""

    def __init__(self, is_long: bool) -> None:
        self.is_long = is_long
        self.sequences: list[_Sequence] = []
        self.starts: list[int] = []
        self.counts: list[int] = []
        # Of a token that only the device has: its place here, and its row in the last pass.
        self.fed: list[tuple[int, int]] = []
        self.drawing: list[_Sequence] = []  # the sequences that get a token
        self.drawing_places: list[int] = []  # of their last tokens in the pass
        # A prompt's positions to score, and the first one's place.
        self.scoring: list[tuple[_Sequence, range, int]] = []
        self.tokens = 0

    @property
    def is_decode(self) -> bool:
        """Whether each sequence brings one token, and draws the next."""
        return len(self.drawing) == self.tokens

    def add(self, sequence: _Sequence, count: int) -> None:
        """Also moves the sequence on, as if the pass had run."""
        start = sequence.stored
        end = sequence.stored = start + count
        self.sequences.append(sequence)
        self.starts.append(start)
        self.counts.append(count)
        if sequence.scored < sequence.prompt_length - 1 and sequence.scored < end:
            positions = range(sequence.scored, min(end, sequence.prompt_length - 1))
            self.scoring.append((sequence, positions, self.tokens + positions.start - start))
            sequence.scored = positions.stop
        self.tokens += count
        if end > len(sequence.tokens):
            self.fed.append((self.tokens - 1, sequence.row))
        if end == sequence.length:
            sequence.length, sequence.row = end + 1, len(self.drawing)
            self.drawing.append(sequence)
            self.drawing_places.append(self.tokens - 1)


class Scheduler(Generic[_Sequence]):
    """First come, first served. An older sequence may take a newer one's pages, so the oldest always advances.

    A plan may be made while the one before it runs. The tokens of all earlier ones must be in their sequences.
    """

    def __init__(self, tables: PageTables, limits: Limits) -> None:
        self.tables, self.limits = tables, limits
        self.waiting: OrderedDict[_Sequence, None] = OrderedDict()
        self.running: dict[_Sequence, None] = {}  # the oldest first; each is older than all that wait
        self.preemptions = 0
        self._last_was_long = False
        self._outputs = deque[int](maxlen=_REMEMBERED_OUTPUTS)  # the lengths of the latest to end
        self._forecast: Forecast | None = None  # of the plan that is being made

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def may_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self.limits.max_running

    def add(self, sequence: _Sequence) -> None:
        """It must fit the pool by itself."""
        self.waiting[sequence] = None

    def remove(self, sequence: _Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self._outputs.append(len(sequence.tokens) - sequence.prompt_length)
            self.tables.close(sequence)

    def forget(self) -> None:
        """Drops all K and V, as new weights demand. The running sequences will be computed again."""
        while self.running:
            self._set_back_newest()
        self.tables.forget()

    def plan(self) -> Plan[_Sequence] | None:
        """None only if there is no work, or if all of it awaits the last pass."""
        for sequence in self.running:
            self.tables.settle(sequence)
        # A pass has one rope, so short and long sequences take turns.
        turns = (False,) if self.limits.restart_length is None else (not self._last_was_long, self._last_was_long)
        for is_long in turns:
            if (plan := self._plan(is_long)).sequences:
                self._last_was_long = is_long
                return plan
        return None

    def make_round(self, plan: Plan[_Sequence], drafts: int) -> bool:
        """Takes a plan of decodes back, and makes room for that many drafts after each. False leaves it as it was.

        The sequences then stand before their last tokens until they `advance`, so no draft can be published.
        """
        runs = zip(plan.sequences, plan.starts, strict=True)
        # One whose token is still on the device is proven when that is read.
        if not all(sequence.is_proven or start == len(sequence.tokens) for sequence, start in runs):
            return False
        if not self.tables.extend_all(plan.sequences, drafts):
            return False
        for sequence in plan.sequences:
            self.advance(sequence, -1)
        return True

    def usable_drafts(self, sequence: _Sequence) -> int:
        """How many a round can accept before the sequence reaches its limit, or another rope."""
        restart = None if sequence.is_long else self.limits.restart_length
        return min(sequence.limit - 1, restart or sequence.limit) - sequence.length

    @staticmethod
    def advance(sequence: _Sequence, tokens: int) -> None:
        """By the tokens that a round has given it."""
        sequence.stored += tokens
        sequence.length += tokens

    def _plan(self, is_long: bool) -> Plan[_Sequence]:
        plan, running = Plan[_Sequence](is_long), self.running
        anyone_streams = any(sequence.is_streamed and sequence.length > sequence.prompt_length for sequence in running)
        budget = self.limits.step_tokens * (1 if anyone_streams else IDLE_FACTOR)
        for number, sequence in enumerate(list(running)):
            if number >= len(running):
                return plan  # the pool is full, so none should join
            if sequence.length == sequence.limit or self._is_long(sequence) != is_long:
                continue
            if sequence.is_long != is_long:
                self.tables.clear(sequence)
                sequence.is_long, sequence.digests = True, []
            if not (budget := self._feed(plan, sequence, budget)):
                return plan
        self._forecast = None
        while budget and (joining := self._admit(is_long)):
            budget = self._feed(plan, joining, budget)
        return plan

    def _feed(self, plan: Plan[_Sequence], sequence: _Sequence, budget: int) -> int:
        """Adds as many of its tokens as may be. Returns the rest of the budget, or 0 if it could not add all."""
        lacking, wanted, cost = sequence.length - sequence.stored, 1, 1
        if lacking > 1:
            cost += round(sequence.stored / self.limits.costly_length)
            lacking, room = self.tables.until_stop(sequence, lacking), max(budget // cost, min(budget, _LEAST_CHUNK))
            wanted = lacking if lacking <= room else self.tables.cut(sequence, room)
        while not (count := self.tables.extend(sequence, wanted)):
            if next(reversed(self.running)) is sequence:
                return 0
            self._set_back_newest()
        plan.add(sequence, count)
        return max(budget - count * cost, 0) if count == lacking else 0

    def _admit(self, is_long: bool) -> _Sequence | None:
        if not self.may_admit:
            return None
        sequence = next(iter(self.waiting))
        if sequence.length > len(sequence.tokens) or self._is_long(sequence) != is_long:
            return None
        if sequence.is_long != is_long:
            sequence.is_long, sequence.digests = is_long, []
        if not self.tables.open(sequence, spare=len(self.running)):
            return None
        if not self._joins_forecast(sequence):
            self.tables.close(sequence)
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.stored
        del self.waiting[sequence]
        self.running[sequence] = None
        return sequence

    def _joins_forecast(self, sequence: _Sequence) -> bool:
        if len(self.running) < self.limits.busy_running or (free := self.tables.room_to_grow) is None:
            return True
        if self._forecast is None:
            self._forecast = Forecast(self.running, sum(self._outputs) // max(len(self._outputs), 1))
        if not self._forecast.has_room_for(sequence, free):
            return False
        self._forecast.add(sequence)
        return True

    def _is_long(self, sequence: _Sequence) -> bool:
        return self.limits.restart_length is not None and sequence.length > self.limits.restart_length

    def _set_back_newest(self) -> None:
        sequence, _ = self.running.popitem()
        self.preemptions += 1
        self.tables.close(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
