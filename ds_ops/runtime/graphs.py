"""Capturing CUDA graphs, and keeping a few."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

KEPT_GRAPHS = 8  # each holds a few megabytes, and takes some milliseconds to capture again

# In some releases, torch's generator for a GPU refuses to draw while any thread captures.
no_capture = threading.RLock()

_Result = TypeVar("_Result")


class _Pool:
    """The memory for the temporaries of all graphs that one stream replays, which never run at the same time.

    They must share it: cuBLAS takes its scratch memory from the first graph's pool, and later graphs use that too.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._anchor = torch.cuda.CUDAGraph()  # a pool ends with its last graph
        _record(self._anchor, lambda: torch.zeros(1, device=stream.device), stream, None)
        self.handle = self._anchor.pool()


class Graph:
    def __init__(self, launches: torch.cuda.CUDAGraph, result: Tensor, pool: _Pool) -> None:
        self.launches = launches
        self.result = result  # if it is a temporary, the next replay of any graph may overwrite it
        self._pool = pool

    def __del__(self, no_capture: Any = no_capture) -> None:  # bound here, since globals may go first at exit
        with no_capture:  # freeing a graph would break another thread's capture
            vars(self).clear()


_capturing_streams: dict[torch.cuda.Stream, torch.cuda.Stream] = {}  # by the stream that replays
_pools: WeakValueDictionary[torch.cuda.Stream, _Pool] = WeakValueDictionary()  # by the stream that captures


def capture(body: Callable[[], Tensor], device: torch.device) -> Graph:
    """Records the launches of `body` without running them, to be replayed on the current stream.

    Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache.
    """
    replaying = torch.cuda.current_stream(device)
    with no_capture, _without_collection(), torch.inference_mode(False), torch.no_grad():
        if replaying not in _capturing_streams:
            _capturing_streams[replaying] = torch.cuda.Stream(device, priority=-1)
        stream, launches = _capturing_streams[replaying], torch.cuda.CUDAGraph()
        pool = _pools[stream] = _pools.get(stream) or _Pool(stream)
        try:
            return Graph(launches, _record(launches, body, stream, pool.handle), pool)
        except BaseException:
            # After a capture that CUDA has invalidated, torch goes on recording to the pool, and its generator
            # refuses to draw until another capture has ended well.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device_index, pool.handle)
            _capturing_streams[replaying] = torch.cuda.Stream(device, priority=-1)
            _Pool(_capturing_streams[replaying])
            raise


def _record(graph: torch.cuda.CUDAGraph, body: Callable[[], Tensor], stream: torch.cuda.Stream, pool: Any) -> Tensor:
    with torch.cuda.stream(stream):
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            result = body()
            graph.capture_end()
        except BaseException:
            if torch.cuda.is_current_stream_capturing():
                with suppress(RuntimeError):
                    graph.capture_end()
            raise
    return result


class Shelf:
    """The most recently used things of each kind that are not in use. Two threads never hold the same one."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Any] = {}

    @contextmanager
    def borrow(self, kind: Hashable, make: Callable[[], _Result]) -> Iterator[_Result]:
        """After an error the thing is dropped, since its state is unknown."""
        with no_capture:  # the shelf's lock too: with a second one, freeing a graph could deadlock
            thing = self._idle.pop(kind, None)
        if thing is None:
            with torch.inference_mode(False):  # so that its tensors can be written in either mode
                thing = make()
        yield thing
        with no_capture:
            self._idle[kind] = thing
            if len(self._idle) > KEPT_GRAPHS:
                del self._idle[next(iter(self._idle))]

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        with no_capture:
            self._idle = {kind: thing for kind, thing in self._idle.items() if not is_stale(thing)}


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
