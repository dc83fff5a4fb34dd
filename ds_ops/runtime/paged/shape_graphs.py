"""Keeps a graph for each shape in which a function is run again and again."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from ds_ops.models.decoder import Decoder
from ds_ops.runtime import capturing
from ds_ops.runtime.graphs import Graph


class ShapeGraphs:
    """The graphs run one at a time, so all share one pool of memory."""

    def __init__(self, decoder: Decoder, drafter: Decoder | None = None) -> None:
        """The ranks of `decoder` capture together. The function may run its `drafter` too."""
        self._decoder, self._obstacle = decoder, partial(_obstacle, decoder, drafter)
        self._graphs: dict[Hashable, Graph] = {}
        self._eager_runs = Counter[Hashable]()
        may_capture = capturing.least_among_replayers(decoder, not self._obstacle())[0]
        self._attempts_left = capturing.CAPTURE_ATTEMPTS if may_capture else 0
        self.misses = 0  # the runs that were slower than their shape's will be

    @property
    def is_in_use(self) -> bool:
        return bool(self._attempts_left or self._graphs)

    def run(self, forward: Callable[[Any], Tensor], shape: Hashable, eager_runs: int) -> Tensor:
        """`forward(shape)`, which the next run may overwrite. It is captured once it has run that many times."""
        graph = self._graphs.get(shape)
        if graph is not None and graph.is_alive:
            return graph.replay()
        result = forward(shape)
        if self._attempts_left:
            self.misses += 1
            self._eager_runs[shape] += 1
            if self._eager_runs[shape] >= eager_runs:
                self._capture(partial(forward, shape), shape)
        return result

    def _capture(self, forward: Callable[[], Tensor], shape: Hashable) -> None:
        beside = next(iter(self._graphs.values()), None)
        try:
            self._graphs[shape] = capturing.capture_on_all_ranks(forward, self._decoder, self._obstacle, beside)
            self._attempts_left = capturing.CAPTURE_ATTEMPTS
        except capturing.CaptureFailed:
            self._attempts_left -= 1


def _obstacle(decoder: Decoder, drafter: Decoder | None) -> str | None:
    return capturing.graph_obstacle(decoder) or (None if drafter is None else capturing.graph_obstacle(drafter))
