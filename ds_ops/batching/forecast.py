"""Foresees whether the pool will hold the running sequences as they grow. One that is set back wastes its work."""

from collections.abc import Iterable

import numpy as np

from ds_ops.batching.sequence import Sequence


class Forecast:
    """It counts tokens, and each pass adds one to every sequence. In doubt it is hopeful."""

    def __init__(self, running: Iterable[Sequence], usual_output: int) -> None:
        self._usual_output = usual_output
        self._passes: list[int] = []  # that each sequence has left
        self._own: list[int] = []  # the tokens that its end would free today
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        self._passes.append(self._passes_left(sequence))
        self._own.append(sequence.length - sequence.shared)

    def has_room_for(self, joining: Sequence, free: int) -> bool:
        """Until it ends. The need peaks in the passes in which some sequence ends."""
        last, free = self._passes_left(joining), free - (joining.length - joining.stored)
        if last * (len(self._passes) + 1) <= free:
            return True
        passes, own = np.minimum([*self._passes, last], last), np.array([*self._own, 0])
        order = passes.argsort()
        passes, own = passes[order], own[order]
        growth, freed = passes * np.arange(len(passes), 0, -1), own.cumsum() - own
        return bool((growth - freed).max() <= free)

    def _passes_left(self, sequence: Sequence) -> int:
        end = min(sequence.prompt_length + max(sequence.least_output, self._usual_output), sequence.limit)
        return max(end - 1 - sequence.length, 0)  # its last token is never stored
