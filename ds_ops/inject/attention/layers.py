"""The attention tier: the function that transformers' attention interface calls."""

import sys
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.output_capturing import _active_collector

from ds_ops import ops
from ds_ops.inject.attention.callers import eager_function
from ds_ops.inject.attention.limits import LIMITS, limits_of, unfit_call, unfit_sinks, unfit_tensors, unfit_term
from ds_ops.inject.attention.masks import Band, LazyMask, cut
from ds_ops.inject.tally import Tally
from ds_ops.ops import DTYPES
from ds_ops.options import HIDING_TERM, Options
from ds_ops.torch_compat import is_exporting, is_tracing, may_autocast

AttentionNames = list[tuple[Any, Any]]  # configs, each with its `attn_implementation`

TALLY = "_ds_ops_tally"  # the attribute of an attention layer that holds its model's `LayerTally`

# While this is set, `output_attentions` keeps a call on our op, and only these layers return their attention weights.
# They must have as many KV heads as query heads.
LAYERS_WITH_WEIGHTS: ContextVar[set[nn.Module] | None] = ContextVar("layers_with_weights", default=None)


class LayerTally(Tally):
    """What `report` needs to know of one model's attention layers, which share it."""

    managers = 0  # how many of transformers' continuous batching managers are running the model
    suspended_names: AttentionNames  # ours, which the model gets back after the last of those

    def __init__(self, warns: bool = True) -> None:
        super().__init__("ds_ops leaves this call to the model's original attention" if warns else None)
        self.head_sizes: set[int] = set()


def adopt(layer: nn.Module, tally: LayerTally) -> None:
    """Readies a layer for `attend`."""
    setattr(layer, LIMITS, limits_of(layer))
    setattr(layer, TALLY, tally)


def attend(
    original: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *extras: Any,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Stands in for `original`, "sdpa" or "eager". Takes [B, H, S, D] and [B, Hkv, T, D], and gives [B, S, H, D]."""
    is_compiled = torch.compiler.is_compiling()
    is_exported = is_exporting() if is_compiled else is_tracing()
    if not hasattr(module, LIMITS):
        adopt(module, LayerTally())  # the layer was put in after injection
    tally = getattr(module, TALLY)
    shapes = query.shape, key.shape, value.shape
    bias, sinks = arguments.get("position_bias"), arguments.get("s_aux")

    obstacle = (
        "the model is being exported"
        if is_exported
        else unfit_call(original, module, extras, arguments)
        or unfit_tensors(query, key, value, shapes)
        or unfit_sinks(sinks, query)
    )
    if obstacle is None and (attention_mask is not None or bias is not None):
        attention_mask = cut(attention_mask, shapes[1][2])
        obstacle = unfit_term(attention_mask, shapes) or unfit_term(bias, shapes)
    with_weights = None
    if obstacle is None and _wants_weights(arguments, original == "eager" and not is_compiled):
        with_weights = LAYERS_WITH_WEIGHTS.get()
        obstacle = "output_attentions is set" if with_weights is None else None

    if obstacle is None:
        (_, _, tokens, head_size), (_, _, key_count, _), (_, _, _, value_size) = shapes
        if not is_compiled:
            tally.head_sizes.add(head_size if head_size > value_size else value_size)
        band, term = _read_mask(original, module, tokens, key_count, attention_mask, arguments, is_compiled)
        mask = band.padding if term is None and bias is None else _joined(band, term, bias, key)
        scale = arguments.get("scaling") or head_size**-0.5
        options = Options(scale, band.causal, band.window, arguments.get("softcap"), None, mask, sinks=sinks)
        if (
            band.key_count == key_count
            and head_size == value_size
            and query.dtype is key.dtype is value.dtype
            and not (is_compiled or may_autocast())
        ):
            output = ops.attend(query, key, value, options, heads_first=True)
        else:
            output = _attend_converted(module, query, key, value, band.key_count, options)
        # A sink takes all the weight of a query that sees no key, so with one the zeros are right.
        if sinks is None and (term is not None or band.masked_rows is not None):
            output = _fill_masked_rows(original, output, value, band, term)
        return output, ops.softmax(query @ key.mT, options) if with_weights and module in with_weights else None

    if is_compiled or is_exported:
        tally.was_traced = True
    else:
        tally.count(obstacle)
    stock: Any = eager_function(type(module)) if original == "eager" else ALL_ATTENTION_FUNCTIONS[original]
    return stock(module, query, key, value, _dense(attention_mask), *extras, **arguments)


def _dense(mask: Any) -> Any:
    if not isinstance(mask, LazyMask):
        return mask
    return mask.clone() if torch.compiler.is_compiling() else mask.dense  # a compiler follows only operators


def _wants_weights(arguments: dict[str, Any], is_eager: bool) -> bool:
    collected = _active_collector.get()
    if collected and any("attentions" in name for name in collected):
        return True
    if is_eager and "output_attentions" not in arguments:
        # Some layers keep the flag to themselves, and count on eager attention to return weights.
        return bool(sys._getframe(2).f_locals.get("output_attentions"))
    return bool(arguments.get("output_attentions"))


def _read_mask(
    original: str, module: Any, tokens: int, key_count: int, mask: Any, arguments: dict[str, Any], is_compiled: bool
) -> tuple[Band, Tensor | None]:
    """The mask as a band, and a dense mask for whatever a band cannot express."""
    if mask is not None:
        if isinstance(mask, LazyMask) and not is_compiled and mask.band and mask.shape[2:] == (tokens, key_count):
            return mask.band, None
        return Band(False, None, key_count), _dense(mask)
    # Only sdpa reads the flag, and only without a mask. It aligns the first query with the first key.
    if tokens > 1 and original == "sdpa":
        is_causal = arguments.get("is_causal")
        if getattr(module, "is_causal", True) if is_causal is None else is_causal:
            if tokens <= key_count:
                return Band(True, None, tokens), None
            mask = torch.ones(tokens, key_count, dtype=torch.bool).tril()
    return Band(False, None, key_count), mask


def _joined(band: Band, mask: Tensor | None, bias: Tensor | None, key: Tensor) -> Tensor | None:
    """The one mask that the op takes, from the band's padding or a dense mask, and a position bias."""

    def to_4d(term: Tensor) -> Tensor:
        term = term[(None,) * (4 - term.dim())].to(key.device)
        return term.expand(-1, -1, -1, key.shape[2])[..., : band.key_count]

    mask = band.padding if mask is None else to_4d(mask)
    if bias is None:
        return mask
    bias = to_4d(bias)
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask


def _attend_converted(
    module: Any, query: Tensor, key: Tensor, value: Tensor, key_count: int, options: Options
) -> Tensor:
    """Gives the op what it needs: one dtype, one head size, and no empty slots of a static cache."""
    tensors = [query, key, value]
    if key_count < key.shape[2]:
        tensors[1:] = key[:, :, :key_count], value[:, :, :key_count]
    dtype, output_dtype = _dtypes(module, query, key, value)
    tensors = [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors]
    head_size, value_size = query.shape[3], value.shape[3]
    if head_size != value_size:  # channels of zeros change no product
        widest = max(head_size, value_size)
        tensors = [F.pad(x, (0, widest - x.shape[3])) if x.shape[3] < widest else x for x in tensors]
    q, k, v = tensors
    output = ops.attend(q, k, v, options, heads_first=True)
    return (output[..., :value_size].contiguous() if value_size < head_size else output).to(output_dtype)


def _dtypes(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to attend in, and the one that the layer goes on with."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        return dtype, dtype
    if query.dtype is key.dtype is value.dtype:
        return query.dtype, query.dtype
    # A norm may have upcast Q or K, but never V. Converting the cache would cost more than attending to it.
    dtype = next(tensor.dtype for tensor in (value, key, query) if tensor.dtype is not torch.float32)
    weights = [weight.dtype for weight in module.parameters() if weight.dim() == 2 and weight.dtype in DTYPES]
    return dtype, weights[-1] if weights else dtype  # the last matrix is the output projection, or is like it


def _fill_masked_rows(original: str, output: Tensor, value: Tensor, band: Band, mask: Tensor | None) -> Tensor:
    """Gives a query that sees no key the mean of all values, as an additive mask does, in place of the op's zeros.

    Such a query is padding, but a recurrent, convolutional or pooling layer may carry it into real tokens.
    """
    masked_rows = band.masked_rows
    if mask is not None and mask.is_floating_point() and mask.numel():
        highest = mask[(None,) * (4 - mask.dim())].amax(-1)
        masked_rows = highest <= HIDING_TERM
        if original == "sdpa":
            masked_rows &= highest.isfinite()  # it gives zeros for a row of -inf
    if masked_rows is None:
        return output
    mean = value.mean(2).repeat_interleave(output.shape[2] // value.shape[1], dim=1).to(output.dtype)
    return torch.where(masked_rows.transpose(1, 2)[..., None], mean[:, None], output).contiguous()
