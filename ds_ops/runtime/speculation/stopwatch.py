"""Times a device's work without waiting for it."""

import time
from typing import Self

import torch


class Stopwatch:
    """It starts when the work that was launched before it has ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def stop(self) -> Self:
        self._end = self._now()
        return self

    def microseconds(self) -> int:
        """Once the device has got that far."""
        start, end = self._start, self._end
        if isinstance(start, float) and isinstance(end, float):
            return round(1e6 * (end - start))
        assert not isinstance(start, float) and not isinstance(end, float)
        return round(1e3 * start.elapsed_time(end))

    def _now(self) -> float | torch.cuda.Event:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
