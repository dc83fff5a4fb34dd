"""A decoder's workspace, which grows with its sequences."""

import sys
from collections.abc import Callable
from weakref import WeakMethod

import torch
from torch import Tensor

from ds_ops.cache import memory
from ds_ops.cache.expanded import values_of
from ds_ops.cache.store import KeysAndValues, StoreSpec
from ds_ops.cache.workspace import Workspace
from ds_ops.fallback.fp8_cache import as_stored
from ds_ops.mixer_options import DeltaStates


class GrowingWorkspace(Workspace):
    """Its slots are written once. To grow or to reorder it takes new memory, so a view of it never changes.

    Its recurrent `states` move on in place, so whoever shows them must give it others before the next pass.
    """

    def __init__(
        self, spec: StoreSpec, batch: int, tokens: int, wanted: int, states: DeltaStates | None = None
    ) -> None:
        """With room for `tokens`, and for up to `wanted` where memory allows."""
        super().__init__(len(spec.layers), batch, tokens)
        self.spec, self.scales = spec, spec.scales
        self.states = states or spec.allocate_states(batch)
        self._kept_states: DeltaStates | None = None
        self._listener: WeakMethod[Callable[[int], None]] | None = None
        self._take_memory(self._allocate, 0, tokens, wanted)

    def notify(self, method: Callable[[int], None]) -> None:
        """Has a method called with each layer that has moved, so that its owner can let go of the old memory."""
        self._listener = WeakMethod(method)

    def reserve(self, tokens: int, most: int = sys.maxsize) -> None:
        """Makes room for `tokens`. It doubles, but not past the `most` that the sequences can reach."""
        if tokens > self.capacity:
            wanted = min(2 * self.capacity, most)
            self._take_memory(lambda capacity: self.grow(capacity, self._moved), self.capacity, tokens, wanted)

    def keep_states(self) -> None:
        """Copies the recurrent states as they are now."""
        with torch.inference_mode(False):
            self._kept_states = self.states and DeltaStates(*map(Tensor.clone, self.states))

    def return_to_kept_states(self) -> None:
        assert self._kept_states is not None
        self.states, self._kept_states = self._kept_states, None

    def drop_kept_states(self) -> None:
        self._kept_states = None

    def reorder(self, index: Tensor) -> None:
        """Gives row i the keys and values that row `index[i]` holds."""
        self.check_rows(index)
        index = index.to(self.spec.device)
        with torch.inference_mode(False):
            for layer in self._stored:
                keys, values = self._stored[layer]
                self._stored[layer] = keys.index_select(0, index), values.index_select(0, index)
                self._moved(layer)

    def shown(self, layer: int, start: int, stop: int) -> KeysAndValues:
        """`slots` in the model's dtype."""
        return self.spec.show(layer, self.slots(layer, start, stop))

    def write(self, layer: int, stop: int, keys: Tensor, values: Tensor) -> None:
        """Fills the slots before `stop` with keys and values [B, Hkv, T, D] in the model's dtype."""
        scales = None if self.scales is None else self.scales.layers[layer]
        new = as_stored(values_of(keys).transpose(1, 2), values_of(values).transpose(1, 2), scales)
        for slots, vectors in zip(self.slots(layer, stop - keys.shape[2], stop), new, strict=True):
            slots.copy_(vectors.view(slots.dtype).transpose(1, 2))

    def _moved(self, layer: int) -> None:
        if listener := self._listener and self._listener():
            listener(layer)

    def _allocate(self, capacity: int) -> None:
        self.release()
        self.capacity = capacity
        with torch.inference_mode(False):  # so that it can be written in either mode
            for index in range(self.layers):
                keys, values = self.spec.allocate(index, self.batch, capacity)
                self._stored[index] = keys.zero_(), values.zero_()

    def _take_memory(self, resize: Callable[[int], None], held: int, tokens: int, wanted: int) -> None:
        """Resizes from `held` slots to at least `tokens`. Spare slots take at most half of the memory that is left."""
        device, context, sizes = self.spec.device, self.spec.context, self.spec.token_bytes()
        slot_bytes = self.batch * sum(sizes)
        needed = slot_bytes * (tokens - held) + self.batch * max(sizes) * held  # one layer at a time exists twice
        if context is not None and tokens <= context:
            wanted = min(wanted, context)
        left = memory.free_bytes(device) - needed
        roomy = max(min(wanted, tokens + left // (2 * slot_bytes)), tokens)
        # A GPU's allocator is asked whatever the figures say. Linux would grant too much, and then kill the process.
        if left >= 0 or device.type == "cuda":
            for capacity in (roomy, tokens) if roomy > tokens else (tokens,):
                try:
                    return resize(capacity)
                except torch.OutOfMemoryError:
                    if not held:
                        self.release()
        raise torch.OutOfMemoryError(
            f"the KV workspace needs {needed:,} more bytes for {self.batch} x {tokens} tokens, "
            f"and {device} has {memory.free_bytes(device):,} free: use a smaller batch or fewer tokens"
        )
