"""What keeps a layer's call from the op, and so leaves it to the original attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ds_ops import ops
from ds_ops.inject.attention.callers import eager_function, has_head_sinks, has_other_sinks, options_read
from ds_ops.ops.checks import DTYPES, LEAST_FACTOR, MOST_FACTOR

LIMITS = "_ds_ops_limits"  # the attribute of an attention layer that holds its `Limits`

_HONOURED = {"scaling", "is_causal", "softcap", "position_bias", "dropout", "output_attentions"}
# These repeat, for flash and sparse kernels, what a model under sdpa or eager attention has put in the mask.
_IN_THE_MASK = {"sliding_window", "position_ids", "indices", "block_indices"}
_SINKS = {"s_aux", "sinks"}  # sdpa drops them without a word
_AUTOGRAD = "autograd is recording: call the model under torch.no_grad()"


class Limits(NamedTuple):
    """Facts about a layer that are looked up once, since its attention runs for every token."""

    has_other_sinks: bool
    unknown_options: tuple[str, ...]
    has_head_sinks: bool = False  # an earlier release pickled a layer without this


def limits_of(layer: nn.Module) -> Limits:
    """A model passes all its keyword arguments down. Those that the original attention does not read change nothing."""
    read = options_read(sdpa_attention_forward) | options_read(eager_function(type(layer))) | _SINKS
    if takes_sinks := has_head_sinks(layer):
        read.remove("s_aux")
    return Limits(has_other_sinks(layer), tuple(sorted(read - _HONOURED - _IN_THE_MASK)), takes_sinks)


def unfit_call(original: str, module: Any, extras: tuple[Any, ...], arguments: dict[str, Any]) -> str | None:
    limits = getattr(module, LIMITS)
    if limits.has_other_sinks:
        return "the layer has attention sinks other than one for each head"
    if limits.has_head_sinks and original == "sdpa":
        return "sdpa drops the layer's attention sinks: choose attn_implementation='eager'"
    if limits.has_head_sinks and arguments.get("s_aux") is not module.sinks:
        return "s_aux is not the layer's attention sinks"
    # sdpa drops weights whenever it is told a rate, and eager attention only in training mode.
    if arguments.get("dropout") and (module.training or original == "sdpa"):
        return "the model is in training mode, with dropout: call model.eval()"
    if original == "sdpa" and ALL_ATTENTION_FUNCTIONS[original] is not sdpa_attention_forward:
        return "another function is registered as 'sdpa'"
    if extras:
        return "the layer passes options by position"
    for name in limits.unknown_options:
        if arguments.get(name) is not None:
            return f"{name} was passed"
    for name in ("scaling", "softcap"):
        value = arguments.get(name)
        if value is not None and not (isinstance(value, (float, int)) and LEAST_FACTOR <= value <= MOST_FACTOR):
            return f"{name} is not a number from {LEAST_FACTOR} to {MOST_FACTOR}"
    return None


def unfit_tensors(query: Tensor, key: Tensor, value: Tensor, shapes: tuple[torch.Size, ...]) -> str | None:
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return _AUTOGRAD
    if query.dtype not in DTYPES or key.dtype not in DTYPES or value.dtype not in DTYPES:
        return "Q, K and V are not all in float16, bfloat16 or float32"
    q, k, v = shapes
    if not len(q) == len(k) == len(v) == 4 or (k != v and k[:3] != v[:3]):
        return "Q, K and V are not [B, H, S, D] and [B, Hkv, T, D]"
    if q[0] != k[0] or q[1] % k[1]:
        return "Q is broadcast against K and V"
    return None


def unfit_sinks(sinks: Tensor | None, query: Tensor) -> str | None:
    if sinks is None:
        return None
    if sinks.requires_grad and torch.is_grad_enabled():
        return _AUTOGRAD
    if sinks.dtype not in DTYPES or sinks.shape != (query.shape[1],) or sinks.device != query.device:
        return "the attention sinks are not [H] on Q's device, in float16, bfloat16 or float32"
    return None


def unfit_term(term: Any, shapes: tuple[torch.Size, ...]) -> str | None:
    if term is None:
        return None
    if not isinstance(term, Tensor) or term.dtype not in ops.MASK_DTYPES:
        return "the mask or the bias is not a tensor of bool, float16, bfloat16 or float32"
    if term.requires_grad and torch.is_grad_enabled():
        return _AUTOGRAD
    (batch, heads, tokens, _), (_, _, key_count, _), _ = shapes
    shape = term.shape
    if shape != (batch, 1, tokens, key_count):  # that of transformers' masks
        sizes = zip(reversed(shape), (key_count, tokens, heads, batch), strict=False)
        if len(shape) > 4 or any(size != 1 and size != full for size, full in sizes):
            return "the mask or the bias does not broadcast to [B, H, S, T]"
    return None
