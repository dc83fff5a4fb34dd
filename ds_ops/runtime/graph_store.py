"""How a step reaches a store, so that its graph serves any store, also one that has moved."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.store import KeysAndValues, NewTokens, Store, StoreSpec
from ds_ops.mixer_options import DeltaNet, DeltaRuns
from ds_ops.options import Operands, Options, Rotation


class GraphStore(Store):
    """Points to a contiguous store, through a tensor of its addresses. The store has no rows for a step's dummies."""

    def __init__(self, spec: StoreSpec) -> None:
        sizes = 8 * len(spec.layers), 2 * len(spec.states.layers) if spec.states else 0
        self._addresses = torch.zeros(sum(sizes), dtype=torch.int64, device=spec.device)
        self._places, self._state_places = (
            self._addresses[: sizes[0]].view(-1, 2, 4),
            self._addresses[sizes[0] :].view(-1, 2),
        )
        self.scales = spec.scales  # the store's own are equal, but a graph would outlive their memory
        self._known_places: list[int] = []
        self._store: Store | None = None
        self._limit = 0

    def point_to(self, store: Store, limit: int) -> None:
        """Comes before the first step, and again when the store has moved. A graph serves up to `limit` tokens."""
        self._store, self._limit, self.states = store, limit, store.states
        if self._places.is_cuda:
            caches = (cache for layer in range(len(self._places)) for cache in store.caches(layer))
            places = [field for cache in caches for field in ops.place_of(cache)]
            for layer in range(len(self._state_places)):
                places += [each.data_ptr() + layer * each.stride(0) * each.itemsize for each in store.states or ()]
            if places != self._known_places:
                self._known_places = []
                self._addresses.copy_(torch.tensor(places, device="cpu"))
                self._known_places = places

    def release(self) -> None:
        self._store = self.states = None

    def caches(self, layer: int) -> KeysAndValues:
        assert self._store is not None
        return self._store.caches(layer)

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        """A dummy row has a negative length, for which the kernels touch no cache, and it gives NaN."""
        q, k, v, lengths, _, latent = new
        rows, kv_heads, *_ = self.caches(layer)[0].shape
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            assert isinstance(lengths, Tensor)
            shape = len(q), kv_heads, self._limit
            keys, values = (each.as_strided((*shape, each.shape[3]), (0, 0, 0, 1)) for each in self.caches(layer))
            operands = Operands(q, keys, values, k, v, lengths, place=self._places[layer])
            if latent is not None and rotation is not None:
                return ops.attend_latent(operands, latent.latent, rotation, options)
            return ops.attend_placed(operands, rotation, self._with_scales(layer, options))
        if rows == len(q):
            return super().attend(layer, new, rotation, options)
        # Outside a graph the op checks that the batch and the cache have the same rows, so the dummies are left out.
        options = options._replace(mask=_first(rows, options.mask), ancestors=_first(rows, options.ancestors))
        rotation = rotation and rotation._replace(positions=_first(rows, rotation.positions))
        real = super().attend(layer, NewTokens(*(_first(rows, each) for each in new)), rotation, options)
        return pad(real, (0, 0, 0, 0, 0, 0, 0, len(q) - rows), value=torch.nan)

    def recur(self, layer: int, projected: Tensor, net: DeltaNet, runs: DeltaRuns) -> Tensor:
        if projected.is_cuda and torch.cuda.is_current_stream_capturing():
            runs = runs._replace(place=self._state_places[layer])
        return super().recur(layer, projected, net, runs)

    def move(self, slots: Tensor, path: Tensor) -> None:
        """`ops.move` in every layer. A dummy row's path must be zeros."""
        for _, run in groupby(range(len(self._places)), lambda layer: self.caches(layer)[0].shape):
            layers = list(run)
            caches = [cache for layer in layers for cache in self.caches(layer)]
            ops.move(caches, self._places[layers[0] : layers[-1] + 1], slots, path)


def _first(rows: int, tensor: Any) -> Any:
    return tensor[:rows] if isinstance(tensor, Tensor) else tensor
