"""Captures and replays CUDA graphs.

It asks the driver, not `torch.cuda.CUDAGraph`. That class takes its stream from a pool that other threads share, and
in some releases makes their random draws raise for as long as it captures.
"""

import atexit
import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint64, c_void_p
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ds_ops.torch_compat import WHY_NO_POOLS, begin_pool, end_pool, release_pool

_NON_BLOCKING = 1  # a stream that does not wait for the default one
_RELAXED = 2  # a capture that forbids no call which leaves its stream alone
_AUTO_FREE = 1  # a launch frees what the last one allocated, which only cudaMallocAsync does in a graph

_lock = threading.RLock()  # one capture at a time; reentrant, since a graph may be freed at any point
_recorders: dict[torch.cuda.Stream, "_Recorder"] = {}  # by the stream that replays
_with_collectives: WeakSet["Graph"] = WeakSet()
_has_dead_pools = False


class Graph:
    """Recorded launches, with a memory pool for their temporaries and their result."""

    result: Tensor  # the next replay overwrites it

    def __init__(self, stream: torch.cuda.Stream, group: Any) -> None:
        self.group = group  # of the collectives among the launches
        self._stream = stream
        self._executable = c_void_p()
        self._pool: tuple[int, int] | None = None

    @property
    def is_alive(self) -> bool:
        return bool(self._executable)

    def replay(self) -> Tensor:
        with torch.cuda.device(self._stream.device_index):
            _driver("cuGraphLaunch", self._executable, c_void_p(self._stream.cuda_stream))
        return self.result

    def free(self) -> None:
        """A replay that is under way still ends."""
        global _has_dead_pools
        with _lock:
            executable, pool, self._executable, self._pool = self._executable, self._pool, c_void_p(), None
            if executable:
                _library().cuGraphExecDestroy(executable)
            if pool is not None:
                vars(self).pop("result", None)
                release_pool(self._stream.device_index, pool)
                _has_dead_pools = True

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # globals may go first at exit
        if not is_finalizing():
            self.free()


def obstacle() -> str | None:
    """Why nothing can be captured at present."""
    if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
        return "a pluggable allocator would not keep a graph's memory for it"
    return WHY_NO_POOLS


def capture(body: Callable[[], Tensor], device: torch.device, group: Any = None, beside: Graph | None = None) -> Graph:
    """Records the launches of `body` without running them, to be replayed on the current stream.

    `group` is the process group of the collectives among them. With `beside`, it shares that graph's memory, so a
    replay of either may overwrite the result of the other.
    """
    global _has_dead_pools
    stream = torch.cuda.current_stream(device)
    graph = Graph(stream, group)
    with _lock, _without_collection(), torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        if _has_dead_pools:  # torch would keep their memory, and give it to no other pool
            _has_dead_pools = False
            torch.cuda.empty_cache()
        if stream not in _recorders:
            _recorders[stream] = _Recorder(device)
        recorder = _recorders[stream]
        recorder.give_cublas_its_scratch()
        graph._pool = (beside and beside._pool) or torch.cuda.graph_pool_handle()
        with recorder.recording(graph._pool, graph._executable):
            graph.result = body()
        if group is not None:
            _free_graphs_before_their_groups()
            _with_collectives.add(graph)
    return graph


class _Recorder:
    """A stream that is ours alone, on which the graphs for one other stream are captured."""

    def __init__(self, device: torch.device) -> None:
        handle = c_void_p()
        torch.cuda.current_stream(device).query()  # makes the device's context the thread's, as the driver needs
        _driver("cuStreamCreate", byref(handle), _NON_BLOCKING)
        self._handle, self._stream = handle, torch.cuda.ExternalStream(handle.value or 0, device)
        self._scratch_pool = torch.cuda.graph_pool_handle()  # it is never released

    def give_cublas_its_scratch(self) -> None:
        """torch keeps some for each thread and stream. All graphs use it, so it must not lie in the pool of one."""
        with self.recording(self._scratch_pool, None):
            x = torch.empty(16, 16, dtype=torch.float16, device=self._stream.device)
            torch.addmm(x[0], torch.mm(x, x), x)

    @contextmanager
    def recording(self, pool: tuple[int, int], executable: c_void_p | None) -> Iterator[None]:
        """Captures this thread's launches, and if all goes well leaves their graph in `executable`."""
        device, launches = self._stream.device_index, c_void_p()
        begin_pool(device, pool)
        try:
            with torch.cuda.stream(self._stream):
                try:
                    _driver("cuStreamBeginCapture_v2", self._handle, _RELAXED)
                    yield
                finally:
                    status = _library().cuStreamEndCapture(self._handle, byref(launches))
            _check("cuStreamEndCapture", status)
            if executable is not None:
                _driver("cuGraphInstantiateWithFlags", byref(executable), launches, c_uint64(_AUTO_FREE))
        finally:
            end_pool(device, pool)
            if launches:
                _library().cuGraphDestroy(launches)


@functools.cache
def _free_graphs_before_their_groups() -> None:
    """NCCL does not let a group end while a graph holds one of its calls, and torch has no hook for that moment."""

    def free(group: Any = None) -> None:
        for graph in list(_with_collectives):
            if group is None or graph.group is group:
                graph.free()

    def after_freeing(end: Callable[[Any], None]) -> Callable[[Any], None]:
        def free_and_end(group: Any) -> None:
            free(group)
            end(group)

        return free_and_end

    for name in ("shutdown", "abort"):
        setattr(dist.ProcessGroup, name, after_freeing(getattr(dist.ProcessGroup, name)))
    atexit.register(free)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: Any) -> None:
    _check(function, getattr(_library(), function)(*arguments))


def _check(function: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error in {function}: {(text.value or b'').decode()}")


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collection may run any destructor, and some make calls that would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
