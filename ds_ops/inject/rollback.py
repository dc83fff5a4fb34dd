"""Takes a failed call of transformers' `generate` back out of the caller's cache.

It would leave tokens that the caller never got, or some layers longer than others, and a retry would be silently wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ds_ops.cache.dynamic import is_dummy
from ds_ops.cache.recurrent_layers import is_recurrent
from ds_ops.models.compat import given_cache
from ds_ops.torch_compat import tree_map_only


@contextmanager
def cache_restored_on_error(arguments: dict[str, Any]) -> Iterator[None]:
    """For a `DynamicCache` of plain, sliding and recurrent layers. Other kinds cannot be restored."""
    cache = given_cache(arguments)
    layers: list[Any] = cache.layers if isinstance(cache, DynamicCache) else []
    before = list(map(_state_of, layers))
    if None in before:
        yield
        return
    try:
        yield
    except BaseException:
        del layers[len(before) :]
        for layer, state in zip(layers, before, strict=True):
            if not isinstance(state, dict):
                state = {name: getattr(layer, name)[:, :, :state] for name in ("keys", "values")}
            vars(layer).update(state)
        raise


def _state_of(layer: Any) -> dict[str, Any] | int | None:
    """Its attributes, or its length. None for a layer of another kind."""
    if is_recurrent(layer):  # which is written in place
        return tree_map_only(Tensor, Tensor.clone, vars(layer))
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
        return {} if is_dummy(layer) else None
    # A plain layer only grows, so its length says enough. To hold its tensors would double its memory.
    return dict(vars(layer)) if layer.is_sliding or not layer.get_seq_length() else int(layer.get_seq_length())
