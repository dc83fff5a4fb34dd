"""Takes a failed call of transformers' `generate` back out of the caller's cache.

It would leave tokens that the caller never got, or some layers longer than others, and a retry would be silently wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ds_ops.models.compat import given_cache


@contextmanager
def cache_restored_on_error(arguments: dict[str, Any]) -> Iterator[None]:
    """For a `DynamicCache` of plain and sliding layers. Other kinds are written in place, and cannot be restored."""
    cache = given_cache(arguments)
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    if not isinstance(cache, DynamicCache) or any(type(layer) not in kinds for layer in cache.layers):
        yield
        return
    layers: list[Any] = cache.layers
    # A plain layer only grows, so its length says enough. To hold its tensors would double its memory.
    before: list[Any] = [
        dict(vars(layer)) if layer.is_sliding or not layer.get_seq_length() else layer.get_seq_length()
        for layer in layers
    ]
    try:
        yield
    except BaseException:
        del layers[len(before) :]
        for layer, state in zip(layers, before, strict=True):
            if not isinstance(state, dict):
                state = {name: getattr(layer, name)[:, :, :state] for name in ("keys", "values")}
            vars(layer).update(state)
        raise
