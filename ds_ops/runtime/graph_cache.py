"""Keeps the steps that were used last, and with them their graphs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ds_ops.runtime.step import Shape, Step

KEPT_GRAPHS = 8  # a small one holds a few megabytes, and takes some milliseconds to capture again

_Step = TypeVar("_Step", bound=Step)


class GraphCache:
    def __init__(self) -> None:
        self._idle: dict[Shape, Any] = {}  # the least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, shape: Shape, make: Callable[[], _Step]) -> Iterator[_Step]:
        """A step that no other thread has. After an error it is dropped, since its state is unknown."""
        with self._lock:
            step = self._idle.pop(shape, None)
        self.discard(lambda other: other.is_large)  # a large step is kept only for the call right after it
        if step is None:
            with torch.inference_mode(False):  # so that its tensors can be written in either mode
                step = make()
        try:
            yield step
        finally:
            step.release()
        with self._lock:
            self._idle[step.shape] = step
            if len(self._idle) > KEPT_GRAPHS:
                del self._idle[next(iter(self._idle))]

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        with self._lock:
            self._idle = {shape: step for shape, step in self._idle.items() if not is_stale(step)}
