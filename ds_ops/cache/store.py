"""A store owns what sequences remember, and attends to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.pages import PAGE_SIZE, LayerGroups
from ds_ops.options import Operands, Options, Rotation

KeysAndValues = tuple[Tensor, Tensor]


class LayerSpec(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    head_size: int
    window: int | None = None  # how many of the last tokens it attends to


class StoreSpec(NamedTuple):
    """What a decoder needs of a store."""

    layers: tuple[LayerSpec, ...]
    dtype: torch.dtype
    device: torch.device
    context: int | None = None  # the length that the model was made for

    def token_bytes(self) -> list[int]:
        """Of one token's K and V, in each layer."""
        return [2 * layer.kv_heads * layer.head_size * self.dtype.itemsize for layer in self.layers]

    def groups(self) -> LayerGroups:
        return LayerGroups.of([layer.window for layer in self.layers])

    def allocate(self, layer: int, rows: int, tokens: int) -> KeysAndValues:
        kv_heads, head_size, _ = self.layers[layer]
        keys = torch.empty(rows, kv_heads, tokens, head_size, dtype=self.dtype, device=self.device)
        return keys, torch.empty_like(keys)


class NewTokens(NamedTuple):
    """What a pass brings to one layer of a store. The shapes are those of `Operands`."""

    q: Tensor
    k: Tensor | None  # None to attend without appending
    v: Tensor | None
    lengths: Tensor | int  # the tokens that each sequence has in the store, or that all of them have
    cu_seqlens: Tensor | None = None


class Store(ABC):
    @abstractmethod
    def caches(self, layer: int) -> KeysAndValues:
        """The layer's K and V: [B, Hkv, capacity, D], or for a batch with pages [pages, Hkv, page size, D]."""

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        """Appends the new K and V to the layer's, and attends to them all."""
        q, k, v, lengths, cu_seqlens = new
        keys, values = self.caches(layer)
        if isinstance(lengths, Tensor):
            return ops.attend_cached(Operands(q, keys, values, k, v, lengths, cu_seqlens), rotation, options)
        total = lengths if k is None else lengths + q.shape[1]
        keys, values = keys.narrow(2, 0, total), values.narrow(2, 0, total)
        return ops.attend_cached(Operands(q, keys, values, k, v), rotation, options)


class FixedStore(Store):
    """Tensors that never grow or move, such as an encoder's keys and values."""

    def __init__(self, layers: Sequence[KeysAndValues]) -> None:
        self._layers = layers

    def caches(self, layer: int) -> KeysAndValues:
        return self._layers[layer]


class PagedStore(FixedStore):
    """A pool of pages, for layers with equal heads. Each batch says which pages its sequences have in each group."""

    def __init__(self, spec: StoreSpec, pages: int) -> None:
        self._groups = groups = spec.groups()
        with torch.inference_mode(False):  # so that it can be written in either mode
            shared = [spec.allocate(0, pages, PAGE_SIZE) for _ in range(groups.size)]
        super().__init__([shared[place] for _, place in groups.places])

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        assert options.block_table is not None
        group, _ = self._groups.places[layer]
        return super().attend(layer, new, rotation, options._replace(block_table=options.block_table[group]))


class ScratchStore(Store):
    """For whole sequences that will not go on: it keeps only the K and V of the layer that ran last."""

    def __init__(self, spec: StoreSpec, batch: int, tokens: int) -> None:
        self._spec, self._batch, self._tokens = spec, batch, tokens

    def caches(self, layer: int) -> KeysAndValues:
        self.last = self._spec.allocate(layer, self._batch, self._tokens)
        return self.last
