"""Lets transformers' continuous batching run on an injected model.

Its manager knows only transformers' own names for attention, and switches the model to a paged one. So the model has
the manager's names for as long as the manager uses it, and ours at all other times.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, ContinuousMixin

from ds_ops.inject.attention.callers import callers
from ds_ops.inject.attention.interface import original_name
from ds_ops.inject.attention.layers import TALLY, AttentionNames, LayerTally

REASON = "transformers' continuous batching brings its own attention"

_lock = threading.Lock()
_stock_init = ContinuousMixin.init_continuous_batching


def register() -> None:
    """Patches the class and not each model, which keeps our attention after its engine is destroyed."""
    ContinuousMixin.init_continuous_batching = _init  # type: ignore[method-assign, assignment]


def layer_tally(model: Any) -> LayerTally | None:
    """None for a model that does not have our attention."""
    return next((getattr(layer, TALLY) for layer in callers(model) if hasattr(layer, TALLY)), None)


class _Manager(ContinuousBatchingManager):
    """Switches the model's attention around the two methods that run the model."""

    tally: LayerTally
    names: AttentionNames  # as transformers chose them for this manager

    def warmup(self) -> None:
        with _switched(self.tally, self.names):
            super().warmup()

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        self.tally.count(REASON)
        with _switched(self.tally, self.names):
            super()._run_generation_loop(*args, **kwargs)


@functools.wraps(_stock_init)
def _init(model: Any, *args: Any, **kwargs: Any) -> Any:
    if (tally := layer_tally(model)) is None:
        return _stock_init(model, *args, **kwargs)
    held = (getattr(module, "config", None) for module in model.modules())
    configs = list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())
    with _switched(tally, [(config, original_name(config)) for config in configs]):
        manager: Any = _stock_init(model, *args, **kwargs)
        manager.names = [(config, config._attn_implementation) for config in configs]
    manager.__class__, manager.tally = _Manager, tally
    manager._original_attn_impl = None  # or `stop` would put transformers' name in the place of ours
    return manager


@contextmanager
def _switched(tally: LayerTally, names: AttentionNames) -> Iterator[None]:
    """Managers may overlap: the first one sets its names, and the last one to finish puts ours back."""
    with _lock:
        if not tally.managers:
            tally.suspended_names = [(config, config._attn_implementation) for config, _ in names]
            _set(names)
        tally.managers += 1
    try:
        yield
    finally:
        with _lock:
            tally.managers -= 1
            if not tally.managers:
                _set(tally.suspended_names)


def _set(names: AttentionNames) -> None:
    for config, name in names:
        config._attn_implementation_internal = name
