"""A store owns what sequences remember, and attends to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.expanded import ExpandedView, values_of
from ds_ops.cache.pages import PAGE_SIZE, LayerGroups
from ds_ops.options import FP8, CacheScales, Operands, Options, Rotation

KeysAndValues = tuple[Tensor, Tensor]
ScaleNumbers = tuple[tuple[float, ...], tuple[float, ...]]  # a layer's `CacheScales`, on the host


class LayerSpec(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    head_size: int
    window: int | None = None  # how many of the last tokens it attends to


@dataclass(frozen=True)
class StoreScales:
    """The scales of an FP8 store. They never change, and compare by value."""

    numbers: tuple[ScaleNumbers, ...]
    layers: tuple[CacheScales, ...] = field(compare=False, repr=False)

    @classmethod
    def on(cls, device: torch.device, numbers: Sequence[ScaleNumbers]) -> "StoreScales":
        tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        return cls(tuple(numbers), tuple(CacheScales(tensor(keys), tensor(values)) for keys, values in numbers))


class StoreSpec(NamedTuple):
    """What a decoder needs of a store."""

    layers: tuple[LayerSpec, ...]
    dtype: torch.dtype  # of the model
    device: torch.device
    context: int | None = None  # the length that the model was made for
    scales: StoreScales | None = None  # with them the store is FP8

    @property
    def format(self) -> str | None:
        """As `cache=` names it, or None for the model's dtype."""
        return None if self.scales is None else "fp8"

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype if self.scales is None else FP8

    def token_bytes(self) -> list[int]:
        """Of one token's K and V, in each layer."""
        return [2 * layer.kv_heads * layer.head_size * self.stored_dtype.itemsize for layer in self.layers]

    def groups(self) -> LayerGroups:
        return LayerGroups.of([layer.window for layer in self.layers])

    def allocate(self, layer: int, rows: int, tokens: int) -> KeysAndValues:
        kv_heads, head_size, _ = self.layers[layer]
        keys = torch.empty(rows, kv_heads, tokens, head_size, dtype=self.stored_dtype, device=self.device)
        return keys, torch.empty_like(keys)

    def show(self, layer: int, stored: KeysAndValues) -> KeysAndValues:
        """A layer's tensors as others may see them: in the model's dtype."""
        if self.scales is None:
            return stored
        (keys, values), scales = stored, self.scales.layers[layer]
        return ExpandedView(keys, scales.keys, self.dtype), ExpandedView(values, scales.values, self.dtype)


class NewTokens(NamedTuple):
    """What a pass brings to one layer of a store. The shapes are those of `Operands`."""

    q: Tensor
    k: Tensor | None  # None to attend without appending
    v: Tensor | None
    lengths: Tensor | int  # the tokens that each sequence has in the store, or that all of them have
    cu_seqlens: Tensor | None = None


class Store(ABC):
    scales: StoreScales | None = None

    @abstractmethod
    def caches(self, layer: int) -> KeysAndValues:
        """The layer's K and V: [B, Hkv, capacity, D], or for a batch with pages [pages, Hkv, page size, D]."""

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        """Appends the new K and V to the layer's, and attends to them all."""
        q, k, v, lengths, cu_seqlens = new
        keys, values = self.caches(layer)
        options = self._with_scales(layer, options)
        if isinstance(lengths, Tensor):
            return ops.attend_cached(Operands(q, keys, values, k, v, lengths, cu_seqlens), rotation, options)
        total = lengths if k is None else lengths + q.shape[1]
        keys, values = keys.narrow(2, 0, total), values.narrow(2, 0, total)
        return ops.attend_cached(Operands(q, keys, values, k, v), rotation, options)

    def _with_scales(self, layer: int, options: Options) -> Options:
        return options if self.scales is None else options._replace(cache_scales=self.scales.layers[layer])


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
        self.scales = spec.scales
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
        self.scales = spec.scales

    def caches(self, layer: int) -> KeysAndValues:
        self._last_layer, self._last = layer, self._spec.allocate(layer, self._batch, self._tokens)
        return self._last

    def last(self) -> KeysAndValues:
        """In the model's dtype."""
        keys, values = self._spec.show(self._last_layer, self._last)
        return values_of(keys), values_of(values)
