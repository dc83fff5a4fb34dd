"""Reads the arguments of a model's `forward` into what the decoder takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from ds_ops.cache.dynamic import KVCache
from ds_ops.inject.fused.images import DEEPSTACK_ARGUMENTS, read_angles, read_built_masks, read_deepstack, split_axes
from ds_ops.loading.families.vision_language import InnerFamily
from ds_ops.loading.family import Family
from ds_ops.loading.reader import Unserved
from ds_ops.models import alibi
from ds_ops.models.batch import Batch
from ds_ops.models.compat import CACHE_NAMES
from ds_ops.models.decoder import Decoder
from ds_ops.models.images import Images

MANAGERS_CACHE = "transformers' continuous batching brings its own cache"

_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states")
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"),
    "tokenizer",  # `generate` passes it down beside stop strings, and no model reads it
    *("num_items_in_batch", "shift_labels", "ignore_index"),  # for the loss, but a head passes them down too
    *("seq_idx", "cache_position"),  # only models of other families read these
    "output_router_logits",  # and only those with experts read this
    *CACHE_NAMES,
    *_OUTPUT_FLAGS,
}
_GEMMA4_ARGUMENTS = (
    "per_layer_inputs",
    "logits_to_keep",  # it allows a result with fewer rows, and the heads take one with all rows too
    "labels",  # the head passes them down, and nothing there reads them
)


class Call(NamedTuple):
    batch: Batch
    cache: DynamicCache | None
    past: int  # the tokens in the cache
    returns_dict: bool | None
    axes: Tensor | None = None  # [3, B or 1, S]: the positions of M-RoPE


def read_call(model: Any, family: Family, decoder: Decoder, arguments: dict[str, Any]) -> Call:
    """Raises `Unserved` for a call that is left to the original forward, and ValueError for one that is wrong."""
    _check_settings(arguments, model.config, family, decoder)
    inner = family if isinstance(family, InnerFamily) else None
    inputs = _read_inputs(arguments.get("input_ids"), arguments.get("inputs_embeds"), decoder)
    cache = _read_cache(arguments, model.config, decoder)
    layer_embeddings = _read_layer_embeddings(arguments.get("per_layer_inputs"), inputs, decoder)
    if torch.is_grad_enabled() and _needs_gradients(model, cache, inputs, layer_embeddings):
        raise Unserved("autograd is recording: call the model under torch.no_grad()")

    batch, tokens = inputs.shape[:2]
    past = 0 if cache is None else int(cache.get_seq_length())
    if cache is not None and past:
        KVCache.adopt(cache).check_fits(decoder.keeps, batch)
    given_mask, given_positions = arguments.get("attention_mask"), arguments.get("position_ids")
    ahead = axes = None
    if inner and inner.has_built_masks and isinstance(given_mask, dict):
        mask, ahead = read_built_masks(given_mask, model.config, inner, decoder, batch, tokens, past)
    else:
        mask = _read_mask(given_mask, batch, past + tokens, decoder.device)  # first: `generate` makes positions from it
    if inner and inner.has_axes and given_positions is not None and given_positions.dim() == 3:
        given_positions, axes = split_axes(given_positions, batch, tokens)
    positions = _read_positions(given_positions, batch, tokens, decoder.device)
    if given_mask is None and positions is not None and not past and tokens > 1 and (positions.diff() != 1).any():
        raise Unserved("position_ids do not count up by one, which marks packed sequences")
    images = read_deepstack(arguments, inputs, decoder) if inner and inner.has_deepstack else Images()
    if inner and axes is not None:
        positions = axes[0].to(decoder.device, torch.int64)
        images = images._replace(angles=read_angles(model, inner, axes))
    if positions is None and mask is not None and family.positions_skip_padding:
        positions = (mask.cumsum(3) * mask - 1)[:, 0, 0, past:]
    if decoder.embedding.position_range is not None:
        ends = (0, past + tokens - 1) if positions is None else positions.cpu().aminmax()
        decoder.embedding.check_positions(*map(int, ends))
    if positions is None:
        positions = torch.arange(past, past + tokens, device=decoder.device)[None]
    slopes = decoder.attentions[0].alibi_slopes if family.alibi else None
    key_bias = None if slopes is None or mask is None else alibi.gap_bias(slopes, mask)
    rotations = decoder.rotations(positions)
    rectangle = Batch(inputs, positions, past, rotations, mask, key_bias, layer_embeddings=layer_embeddings)
    if decoder.keeps.states is not None and mask is not None and tokens > 1:  # transformers hides no single token
        rectangle = rectangle._replace(real_tokens=mask[:, 0, 0, past:])
    if ahead is not None or images.angles is not None or images.features:
        rectangle = rectangle._replace(
            images=images._replace(ahead=ahead, ahead_needs_window=bool(inner and inner.ahead_needs_window))
        )
    return Call(rectangle, cache, past, _setting("return_dict", arguments, model.config), axes)


def _check_settings(arguments: dict[str, Any], config: Any, family: Family, decoder: Decoder) -> None:
    """Raises `Unserved` for an argument that the decoder does not take, or an output that it does not give."""
    if any(".continuous_batching." in type(arguments.get(name)).__module__ for name in CACHE_NAMES):
        raise Unserved(MANAGERS_CACHE)
    deepstack = DEEPSTACK_ARGUMENTS if isinstance(family, InnerFamily) and family.has_deepstack else ()
    own = (*deepstack, *(_GEMMA4_ARGUMENTS if family.has_layer_inputs else ()))
    for name, value in arguments.items():
        if value is not None and name not in _UNDERSTOOD and name not in own:
            raise Unserved(f"{name} was passed")
    for flag in (*_OUTPUT_FLAGS, "output_router_logits") if family.mixture else _OUTPUT_FLAGS:
        if _setting(flag, arguments, config):
            raise Unserved(f"{flag} is set")
    device = decoder.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != decoder.dtype:
        raise Unserved("autocast is on, to another dtype than the model's")


def _setting(name: str, arguments: dict[str, Any], config: Any) -> Any:
    """Some models' heads pass None for each setting that the caller has left out."""
    value = arguments.get(name)
    return getattr(config, name, None) if value is None else value


def _read_inputs(ids: Tensor | None, embeddings: Tensor | None, decoder: Decoder) -> Tensor:
    name, inputs, dimensions = ("input_ids", ids, 2) if embeddings is None else ("inputs_embeds", embeddings, 3)
    if inputs is None or (ids is not None and embeddings is not None):
        raise ValueError("pass either input_ids or inputs_embeds")
    if not isinstance(inputs, Tensor) or inputs.dim() != dimensions or not inputs.numel():
        raise Unserved(f"{name} is empty, or not a tensor of {dimensions} dimensions")
    if inputs.device != decoder.device:
        raise ValueError(f"{name} is on {inputs.device}, and the model on {decoder.device}: move it to engine.device")
    if embeddings is not None and embeddings.dtype != decoder.dtype:
        raise Unserved("inputs_embeds has another dtype than the model")
    if ids is not None and ids.dtype not in (torch.int64, torch.int32):
        raise Unserved("input_ids is not int64 or int32")
    if embeddings is not None and embeddings.shape[2] != (width := decoder.embedding.table.shape[1]):
        raise ValueError(
            f"inputs_embeds is {embeddings.shape[2]} wide, and the model's embeddings {width}: use those of this model"
        )
    return inputs


def _read_cache(arguments: dict[str, Any], config: Any, decoder: Decoder) -> DynamicCache | None:
    given = [cache for name in CACHE_NAMES if (cache := arguments.get(name)) is not None]
    if len(given) > 1:
        raise ValueError(f"pass either {' or '.join(CACHE_NAMES)}")
    if not _setting("use_cache", arguments, config):
        if given:
            raise Unserved("a cache was passed with use_cache=False")
        return None
    cache = given[0] if given else DynamicCache(config=config)
    if obstacle := KVCache.obstacle(cache, decoder.keeps):
        raise Unserved(obstacle)
    return cache


def _read_layer_embeddings(given: Any, inputs: Tensor, decoder: Decoder) -> Tensor | None:
    if decoder.layer_inputs is None or (given is None and inputs.dim() == 2):
        return None
    table, layers = decoder.layer_inputs.table, decoder.layer_inputs.layers
    needed = (*inputs.shape[:2], layers, table.shape[1] // layers), table.dtype, table.device
    if inputs.dim() == 2 or not isinstance(given, Tensor) or (given.shape, given.dtype, given.device) != needed:
        raise Unserved("per_layer_inputs does not hold an input of each layer for each of inputs_embeds")
    return given


def _needs_gradients(model: torch.nn.Module, cache: Any, *inputs: Tensor | None) -> bool:
    cached = [vars(layer).get(name) for layer in (() if cache is None else cache.layers) for name in ("keys", "values")]
    return any(tensor is not None and tensor.requires_grad for tensor in (*inputs, *cached, *model.parameters()))


def _read_positions(positions: Tensor | None, batch: int, tokens: int, device: torch.device) -> Tensor | None:
    if positions is None:
        return None
    if positions.dim() != 2 or positions.is_floating_point():
        raise Unserved("position_ids is not a matrix of integers")
    if positions.shape[0] not in (1, batch) or positions.shape[1] != tokens:
        raise ValueError(
            f"position_ids is {list(positions.shape)}, and the input {[batch, tokens]}: give one for each new token"
        )
    return positions.to(device, torch.int64)


def _read_mask(mask: Tensor | None, batch: int, keys: int, device: torch.device) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] > keys:
        raise Unserved("attention_mask is not a padding mask of one column for each token")
    if mask.shape[0] not in (1, batch) or mask.shape[1] < keys:
        raise ValueError(
            f"attention_mask is {list(mask.shape)}, and this call needs {[batch, keys]}: "
            "give a column for each cached token and each new one"
        )
    return None if mask.all() else mask.to(device, torch.bool)[:, None, None]
