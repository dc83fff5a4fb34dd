"""Times GPU work by replaying CUDA graphs, and measures the two limits of the hardware."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

ROUNDS = 15


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """One graph of all the calls, back to back. The first has run before, so nothing is being set up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def median_microseconds(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The runs take turns, and a different one leads each round, so that all meet the same clocks and power limit."""
    names = list(runs)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for round_ in range(-2, ROUNDS):
        lead = round_ % len(names)
        for name in names[lead:] + names[:lead]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            runs[name]()
            end.record()
            end.synchronize()
            if round_ >= 0:
                events[name].append((start, end))
    return {name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[name]) for name in names}


def hardware_limits() -> dict[str, float]:
    """What a sum over 4 GB reads, and what a large bfloat16 product computes."""
    numbers = torch.randn(2**30, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    times = median_microseconds({"read": numbers.sum, "product": lambda: matrix @ matrix})
    return {
        "read_tb_per_s": numbers.nbytes / times["read"] / 1e6,
        "matmul_tflop_per_s": 2 * len(matrix) ** 3 / times["product"] / 1e6,
    }
