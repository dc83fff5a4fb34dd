"""Decides how many tokens a round drafts, from what drafts have gained and what rounds have cost."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from statistics import median_low

import numpy as np

_COUNTS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47)  # each needs a graph; with the last token, most fill a kernel's tile
_MEMORY = 0.9  # the weight that a round's evidence keeps from one step to the next
_HOPE = 0.6  # the acceptance that is assumed without evidence
_HOPE_WEIGHT = 1.0  # the drafts that this assumption counts as
_PROMISING_HITS = 1.5  # hope alone does not pay for capturing a round of more drafts
_UNTRIED_DRAFT = 0.02  # of a round's time: what one more draft is hoped to cost
_PROBING_SHARE = 0.005  # of the time, for rounds that only find out whether drafts would pay again
_FIRST_PAUSE, _LONGEST_PAUSE = 3, 256  # steps between two such rounds; the first is also the factor by which they grow
_TIMINGS = 5


class _Rate:
    def __init__(self) -> None:
        self.hits = self._tries = 0.0

    def add(self, hits: int, tries: int) -> None:
        self.hits, self._tries = self.hits * _MEMORY + hits, self._tries * _MEMORY + tries

    def estimate(self, hope: float) -> float:
        return (self.hits + hope * _HOPE_WEIGHT) / (self._tries + _HOPE_WEIGHT)


class Pacer:
    """A `load` names the steps that take equally long, such as those of one batch size.

    Its choices follow from its notes alone, so ranks that note the same choose the same.
    """

    def __init__(self, most: int) -> None:
        self._counts = [*(count for count in _COUNTS if count < most), most]
        self._seconds: dict[Hashable, dict[int, deque[float]]] = defaultdict(dict)
        self._hope = _HOPE
        self._forget()

    def restart(self) -> None:
        """For another text. The times stay, and the acceptance so far shapes what is hoped for."""
        self._hope = (self._hope + self._first.estimate(self._hope)) / 2
        self._forget()

    def choose(self, load: Hashable) -> int:
        """The drafts of the next round. With none it is a plain step."""
        costs = self._costs(load)
        if not costs:
            return 0
        first = self._first.estimate(self._hope)
        later = self._later.estimate(first)
        best = max(costs, key=lambda drafts: (1 + first * sum(later**depth for depth in range(drafts))) / costs[drafts])
        if best:
            self._idle, self._pause = 0, _FIRST_PAUSE
            return best
        if self._idle < self._pause:
            self._idle += 1
            return 0
        affordable = (costs[1] / costs[0] - 1 - first) / _PROBING_SHARE  # by what such a round is expected to lose
        self._idle, self._pause = 0, min(_FIRST_PAUSE * self._pause, max(int(affordable), 1), _LONGEST_PAUSE)
        return 1

    def note_accepted(self, drafts: int, accepted: Iterable[int]) -> None:
        """Comes after each round with drafts, with how many of them each sequence has kept."""
        counts = list(accepted)
        begun = [count for count in counts if count]
        self._first.add(len(begun), len(counts))
        self._later.add(sum(begun) - len(begun), sum(begun) - begun.count(drafts))

    def needs_time(self, load: Hashable, drafts: int) -> bool:
        """Whether such a round has been timed too seldom to rule out an outlier."""
        return len(self._seconds[load].get(drafts, ())) < _TIMINGS

    def note_time(self, load: Hashable, drafts: int, seconds: float) -> None:
        """Of a whole round that neither compiled nor captured anything."""
        self._seconds[load].setdefault(drafts, deque(maxlen=_TIMINGS)).append(max(seconds, 1e-9))

    def _forget(self) -> None:
        self._first, self._later = _Rate(), _Rate()  # of a round's first draft, and of one after an accepted one
        self._idle, self._pause = 0, _FIRST_PAUSE

    def _costs(self, load: Hashable) -> dict[int, float]:
        """Up to the count after the largest that was timed. Empty until plain steps have been, twice."""
        timed = self._seconds[load]
        if len(timed.get(0, ())) < 2:
            return {}
        known = {drafts: median_low(timed[drafts]) for drafts in sorted(timed) if len(timed[drafts]) > 1}
        most = max(known)
        counts = [count for count in self._counts if count <= most]
        costs = dict(zip(counts, np.interp(counts, list(known), list(known.values())).tolist(), strict=True))
        is_promising = not most or self._first.hits >= _PROMISING_HITS
        for count in self._counts[len(counts) : len(counts) + is_promising]:
            costs[count] = known[most] * (1 + _UNTRIED_DRAFT * (count - most))
        return costs
