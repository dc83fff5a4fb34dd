"""The attention tier: the function that transformers' attention interface calls."""

import logging
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.output_capturing import _active_collector

from ds_ops import ops
from ds_ops.inject.callers import eager_function, has_sinks
from ds_ops.inject.masks import Band, LazyMask
from ds_ops.models.inspection import DTYPES
from ds_ops.options import HIDING_TERM, Options

TALLY = "_ds_ops_tally"  # the attribute of an attention layer that holds its model's `Tally`

_HONOURED = {"scaling", "is_causal", "softcap", "position_bias", "dropout", "output_attentions"}
# These repeat, for flash and sparse kernels, what a model under sdpa or eager attention has put in the mask.
_IN_THE_MASK = {"sliding_window", "position_ids", "indices", "block_indices"}
# These are meant for other parts of a model, which passes all its keyword arguments down.
_PASSING_BY = {
    *("use_cache", "cache_position", "return_dict", "output_hidden_states", "output_router_logits"),
    *("logits_to_keep", "labels", "num_items_in_batch", "token_type_ids", "deterministic", "tokenizer"),
}
_KNOWN = _HONOURED | _IN_THE_MASK | _PASSING_BY

_logger = logging.getLogger("ds_ops")


class Tally:
    """What the attention layers of one model have met."""

    def __init__(self, warns: bool = True) -> None:
        self.unserved: Counter[str] = Counter()
        self.head_sizes: set[int] = set()
        self.was_traced = False  # a tracer took the original attention, so its calls are not counted
        self._warns = warns

    def count(self, reason: str) -> None:
        if self._warns and reason not in self.unserved:
            _logger.warning("ds_ops leaves this call to the model's original attention, because %s", reason)
        self.unserved[reason] += 1


def attend(
    original: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *extras: Any,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Stands in for `original`, "sdpa" or "eager". Takes [B, H, S, D] and [B, Hkv, T, D], and gives [B, S, H, D]."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not hasattr(module, TALLY):
        setattr(module, TALLY, Tally())  # the layer was put in after injection
    tally = getattr(module, TALLY)
    obstacle = (
        _unfit_mode(original, module, arguments)
        or _unfit_arguments(extras, arguments)
        or _unfit_tensors(query, key, value, attention_mask, arguments.get("position_bias"))
    )
    # Some layers keep the flag to themselves, and count on eager attention to return weights unasked.
    if original == "eager" and not is_traced and sys._getframe(1).f_locals.get("output_attentions"):
        obstacle = obstacle or "output_attentions is set"
    if obstacle is None:
        if not is_traced:
            tally.head_sizes.add(max(query.shape[3], value.shape[3]))
        band, term = _read_mask(original, module, query.shape[2], key.shape[2], attention_mask, arguments)
        output = _run(query, key, value, band, term, arguments)
        return (_as_eager(output, value, band, term) if original == "eager" else output), None

    if is_traced:
        tally.was_traced = True
    else:
        tally.count(obstacle)
    stock: Any = eager_function(type(module)) if original == "eager" else ALL_ATTENTION_FUNCTIONS[original]
    return stock(module, query, key, value, _dense(attention_mask), *extras, **arguments)


def _dense(mask: Any) -> Any:
    if not isinstance(mask, LazyMask):
        return mask
    return mask.clone() if torch.compiler.is_compiling() else mask.dense  # a compiler follows only operators


def _unfit_mode(original: str, module: Any, arguments: dict[str, Any]) -> str | None:
    # The flag itself, because under torch 2.11 `is_exporting()` is true in torch.compile too.
    if torch.jit.is_tracing() or torch.compiler._is_exporting_flag:
        return "the model is being exported"
    if has_sinks(module):
        return "the layer has attention sinks"
    # sdpa drops weights whenever it is told a rate, and eager attention only in training mode.
    if arguments.get("dropout") and (module.training or original == "sdpa"):
        return "the model is in training mode, with dropout: call model.eval()"
    if arguments.get("output_attentions") or any("attentions" in name for name in _active_collector.get() or ()):
        return "output_attentions is set"
    if original == "sdpa" and ALL_ATTENTION_FUNCTIONS[original] is not sdpa_attention_forward:
        return "another function is registered as 'sdpa'"
    return None


def _unfit_arguments(extras: tuple[Any, ...], arguments: dict[str, Any]) -> str | None:
    if extras:
        return "the layer passes options by position"
    for name, value in arguments.items():
        if value is not None and name not in _KNOWN:
            return f"{name} was passed"
    for name in ("scaling", "softcap"):
        if (value := arguments.get(name)) is not None and not (isinstance(value, (int, float)) and value > 0):
            return f"{name} is not a positive number"
    return None


def _unfit_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any) -> str | None:
    terms = [term for term in (mask, bias) if term is not None]
    if not all(isinstance(term, Tensor) and term.dtype in (torch.bool, *DTYPES) for term in terms):
        return "the mask or the bias is not a tensor of bool, float16, bfloat16 or float32"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value, *terms)):
        return "autograd is recording: call the model under torch.no_grad()"
    dtypes = {query.dtype, key.dtype, value.dtype}
    if not dtypes.issubset(DTYPES) or (len(dtypes) > 1 and not torch.is_autocast_enabled(query.device.type)):
        return "Q, K and V are not all in one of float16, bfloat16 and float32"
    if not query.dim() == key.dim() == value.dim() == 4 or key.shape[:3] != value.shape[:3]:
        return "Q, K and V are not [B, H, S, D] and [B, Hkv, T, D]"
    if query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return "Q is broadcast against K and V"
    scores = (*query.shape[:3], key.shape[2])
    for term in terms:
        sizes = zip(reversed(term.shape), reversed(scores), strict=False)
        if term.dim() > 4 or any(size != 1 and size != full for size, full in sizes):
            return "the mask or the bias does not broadcast to [B, H, S, T]"
    return None


def _read_mask(
    original: str, module: nn.Module, tokens: int, key_count: int, mask: Any, arguments: dict[str, Any]
) -> tuple[Band, Tensor | None]:
    """The mask as a band, and what of it no band can say."""
    is_lazy = isinstance(mask, LazyMask) and not torch.compiler.is_compiling()
    if is_lazy and mask.shape[2:] == (tokens, key_count) and mask.band is not None:
        return mask.band, None
    is_causal = arguments.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # Only sdpa reads the flag, and only without a mask. It aligns the first query with the first key.
    if mask is None and original == "sdpa" and is_causal and tokens > 1:
        if tokens <= key_count:
            return Band(True, None, tokens), None
        mask = torch.ones(tokens, key_count, dtype=torch.bool).tril()
    return Band(False, None, key_count), _dense(mask)


def _run(
    query: Tensor, key: Tensor, value: Tensor, band: Band, mask: Tensor | None, arguments: dict[str, Any]
) -> Tensor:
    def fitted(term: Tensor) -> Tensor:
        term = term[(None,) * (4 - term.dim())].to(query.device)
        return term.expand(-1, -1, -1, key.shape[2])[..., : band.key_count]

    mask = band.padding if mask is None else fitted(mask)
    if (bias := arguments.get("position_bias")) is not None:
        bias = fitted(bias)
        if mask is None:
            mask = bias
        else:
            mask = torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask

    head_size, value_size = query.shape[3], value.shape[3]
    scale = arguments.get("scaling") or head_size**-0.5
    options = Options(scale, band.causal, band.window, arguments.get("softcap"), mask=mask)
    tensors = [query, key, value]
    if band.key_count < key.shape[2]:
        tensors[1:] = key[:, :, : band.key_count], value[:, :, : band.key_count]
    if torch.is_autocast_enabled(query.device.type):
        tensors = [tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in tensors]
    if head_size != value_size:  # the op has one head size, and channels of zeros change no product
        widest = max(head_size, value_size)
        tensors = [F.pad(x, (0, widest - x.shape[3])) if x.shape[3] < widest else x for x in tensors]
    q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
    output = ops.attend(q, k, v, options)
    return output[..., :value_size].contiguous() if value_size < head_size else output


def _as_eager(output: Tensor, value: Tensor, band: Band, mask: Tensor | None) -> Tensor:
    """Gives a query that sees no key the mean of all values, as eager attention does, in place of the op's zeros.

    It is padding, but a recurrent or pooling layer may carry it into real tokens.
    """
    blind = band.blind
    if mask is not None and mask.is_floating_point():
        blind = mask[(None,) * (4 - mask.dim())].amax(-1) <= HIDING_TERM
    if blind is None:
        return output
    mean = value.mean(2).repeat_interleave(output.shape[2] // value.shape[1], dim=1).to(output.dtype)
    return torch.where(blind.transpose(1, 2)[..., None], mean[:, None], output).contiguous()
