"""Times the loop's steps for a `Pacer`, and bounds the time that trying a poor drafter may take."""

import math
from collections.abc import Hashable
from time import perf_counter

from ds_ops.runtime.speculation.pacer import Pacer

_CONTEXT_UNIT = 8192  # the keys of all sequences together; fewer hardly add to a step's time
_STEADY_STEPS = 3  # the loop runs a pass ahead, so its period is a pass's time only among passes that are alike
_POOR_ACCEPTANCE = 0.15
_MEMORY = 15 / 16  # the weight that the acceptance keeps for each sequence in a round
_REST_FACTOR = 100  # times what a round has lost
LONGEST_REST = 10.0  # seconds; a round that compiled a kernel has lost far more than the next will


def load_of(sequences: int, keys: int) -> Hashable:
    """Names the decode steps that take about equally long."""
    return round(2 * math.log2(sequences)), (keys // _CONTEXT_UNIT).bit_length()


class LoopPacer:
    """Asks a `Pacer` how many tokens the loop's next round should draft, and tells it what the steps have taken.

    That one knows only rounds in a steady state. Here a try may also cost a capture and the drafter's catching up, and
    again at each new load. So while few drafts are accepted, a round that loses time is followed by a rest.
    """

    def __init__(self, most: int) -> None:
        self._pacer = Pacer(most)
        self._load: Hashable = None  # of the last steps
        self._steps = 0  # the plain ones in a row at that load
        self._last_time = self._plain_seconds = self._rest_end = 0.0
        self._acceptance = 1.0  # of a round's first draft

    def choose(self, load: Hashable) -> int:
        return 0 if perf_counter() < self._rest_end else self._pacer.choose(load)

    def note_step(self, load: Hashable) -> None:
        """Comes after each step without drafts. `load` is None unless it was a decode step at its full speed."""
        now = perf_counter()
        self._steps = self._steps + 1 if load == self._load else 1
        if load is not None and self._steps >= _STEADY_STEPS:
            self._plain_seconds = now - self._last_time
            self._pacer.note_time(load, 0, self._plain_seconds)
        self._load, self._last_time = load, now

    def note_round(self, load: Hashable, drafts: int, accepted: list[int], seconds: float) -> None:
        """`load` is None for a round that did work which the next ones will not repeat."""
        self._steps = 0
        self._pacer.note_accepted(drafts, accepted)
        if load is not None:
            self._pacer.note_time(load, drafts, seconds)
        kept, share = _MEMORY ** len(accepted), 1 - accepted.count(0) / len(accepted)
        self._acceptance = kept * self._acceptance + (1 - kept) * share
        if self._acceptance < _POOR_ACCEPTANCE:
            lost = seconds - self._plain_seconds * (1 + sum(accepted) / len(accepted))
            self._rest_end = perf_counter() + min(_REST_FACTOR * lost, LONGEST_REST)
