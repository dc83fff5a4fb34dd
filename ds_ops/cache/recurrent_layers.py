"""Moves recurrent states between a store and the layers that transformers' cache has for them.

A pass works on a copy, so it never changes a tensor that a cache has shown.
"""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from ds_ops.cache.states import StateSpec
from ds_ops.mixer_options import DeltaStates

_COUNT = "cumulative_length_linear"  # of its tokens, which a layer has in later releases


def is_recurrent(layer: object) -> bool:
    return type(layer) is LinearAttentionLayer


def obstacle(layers: list[Any], tokens: int, reads_counts: bool) -> str | None:
    """Why these are not the states after that many tokens. Reading their counts waits for the device."""
    if any(layer.record_past for layer in layers):
        return "the cache records its past states, so that it can be cropped"
    counts = {int(vars(layer).get(_COUNT, tokens)) for layer in layers if reads_counts}
    if counts - {tokens} or any(layer.has_previous_state[0] != (tokens > 0) for layer in layers):
        return "the cache's recurrent states have seen other tokens than its keys"
    return None


def check_fits(layers: list[Any], spec: StateSpec, batch: int, dtype: torch.dtype, device: torch.device) -> None:
    shape = spec.shape
    needed = [batch, shape.value_heads, shape.key_size, shape.value_size], [batch, shape.channels, shape.taps]
    for layer in layers:
        matrices, inputs = layer.recurrent_states[0], layer.conv_states[0]
        held = list(matrices.shape), list(inputs.shape)
        if (held, inputs.dtype, inputs.device, matrices.device) != (needed, dtype, device, device):
            raise ValueError(
                f"the cache holds recurrent states of {held[0]} and {held[1]} in {inputs.dtype} on {inputs.device}, "
                f"and this call needs {needed[0]} and {needed[1]} in {dtype} on {device}: start a new cache"
            )


def read(layers: list[Any], spec: StateSpec) -> DeltaStates:
    return spec.stacked([layer.recurrent_states[0] for layer in layers], [layer.conv_states[0] for layer in layers])


def fields_for(layers: list[Any], spec: StateSpec, states: DeltaStates, tokens: int) -> list[dict[str, Any]]:
    """The attributes with which each layer would hold these states, had transformers computed them."""
    inputs = spec.last_inputs(states)
    with torch.inference_mode(False):
        counts = torch.full((len(layers),), tokens, device=inputs.device)
        return [
            {
                "recurrent_states": {0: states.matrices[number]},
                "conv_states": {0: inputs[number]},
                "conv_kernel_size": {0: spec.shape.taps},
                "dtype": inputs.dtype,
                "device": inputs.device,
                **{name: {0: True} for name in ("is_conv_states_initialized", "is_recurrent_states_initialized")},
                "has_previous_state": {0: True},
                **({_COUNT: counts[number]} if _COUNT in vars(layer) else {}),
            }
            for number, layer in enumerate(layers)
        ]
