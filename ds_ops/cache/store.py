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
from ds_ops.cache.states import StateSpec
from ds_ops.mixer_options import DeltaNet, DeltaRuns, DeltaStates, Latent, LongChunk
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
    """What a decoder needs of a store. Its `layers` are those that keep something of each token."""

    layers: tuple[LayerSpec, ...]
    dtype: torch.dtype  # of the model
    device: torch.device
    context: int | None = None  # the length that the model was made for
    scales: StoreScales | None = None  # with them the store is FP8
    rotary_size: int | None = None  # with it, a layer keeps a latent in place of K, and a rotary key in place of V
    shared: frozenset[int] = frozenset()  # the layers that later ones attend to as well
    states: StateSpec | None = None

    @property
    def format(self) -> str | None:
        """As `cache=` names it, or None for the model's dtype."""
        return None if self.scales is None else "fp8"

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype if self.scales is None else FP8

    def token_bytes(self) -> list[int]:
        """Of one token's K and V, in each layer."""
        sizes = (layer.kv_heads * (layer.head_size + self.value_size(layer)) for layer in self.layers)
        return [size * self.stored_dtype.itemsize for size in sizes]

    def value_size(self, layer: LayerSpec) -> int:
        return self.rotary_size or layer.head_size

    def groups(self) -> LayerGroups:
        sizes = self.token_bytes()
        windows, shapes = [layer.window for layer in self.layers], [layer[:2] for layer in self.layers]
        return LayerGroups.of(windows, shapes, [max(sizes) // size for size in sizes])

    def allocate(self, layer: int, rows: int, tokens: int) -> KeysAndValues:
        kv_heads, head_size, _ = own = self.layers[layer]
        keys = torch.empty(rows, kv_heads, tokens, head_size, dtype=self.stored_dtype, device=self.device)
        return keys, keys.new_empty(rows, kv_heads, tokens, self.value_size(own))

    def allocate_states(self, slots: int) -> DeltaStates | None:
        return self.states and self.states.allocate(slots, self.dtype, self.device)

    def show(self, layer: int, stored: KeysAndValues) -> KeysAndValues:
        """A layer's tensors as others may see them: in the model's dtype."""
        if self.scales is None:
            return stored
        (keys, values), scales = stored, self.scales.layers[layer]
        return ExpandedView(keys, scales.keys, self.dtype), ExpandedView(values, scales.values, self.dtype)


class LatentCall(NamedTuple):
    """What `ops.attend_latent` takes beside the arguments of plain attention."""

    latent: Latent
    long_chunks: Sequence[LongChunk]


class NewTokens(NamedTuple):
    """What a pass brings to one layer of a store. The shapes are those of `Operands`."""

    q: Tensor
    k: Tensor | None  # None to attend without appending
    v: Tensor | None
    lengths: Tensor | int  # the tokens that each sequence has in the store, or that all of them have
    cu_seqlens: Tensor | None = None
    latent: LatentCall | None = None


class Store(ABC):
    scales: StoreScales | None = None
    states: DeltaStates | None = None  # of all delta nets, as `StateSpec` has them

    @abstractmethod
    def caches(self, layer: int) -> KeysAndValues:
        """The layer's K and V: [B, Hkv, capacity, D], or for a batch with pages [pages, Hkv, page size, D]."""

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        """Appends the new K and V to the layer's, and attends to them all."""
        q, k, v, lengths, cu_seqlens, latent = new
        keys, values = self.caches(layer)
        if isinstance(lengths, Tensor):
            operands = Operands(q, keys, values, k, v, lengths, cu_seqlens)
        else:
            total = lengths if k is None else lengths + q.shape[1]
            operands = Operands(q, keys.narrow(2, 0, total), values.narrow(2, 0, total), k, v)
        if latent is None:
            return ops.attend_cached(operands, rotation, self._with_scales(layer, options))
        assert rotation is not None
        return ops.attend_latent(operands, latent.latent, rotation, options, latent.long_chunks)

    def recur(self, layer: int, projected: Tensor, net: DeltaNet, runs: DeltaRuns) -> Tensor:
        """Takes tokens through one of the delta nets."""
        assert self.states is not None
        return ops.mix_delta(projected, net, DeltaStates(self.states.matrices[layer], self.states.history[layer]), runs)

    def _with_scales(self, layer: int, options: Options) -> Options:
        return options if self.scales is None else options._replace(cache_scales=self.scales.layers[layer])


class FixedStore(Store):
    """Tensors that never grow or move, such as an encoder's keys and values."""

    def __init__(self, layers: Sequence[KeysAndValues]) -> None:
        self._layers = layers

    def caches(self, layer: int) -> KeysAndValues:
        return self._layers[layer]


class PagedStore(FixedStore):
    """A pool of pages, and one of slots for recurrent states. Each batch says which of them its sequences have."""

    def __init__(self, spec: StoreSpec, pages: int, slots: int = 0) -> None:
        self._groups = groups = spec.groups()
        self.scales, self.states, sizes = spec.scales, spec.allocate_states(slots), spec.token_bytes()
        with torch.inference_mode(False):  # so that it can be written in either mode
            places = [spec.allocate(sizes.index(max(sizes)), pages, PAGE_SIZE) for _ in range(groups.size)]
            numbers = zip(spec.layers, sizes, (number for _, number in groups.places), strict=True)
            super().__init__([_view(places, own, *divmod(number, max(sizes) // size)) for own, size, number in numbers])

    def attend(self, layer: int, new: NewTokens, rotation: Rotation | None, options: Options) -> Tensor:
        assert options.block_table is not None
        group, _ = self._groups.places[layer]
        return super().attend(layer, new, rotation, options._replace(block_table=options.block_table[group]))


def _view(places: list[KeysAndValues], layer: LayerSpec, place: int, number: int) -> KeysAndValues:
    """A layer's part of each page, where it is that number among the layers at its place."""
    (keys, values), (kv_heads, head_size, _) = places[place], layer
    if keys.shape[1:] == (shape := (kv_heads, PAGE_SIZE, head_size)):
        return keys, values
    size = kv_heads * PAGE_SIZE * head_size
    keys, values = (each.flatten(1).narrow(1, number * size, size).unflatten(1, shape) for each in (keys, values))
    return keys, values


class ScratchStore(Store):
    """For whole sequences that will not go on: it keeps only the layer that ran last, and those that are shared."""

    def __init__(self, spec: StoreSpec, batch: int, tokens: int) -> None:
        self._spec, self._batch, self._tokens = spec, batch, tokens
        self.scales = spec.scales
        self._shared: dict[int, KeysAndValues] = {}

    def caches(self, layer: int) -> KeysAndValues:
        self._last_layer = layer
        self._last = self._shared.get(layer) or self._spec.allocate(layer, self._batch, self._tokens)
        if layer in self._spec.shared:
            self._shared[layer] = self._last
        return self._last

    def recur(self, layer: int, projected: Tensor, net: DeltaNet, runs: DeltaRuns) -> Tensor:
        self.states = StateSpec(net.shape, (layer,)).allocate(self._batch, self._spec.dtype, self._spec.device)
        return super().recur(0, projected, net, runs)

    def last(self) -> KeysAndValues:
        """In the model's dtype."""
        keys, values = self._spec.show(self._last_layer, self._last)
        return values_of(keys), values_of(values)
