"""transformers' dynamic cache, with its keys and values in a workspace."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ds_ops.cache import Workspace, memory
from ds_ops.cache.workspace import KeysAndValues, Layout
from ds_ops.models.decoder import Decoder


class KVCache(DynamicCache):
    """A `DynamicCache` whose layers hold views of a workspace of its own, so that a step appends in place.

    The layers are the truth. Whatever gives them other tensors (transformers' `update`, a user's edit, a deep copy)
    works as on any `DynamicCache`, and the next step moves those tensors into a new workspace. A sliding layer shows
    the tokens that transformers' would, and the workspace has a slot for each earlier one too.
    """

    layers: list[Any]
    _workspace: Workspace
    _views: list[KeysAndValues]  # what the layers were last given

    @staticmethod
    def obstacle(cache: object, decoder: Decoder) -> str | None:
        """Why `adopt` cannot take this cache."""
        if not isinstance(cache, DynamicCache) or type(cache) not in (DynamicCache, KVCache):
            return f"the cache is a {type(cache).__name__}, not a DynamicCache"
        if cache.offloading:
            return "the cache is offloaded"
        windows = [layer.window for layer in decoder.layers]
        if len(cache.layers) > len(windows) or not all(map(_can_serve, cache.layers, windows)):
            return "the cache's layers are not those of this model"
        if len({int(cache.get_seq_length(index)) for index in range(len(windows))}) > 1:
            return "the cache's layers differ in length"
        return None

    @classmethod
    def adopt(cls, cache: DynamicCache) -> "KVCache":
        """Turns the cache itself into a `KVCache`: `generate` and other callers expect their object to be filled."""
        cache.__class__ = cls
        return cast(KVCache, cache)

    def reserve(self, decoder: Decoder, batch: int, tokens: int, first_capacity: int) -> Workspace:
        """The workspace, with this cache's tokens in it and room for `tokens` in all."""
        past = self.get_seq_length()
        held = self._workspace if past and self._in_workspace() else None
        if held is not None and tokens <= held.capacity:
            return held

        layers, first = len(decoder.layers), decoder.layers[0]
        layout = Layout(torch.Size((batch, 1, first.kv_heads, first.head_size)), decoder.dtype, decoder.device)
        slot_bytes = 2 * first.kv_heads * first.head_size * decoder.dtype.itemsize
        demand = memory.Demand(batch, layers, slot_bytes, decoder.device, held.capacity if held else 0, tokens)
        wanted = 2 * held.capacity if held else first_capacity
        if decoder.context is not None and tokens <= decoder.context:
            wanted = min(wanted, decoder.context)
        capacity = memory.affordable(demand, max(tokens, wanted))
        with memory.explained(demand, capacity):
            if held is not None:
                held.grow(capacity, self._follow)
                return held
            workspace = Workspace(layers, batch, capacity)
            for index in range(layers):
                keys, values = workspace.views(index, past, layout)
                if past:
                    layer = self.layers[index]
                    keys[:, :, past - layer.keys.shape[2] :] = layer.keys.detach()
                    values[:, :, past - layer.keys.shape[2] :] = layer.values.detach()
        return workspace

    def commit(self, workspace: Workspace, tokens: int) -> None:
        """Makes the workspace's first `tokens` the contents. Until then, a step that fails has changed nothing."""
        past = self.get_seq_length()
        self.layers += [DynamicLayer() for _ in range(workspace.layers - len(self.layers))]
        for index, layer in enumerate(self.layers):
            start = 0
            if layer.is_sliding:
                shown = layer.keys.shape[2] if past else 0
                start = past - shown if layer.record_past else max(tokens - layer.sliding_window + 1, 0)
                layer.cumulative_length = tokens
            keys, values = workspace.slots(index, start, tokens)
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        self._workspace = workspace
        self._note_views()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(super().get_seq_length(layer_idx))  # some releases crop by a tensor, which a sliding layer keeps

    def crop(self, *args: Any, **kwargs: Any) -> None:
        in_workspace = self._in_workspace()
        super().crop(*args, **kwargs)
        if in_workspace:  # the layers now hold shorter views of the same memory
            self._note_views()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._in_workspace() and len(beam_idx) == len(self.layers[0].keys):
            self._workspace.select_rows(beam_idx, self.get_seq_length())
        else:
            super().reorder_cache(beam_idx)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_workspace", "_views")}

    def _follow(self, index: int) -> None:
        """Lets go of a layer's old memory once the workspace has moved it."""
        layer, tokens = self.layers[index], self.get_seq_length(index)
        self._views[index] = self._workspace.slots(index, tokens - layer.keys.shape[2], tokens)
        layer.keys, layer.values = self._views[index]

    def _note_views(self) -> None:
        self._views = [(layer.keys, layer.values) for layer in self.layers]

    def _in_workspace(self) -> bool:
        views = vars(self).get("_views", ())  # an adopted cache or a copy has none yet
        return 0 < len(views) == len(self.layers) and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(self.layers, views, strict=True)
        )


def _can_serve(layer: Any, window: int | None) -> bool:
    """Whether a cache layer holds each token that a model layer with this window attends to."""
    if type(layer) is not DynamicSlidingWindowLayer or window is None or layer.sliding_window != window:
        return type(layer) is DynamicLayer
    tokens = layer.get_seq_length()
    return not tokens or min(tokens, window - 1) <= cast(Tensor, layer.keys).shape[2] <= tokens
