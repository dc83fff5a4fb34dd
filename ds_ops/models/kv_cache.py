"""transformers' dynamic cache, with its keys and values in a workspace."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ds_ops.cache import InferenceContext, Workspace


class KVCache(DynamicCache):
    """A `DynamicCache` whose layers hold views of its own context's workspace, so that a step appends in place.

    The layers are the truth. Whatever gives them other tensors (transformers' `update`, a user's edit, a deep copy)
    works as on any `DynamicCache`, and the next step moves those tensors into a new workspace.
    """

    layers: list[Any]
    _context: InferenceContext
    _views: Sequence[tuple[Tensor, Tensor]] = ()  # what the layers were last given

    @staticmethod
    def obstacle(cache: object, layers: int) -> str | None:
        """Why `adopt` cannot take this cache for a model of `layers` layers."""
        if type(cache) is KVCache and len(cache.layers) == layers and cache._in_workspace():
            return None
        if not isinstance(cache, DynamicCache) or type(cache) not in (DynamicCache, KVCache):
            return f"the cache is a {type(cache).__name__}, not a DynamicCache"
        if cache.offloading:
            return "the cache is offloaded"
        if len(cache.layers) > layers or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return f"the cache's layers are not {layers} of DynamicLayer"
        if len({cache.get_seq_length(index) for index in range(layers)}) > 1:
            return "the cache's layers differ in length"
        return None

    @classmethod
    def adopt(cls, cache: DynamicCache) -> "KVCache":
        """Turns the cache itself into a `KVCache`: `generate` and other callers expect their object to be filled."""
        cache.__class__ = cls
        return cast(KVCache, cache)

    def reserve(self, layers: int, batch: int, tokens: int, first_capacity: int) -> Workspace:
        """The workspace, with this cache's tokens in it and room for `tokens` in all."""
        if self._in_workspace() and self._context.tokens:
            workspace = self._context.require_workspace()
            workspace.reserve(batch, tokens)
            return workspace
        workspace = Workspace(layers, batch, max(tokens, first_capacity), grows=True)
        if past := self.get_seq_length():
            for index, layer in enumerate(self.layers):
                keys, values = workspace.views(index, past, layer.keys.transpose(1, 2))
                keys.copy_(layer.keys.detach())
                values.copy_(layer.values.detach())
        return workspace

    def commit(self, workspace: Workspace, views: list[tuple[Tensor, Tensor]]) -> None:
        """Makes each layer's K and V [B, Hkv, T, D] the contents. Until then, a step that fails has changed nothing."""
        self.layers += [DynamicLayer() for _ in range(len(views) - len(self.layers))]
        for layer, (keys, values) in zip(self.layers, views, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        if not self._views or self._context.workspace is not workspace:
            self._context = InferenceContext(workspace)
        self._note_views()

    def crop(self, *args: Any, **kwargs: Any) -> None:
        in_workspace = self._in_workspace()
        super().crop(*args, **kwargs)
        if in_workspace:  # the layers now hold shorter views of the same memory
            self._note_views()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._in_workspace() and len(beam_idx) == len(self.layers[0].keys):
            self._context.require_workspace().select_rows(beam_idx, self._context.tokens)
        else:
            super().reorder_cache(beam_idx)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_context", "_views")}

    def _note_views(self) -> None:
        self._views = [(layer.keys, layer.values) for layer in self.layers]
        self._context.tokens = self.get_seq_length()

    def _in_workspace(self) -> bool:
        return 0 < len(self._views) == len(self.layers) and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(self.layers, self._views, strict=True)
        )
