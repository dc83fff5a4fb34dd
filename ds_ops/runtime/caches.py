"""How a step reaches the KV workspace when the lengths are on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache import Workspace
from ds_ops.cache.workspace import KeysAndValues
from ds_ops.models.decoder import Decoder
from ds_ops.options import Operands, Options, Rotation


class Caches:
    """A decoder's caches, with their addresses in a tensor, so that a graph follows them when they move."""

    def __init__(self, decoder: Decoder, batch: int, limit: int) -> None:
        layer = decoder.layers[0]
        self._shape = batch, layer.kv_heads, limit, layer.head_size
        self._places = torch.zeros(len(decoder.layers), 2, 4, dtype=torch.int64, device=decoder.device)
        self._known_places: list[Any] = []
        self.stored: list[Any] = []

    def use(self, stored: Workspace | Sequence[KeysAndValues] | None) -> None:
        """Must come before the first step, and again whenever the caches have moved. None lets go of their memory."""
        self.stored = (
            [*map(stored.stored, range(stored.layers))] if isinstance(stored, Workspace) else list(stored or ())
        )
        places = [list(map(ops.place_of, pair)) for pair in self.stored]
        if places and places != self._known_places:
            self._places.copy_(torch.tensor(places))
            self._known_places = places

    def attend(
        self,
        lengths: Tensor | None,
        layer: int,
        turn: Rotation | None,
        options: Options,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
    ) -> Tensor:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            shape_only = q.as_strided(self._shape, (0, 0, 0, 1))
            placed = Operands(q, shape_only, shape_only, k, v, lengths, place=self._places[layer])
            return ops.attend_placed(placed, turn, options)
        keys, values = self.stored[layer]
        return ops.attend_cached(Operands(q, keys, values, k, v, lengths), turn, options)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copies one slot of each sequence to another, in every layer."""
        ops.move([cache for pair in self.stored for cache in pair], self._places, sources, targets)
