"""How much memory a device has left."""

from contextlib import suppress

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    """For a GPU only a guide: it is too low on unified memory, and under an allocator that keeps no statistics."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, total = torch.cuda.mem_get_info(device)
    with suppress(RuntimeError):
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, allocated = (statistics[kind]["all"]["current"] for kind in ("reserved_bytes", "allocated_bytes"))
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return max(min(free + reserved, allowed) - allocated, 0)
    return free
