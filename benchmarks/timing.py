"""Times GPU work by replaying CUDA graphs, and measures the two limits of the hardware."""

import gc
import random
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

ROUNDS = 15
FLUSHED_BYTES = 2**28


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """One graph of all the calls, back to back. The first has run before, so nothing is being set up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def median_microseconds(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The runs take turns in a new order each round: under a power limit a run inherits the clock of the one before.

    Before each timed run come an untimed one, which sets the clock, and a read of other memory, which empties L2 of
    whatever a cache hint would keep there. The GPU is still busy with them when the timed run is queued.
    """
    names, order = list(runs), random.Random(0)
    other_memory = torch.zeros(FLUSHED_BYTES // 4, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in order.sample(names, len(names)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            runs[name]()
            other_memory.sum()
            start.record()
            runs[name]()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end))
    return {name: statistics.median(times[name]) for name in names}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def hardware_limits() -> dict[str, float]:
    """What a sum over 4 GB reads, and what a large bfloat16 product computes."""
    numbers = torch.randn(2**30, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    times = median_microseconds({"read": numbers.sum, "product": lambda: matrix @ matrix})
    return {
        "read_tb_per_s": numbers.nbytes / times["read"] / 1e6,
        "matmul_tflop_per_s": 2 * len(matrix) ** 3 / times["product"] / 1e6,
    }
