"""How a step reaches a store, so that its graph serves any store, also one that has moved."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.store import KeysAndValues, NewTokens, Store, StoreSpec
from ds_ops.options import Operands, Options, Rotation


class GraphStore(Store):
    """Points to a contiguous store, through a tensor of its addresses. The store has no rows for a step's dummies."""

    def __init__(self, spec: StoreSpec) -> None:
        self._places = torch.zeros(len(spec.layers), 2, 4, dtype=torch.int64, device=spec.device)
        self.scales = spec.scales  # the store's own are equal, but a graph would outlive their memory
        self._known_places: list[Any] = []
        self._store: Store | None = None
        self._limit = 0

    def point_to(self, store: Store, limit: int) -> None:
        """Comes before the first step, and again when the store has moved. A graph serves up to `limit` tokens."""
        self._store, self._limit = store, limit
        if self._places.is_cuda:
            places = [list(map(ops.place_of, store.caches(layer))) for layer in range(len(self._places))]
            if places != self._known_places:
                self._known_places = []
                self._places.copy_(torch.tensor(places, device="cpu"))
                self._known_places = places

    def release(self) -> None:
        self._store = None

    def caches(self, layer: int) -> KeysAndValues:
        assert self._store is not None
        return self._store.caches(layer)

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        """A dummy row has a negative length, for which the kernels touch no cache, and it gives NaN."""
        q, k, v, lengths, _ = new
        rows, kv_heads, _, head_size = self.caches(layer)[0].shape
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            assert isinstance(lengths, Tensor)
            shape_only = q.as_strided((len(q), kv_heads, self._limit, head_size), (0, 0, 0, 1))
            operands = Operands(q, shape_only, shape_only, k, v, lengths, place=self._places[layer])
            return ops.attend_placed(operands, rotation, self._with_scales(layer, options))
        if rows == len(q):
            return super().attend(layer, new, rotation, options)
        # Outside a graph the op checks that the batch and the cache have the same rows, so the dummies are left out.
        options = options._replace(mask=_first(rows, options.mask), ancestors=_first(rows, options.ancestors))
        rotation = rotation and rotation._replace(positions=_first(rows, rotation.positions))
        real = super().attend(layer, NewTokens(*(_first(rows, each) for each in new)), rotation, options)
        return pad(real, (0, 0, 0, 0, 0, 0, 0, len(q) - rows), value=torch.nan)

    def move(self, slots: Tensor, path: Tensor) -> None:
        """`ops.move` in every layer. A dummy row's path must be zeros."""
        for _, run in groupby(range(len(self._places)), lambda layer: self.caches(layer)[0].shape):
            layers = list(run)
            caches = [cache for layer in layers for cache in self.caches(layer)]
            ops.move(caches, self._places[layers[0] : layers[-1] + 1], slots, path)


def _first(rows: int, tensor: Any) -> Any:
    return tensor[:rows] if isinstance(tensor, Tensor) else tensor
