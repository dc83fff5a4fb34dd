"""The contiguous store."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.cache.store import KeysAndValues, Store
from ds_ops.torch_compat import alias


class Layout(NamedTuple):
    """Stands in for new keys [B, S, Hkv, D], where a view of them would cost too much."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral):
            raise TypeError(f"{name} must be an int, and is {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, and is {size}")


class Workspace(Store):
    """Room for the keys and values of `batch` sequences of `capacity` tokens, in each of `layers` layers.

    A layer takes its memory at first use, and from then on keeps that use's Hkv, D, dtype and device. Its tensors
    move only when the workspace grows or is released, so a CUDA graph may hold their addresses until then.
    """

    def __init__(self, layers: int, batch: int, capacity: int) -> None:
        check_sizes(layers=layers, batch=batch, capacity=capacity)
        self.layers = layers
        self.batch = batch
        self.capacity = capacity
        self._stored: dict[int, KeysAndValues] = {}
        self._kinds: dict[int, tuple[int, int, torch.dtype, torch.device]] = {}  # quicker to read than the tensors

    def check_fits(self, batch: int, tokens: int, layers: int = 0) -> None:
        """Raises unless a call of this size fits."""
        if batch > self.batch or tokens > self.capacity or layers > self.layers:
            raise RuntimeError(self._describe_overflow(batch, tokens, layers))

    def grow(self, capacity: int, after_move: Callable[[int], None]) -> None:
        """Moves one layer at a time, so that whoever holds views can let go of each before the next needs memory."""
        for layer in self._stored:
            self._stored[layer] = self._copy(layer, capacity)
            after_move(layer)
        self.capacity = capacity

    def views(self, layer: int, tokens: int, like: Tensor | Layout) -> KeysAndValues:
        """The layer's first `tokens` slots, [B, Hkv, tokens, D], for new keys `like` of shape [B, S, Hkv, D]."""
        batch, _, kv_heads, head_size = like.shape
        if layer < 0:
            raise ValueError(f"layer must be at least 0, and is {layer}")
        self.check_fits(batch, tokens, layer + 1)
        kind = (kv_heads, head_size, like.dtype, like.device)
        if layer not in self._stored:
            shape = (self.batch, kv_heads, self.capacity, head_size)
            self._stored[layer] = _zeros(shape, like), _zeros(shape, like)
            self._kinds[layer] = kind
        elif kind != self._kinds[layer]:
            raise ValueError(
                f"layer {layer} of the KV workspace holds {_describe(*self._kinds[layer])}, and this call brings "
                f"{_describe(*kind)}: check num_kv and the input, or allocate the workspace again"
            )
        keys, values = self._stored[layer]
        # as_strided takes half the time of slicing.
        size, strides = (batch, kv_heads, tokens, head_size), keys.stride()
        return keys.as_strided(size, strides), values.as_strided(size, strides)

    def untracked_views(self, layer: int, tokens: int, like: Layout) -> KeysAndValues | None:
        """`views` of checked slots in less time, unseen by autograd and tracers. None if it needs more."""
        (batch, _, kv_heads, head_size), dtype, device = like
        pair = self._stored.get(layer)
        if pair is None or self._kinds[layer] != (kv_heads, head_size, dtype, device):
            return None
        keys, values = pair
        if type(keys) is not Tensor or keys.requires_grad or values.requires_grad:
            return None
        size, strides = (batch, kv_heads, tokens, head_size), keys.stride()
        # An alias made in inference mode could not be written outside it.
        view = Tensor.as_strided if torch.is_inference_mode_enabled() else alias
        return view(keys, size, strides, 0), view(values, size, strides, 0)

    def slots(self, layer: int, start: int, stop: int) -> KeysAndValues:
        """Some slots of all sequences, in a layer that has its memory."""
        keys, values = self._stored[layer]
        return _slots(keys, start, stop), _slots(values, start, stop)

    def caches(self, layer: int) -> KeysAndValues:
        return self._stored[layer % self.layers]  # a glimpse asks for layer -1

    def stored(self, layer: int) -> KeysAndValues | None:
        """The layer's whole tensors, [batch, Hkv, capacity, D], or None before its first use."""
        return self._stored.get(layer)

    def check_rows(self, index: Tensor) -> None:
        if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"index must be a 1-D tensor of integers, and is {index.dtype} {list(index.shape)}")
        # Read on the host, because a row out of range would be a CUDA fault.
        for row in index.tolist():
            if not 0 <= row < self.batch:
                raise ValueError(f"index names row {row}, and the KV workspace holds {self.batch} sequences")

    def select_rows(self, index: Tensor, tokens: int) -> None:
        """Gives row i the first `tokens` tokens of the old row `index[i]`, in every layer and in place."""
        self.check_rows(index)
        self.check_fits(len(index), tokens)
        for pair in self._stored.values():
            index = index.to(pair[0].device)
            for tensor in pair:
                tensor[: len(index), :, :tokens] = tensor[:, :, :tokens].index_select(0, index)

    def release(self, layer: int | None = None) -> None:
        """Frees the memory of one layer, or of all, and keeps the sizes."""
        if layer is None:
            self._stored.clear()
        else:
            self._stored.pop(layer, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Workspace":
        # The default copy, made under torch.inference_mode, could not be written outside it.
        twin = copy.copy(self)
        twin._stored = {layer: self._copy(layer, self.capacity) for layer in self._stored}
        twin._kinds = dict(self._kinds)
        return twin

    def _copy(self, layer: int, capacity: int) -> KeysAndValues:
        def enlarged(old: Tensor) -> Tensor:
            new = _zeros((self.batch, old.shape[1], capacity, old.shape[3]), old)
            new[:, :, : self.capacity] = old[:, :, : self.capacity]  # after a failed growth, `old` may be longer
            return new

        keys, values = self._stored[layer]
        return enlarged(keys), enlarged(values)

    def _describe_overflow(self, batch: int, tokens: int, layers: int) -> str:
        if tokens > self.capacity:
            return f"the KV workspace holds {self.capacity} tokens, and this call needs {tokens}: raise max_out_tokens"
        if batch > self.batch:
            return f"the KV workspace holds {self.batch} sequences, and this call needs {batch}: raise batch_size"
        return f"the KV workspace holds {self.layers} layers, and this call needs {layers}: raise num_layers"


def _slots(cache: Tensor, start: int, stop: int) -> Tensor:
    batch, kv_heads, _, size = cache.shape
    return cache.as_strided((batch, kv_heads, stop - start, size), cache.stride(), start * size)


def _zeros(shape: tuple[int, ...], like: Tensor | Layout) -> Tensor:
    # An ordinary tensor can be written both inside and outside inference mode.
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _describe(kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> str:
    return f"{kv_heads} KV heads of size {head_size} in {dtype} on {device}"
