"""Counts what ds_ops leaves to transformers."""

import logging
from collections import Counter

_logger = logging.getLogger("ds_ops")


class Tally:
    """Counts calls by the reason that ds_ops did not run them. Logs `warning`, if given, once for each reason."""

    def __init__(self, warning: str | None) -> None:
        self.unserved: Counter[str] = Counter()
        self.was_traced = False  # a tracer took the original code, so its calls are not counted
        self._warning = warning
        self._warned: set[str] = set()

    def count(self, reason: str) -> None:
        self.unserved[reason] += 1
        self.warn(reason)

    def warn(self, reason: str) -> None:
        if self._warning is not None and reason not in self._warned:
            _logger.warning("%s, because %s", self._warning, reason)
        self._warned.add(reason)

    def skip_warning(self, reason: str) -> None:
        self._warned.add(reason)
