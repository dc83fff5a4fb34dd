"""The recurrent states of a model's delta nets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.fallback.delta import head_channels
from ds_ops.mixer_options import DeltaShape, DeltaStates


class StateSpec(NamedTuple):
    """All delta nets of a model have one shape, so all states lie in two tensors, whose first axis is theirs."""

    shape: DeltaShape
    layers: tuple[int, ...]  # their numbers among all of the model's

    def slot_bytes(self, dtype: torch.dtype) -> int:
        """Of one sequence."""
        _, heads, key_size, value_size, taps = self.shape
        history = (2 * key_size + value_size) * taps * dtype.itemsize
        return len(self.layers) * heads * (4 * key_size * value_size + history)

    def allocate(self, slots: int, dtype: torch.dtype, device: torch.device) -> DeltaStates:
        """They may hold anything, since a new sequence does not read its slot."""
        _, heads, key_size, value_size, taps = self.shape
        first_axes = len(self.layers), slots, heads
        with torch.inference_mode(False):  # so that they can be written in either mode
            matrices = torch.empty(*first_axes, key_size, value_size, dtype=torch.float32, device=device)
            return DeltaStates(matrices, matrices.new_empty(*first_axes, 2 * key_size + value_size, taps, dtype=dtype))

    def stacked(self, matrices: Sequence[Tensor], inputs: Sequence[Tensor]) -> DeltaStates:
        """A copy of each layer's matrices, and of its convolution's last inputs [B, channels, taps]."""
        with torch.inference_mode(False), torch.no_grad():
            channels = head_channels(self.shape, inputs[0].device)
            history = torch.stack(list(inputs)).index_select(2, channels.flatten()).unflatten(2, channels.shape)
            return DeltaStates(torch.stack(list(matrices)).float().contiguous(), history)

    def last_inputs(self, states: DeltaStates) -> Tensor:
        """[layers, B, channels, taps], as `stacked` takes them."""
        key_heads, value_heads, key_size, value_size, _ = self.shape
        group = value_heads // key_heads
        with torch.inference_mode(False):
            q, k, v = states.history.split_with_sizes((key_size, key_size, value_size), 3)
            return torch.cat([each.flatten(2, 3) for each in (q[:, :, ::group], k[:, :, ::group], v)], 2)
