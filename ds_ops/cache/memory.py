"""How much room a growing workspace may take, and the error when the device has too little."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch


class Demand(NamedTuple):
    """A workspace that must grow from `capacity` to at least `tokens`."""

    batch: int
    layers: int
    slot_bytes: int  # of one token's K and V in one layer
    device: torch.device
    capacity: int
    tokens: int

    def extra_bytes(self, capacity: int) -> int:
        """Layers move one at a time, so only one exists twice."""
        return self.batch * self.slot_bytes * (self.layers * (capacity - self.capacity) + self.capacity)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (statistics[kind]["all"]["current"] for kind in ("reserved_bytes", "allocated_bytes"))
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(min(free + reserved, allowed) - allocated, 0)


def affordable(demand: Demand, wanted: int) -> int:
    """A capacity from `demand.tokens` to `wanted`. Spare slots take at most half of the memory that would be left."""
    left = free_bytes(demand.device) - demand.extra_bytes(demand.tokens)
    if left < 0:
        raise _shortage(demand, demand.tokens)
    return min(wanted, demand.tokens + left // (2 * demand.batch * demand.layers * demand.slot_bytes))


@contextmanager
def explained(demand: Demand, capacity: int) -> Iterator[None]:
    """Free memory may lie in pieces that are too small, or go to another process first."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _shortage(demand, capacity) from error


def _shortage(demand: Demand, capacity: int) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"the KV workspace needs {demand.extra_bytes(capacity):,} more bytes for {demand.batch} x {capacity} tokens, "
        f"and {demand.device} has {free_bytes(demand.device):,} free: use a smaller batch or fewer tokens"
    )
