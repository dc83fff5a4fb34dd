"""The op of a gated delta net, and the launch of csrc/delta."""

import torch
from torch import Tensor

from ds_ops.fallback import delta as fallback
from ds_ops.jit.variants import DELTA_HEAD_SIZE
from ds_ops.mixer_options import DeltaNet, DeltaRuns, DeltaStates
from ds_ops.ops import choice
from ds_ops.ops.kernels import launches, load
from ds_ops.ops.layer_kernels import result_for
from ds_ops.ops.layers import run_on

MAX_STEP_TOKENS = 16  # a sequence that brings more goes in chunks
_TAPS = 4


def mix_delta(projected: Tensor, net: DeltaNet, states: DeltaStates, runs: DeltaRuns) -> Tensor:
    """From a delta net's projection [B, S, width] to [B, S, Hv x Dv]. The states move on in place."""
    return run_on(_launch, fallback.mix_delta, projected, net, states, runs)


def delta_obstacle(net: DeltaNet) -> str | None:
    """Why this delta net runs in PyTorch on a GPU too, which no CUDA graph can hold."""
    _, value_heads, key_size, value_size, taps = net.shape
    if (key_size, value_size, taps, value_heads % 4) != (DELTA_HEAD_SIZE, DELTA_HEAD_SIZE, _TAPS, 0):
        return f"the kernels take delta nets with {_TAPS} taps, and value heads of {DELTA_HEAD_SIZE} in multiples of 4"
    weights = net.filters, net.decay_log, net.decay_bias, net.norm.weight
    if not all(each is not None and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in weights):
        return "the delta net's weights are not dense and aligned"
    return None


def _launch(projected: Tensor, net: DeltaNet, states: DeltaStates, runs: DeltaRuns) -> Tensor:
    if cause := delta_obstacle(net):
        choice.warn_once(cause)
        return fallback.mix_delta(projected, net, states, runs)
    projected, (batch, tokens, _), device = projected.contiguous(), projected.shape, projected.device
    # Tensor cores would round float32, and only a step can leave the states as they are or stop early.
    has_chunks = tokens > MAX_STEP_TOKENS and projected.dtype is not torch.float32
    has_chunks = has_chunks and not runs.is_trial and runs.accepted is None
    step, step_tokens = load("delta_step", device, projected.dtype, DELTA_HEAD_SIZE), tokens
    out = result_for(projected, net.shape.value_heads * DELTA_HEAD_SIZE)
    if has_chunks:
        chunks, step_tokens = load("delta_chunks", device, projected.dtype, DELTA_HEAD_SIZE), MAX_STEP_TOKENS
        scratch = out.new_empty(chunks.binding.delta_bytes(batch * tokens, net.shape), dtype=torch.uint8)
        chunks.binding.delta(out, projected, net, states, runs, step_tokens, scratch)
        launches["delta_chunks"] += 1
    lengths, *unseen = runs[:3]
    is_seen_sound = isinstance(lengths, int) and lengths >= 0 and batch <= len(states.matrices)
    if not (has_chunks and is_seen_sound and all(each is None for each in unseen)):
        step.binding.delta(out, projected, net, states, runs, step_tokens, None)  # which also gives broken ones NaN
        launches["delta_step"] += 1
    return out
