"""Capturing CUDA graphs, and keeping a few."""

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

KEPT_GRAPHS = 8  # each holds a few megabytes, and takes some milliseconds to capture again

# torch's generator for a GPU refuses to draw while any thread captures.
no_capture = threading.RLock()

_Result = TypeVar("_Result")


def capture(body: Callable[[], _Result], device: torch.device) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """Records the launches of `body` without running them, to be replayed on the current stream.

    Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache.
    """
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(torch.cuda.current_stream(device))
    with no_capture, _without_collection(), torch.cuda.stream(stream), torch.inference_mode(False), torch.no_grad():
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            result = body()
            graph.capture_end()
        except BaseException:
            if torch.cuda.is_current_stream_capturing():
                with suppress(RuntimeError):
                    graph.capture_end()
            raise
    return graph, result


class Shelf:
    """The most recently used things of each kind that are not in use. Two threads never hold the same one."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, kind: Hashable, make: Callable[[], _Result]) -> Iterator[_Result]:
        """After an error the thing is dropped, since its state is unknown."""
        with self._lock:
            thing = self._idle.pop(kind, None)
        if thing is None:
            with torch.inference_mode(False):  # so that its tensors can be written in either mode
                thing = make()
        yield thing
        with no_capture, self._lock:  # freeing a graph would break another thread's capture
            self._idle[kind] = thing
            if len(self._idle) > KEPT_GRAPHS:
                del self._idle[next(iter(self._idle))]


@functools.cache
def _capturing_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each stream that replays: cuBLAS's scratch memory belongs to the stream on which it was captured."""
    return torch.cuda.Stream(replaying.device, priority=-1)


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collection might free an old graph, which is illegal during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
