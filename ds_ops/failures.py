"""Words what goes wrong in an engine for the user of a command, who should see no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

POOL_CURE = "lower --cache-tokens or --cache-states, or take a smaller model or a --dtype of half precision"


def is_out_of_memory(error: BaseException) -> bool:
    causes = error, error.__cause__  # a Batcher passes on what stopped its thread
    has_class = any(isinstance(cause, torch.OutOfMemoryError | MemoryError) for cause in causes)
    return has_class or "allocate memory" in str(error)  # torch has no class for a CPU's lack of it


@contextmanager
def failures_explained(memory_cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:  # such as scores that overflow at a tiny temperature
        raise ValueError(f"out of memory: {memory_cure}\n{error}" if is_out_of_memory(error) else error) from error
