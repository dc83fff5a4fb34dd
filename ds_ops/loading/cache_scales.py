"""The scales of an FP8 KV cache. A model has that cache if each attention module has these two buffers."""

import logging
import re
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ds_ops.cache.store import StoreScales
from ds_ops.loading.families import family_of
from ds_ops.loading.family import Family, part
from ds_ops.loading.weights import read_linear
from ds_ops.ops.checks import LEAST_FACTOR, MOST_FACTOR
from ds_ops.options import CacheFormat

SCALE_NAMES = ("k_scale", "v_scale")  # as compressed-tensors has them

Scale = Tensor | float | Sequence[float]

_logger = logging.getLogger("ds_ops")
_STORED = re.compile(r"\.(?P<layer>\d+)\.(?:\w+\.)+(?P<name>[qkv]_scale|prob_scale|[qkv]_zero_point)$")


def check_cache_format(cache: Any) -> None:
    if cache not in (None, *get_args(CacheFormat)):
        raise ValueError(f"cache is {cache!r}: give 'fp8' or 'plain'")


def choose_cache(model: Any, cache: CacheFormat) -> None:
    """A model that has an FP8 cache already keeps its scales."""
    family = family_of(model)
    if cache == "fp8" and family is None:
        raise ValueError(f"only a fused family has an FP8 cache, and {type(model).__name__} is none: leave out cache")
    if family is None:
        return
    body = family.body_of(model)
    if cache == "plain":
        for buffers, name in _held_scales(body, family):
            del buffers[name]
    elif not _held_scales(body, family):
        set_cache_scales(body, family, None)


def cache_strategy(model: Any) -> str | None:
    """How its FP8 cache is scaled, in the words of compressed-tensors. None if it has none."""
    if (family := family_of(model)) is None:
        return None
    sizes = [buffers[name].numel() for buffers, name in _held_scales(family.body_of(model), family)]
    return ("attn_head" if max(sizes) > 1 else "tensor") if sizes else None


def take_cache_scales(model: Any, saved: dict[str, Tensor]) -> list[tuple[Scale, Scale]] | None:
    """Removes them from a checkpoint's tensors, and checks them for `model`, which may be on the meta device."""
    found = {}
    for match in filter(None, map(_STORED.search, list(saved))):
        # Queries and weights are not rounded, so their scales have no use.
        found[int(match["layer"]), match["name"]] = tensor = saved.pop(match.string)
        if match["name"].endswith("zero_point") and tensor.float().any():
            raise ValueError(f"{match.string} is not zero, and an FP8 cache is symmetric: calibrate it again")
    if (family := family_of(model)) is None or not family.has_plain_attention:
        _logger.warning("a %s has no FP8 cache, so this checkpoint's cache scales are not used", type(model).__name__)
        return None

    def take(index: int, layer: Any, name: str) -> Scale:
        return _checked(found.get((index, name)), _path(family, index, name), count_kv_heads(layer, family)[0])

    layers = enumerate(part(family.body_of(model), family.layers))
    return [(take(*layer, "k_scale"), take(*layer, "v_scale")) for layer in layers]


def check_has_fp8_cache(family: Family) -> None:
    if family.cross_attention or not family.has_plain_attention:
        kind = "cross-attention" if family.cross_attention else "layers that keep more than plain keys and values"
        raise ValueError(f"{family.name} has {kind}, for which there is no FP8 cache: leave out cache='fp8'")


def set_cache_scales(body: Any, family: Family, scales: Sequence[tuple[Scale, Scale]] | None) -> None:
    """Gives a model without its head an FP8 cache, which holds K / k_scale and V / v_scale.

    Each layer has a pair of scales, each of one value or of one for each KV head. None makes them all 1.
    The buffers are float32, and [1] or [Hkv, 1, 1]. Every rank of a split model has those of all the heads.
    """
    check_has_fp8_cache(family)
    layers = part(body, family.layers)
    if scales is None:
        scales = [(1.0, 1.0)] * len(layers)
    if len(scales) != len(layers) or any(len(pair) != len(SCALE_NAMES) for pair in scales):
        raise ValueError(f"an FP8 cache needs a pair (k_scale, v_scale) for each of the model's {len(layers)} layers")
    checked = [
        (layer, name, _checked(scale, _path(family, index, name), count_kv_heads(layer, family)[0]))
        for index, (layer, pair) in enumerate(zip(layers, scales, strict=True))
        for name, scale in zip(SCALE_NAMES, pair, strict=True)
    ]
    device = part(body, family.embedding).weight.device
    for layer, name, values in checked:
        attention = part(layer, family.attention)
        if hasattr(attention, name):
            delattr(attention, name)
        with torch.inference_mode(False):  # so that a state dict can be loaded into it in either mode
            buffer = torch.tensor(values, dtype=torch.float32, device="cpu" if device.type == "meta" else device)
            attention.register_buffer(name, buffer if len(values) == 1 else buffer[:, None, None])


def read_cache_scales(body: Any, family: Family, device: torch.device) -> StoreScales | None:
    """This rank's, copied in float32 whatever the buffers have been cast to. None for a cache in the model's dtype."""
    if not _held_scales(body, family):
        return None

    def read(index: int, layer: Any, name: str) -> tuple[float, ...]:
        kv_heads, own = count_kv_heads(layer, family)
        values = _checked(part(layer, family.attention)._buffers.get(name), _path(family, index, name), kv_heads)
        return values if len(values) == 1 else values[own]

    layers = enumerate(part(body, family.layers))
    return StoreScales.on(device, [(read(*layer, "k_scale"), read(*layer, "v_scale")) for layer in layers])


def _held_scales(body: Any, family: Family) -> list[tuple[dict[str, Tensor], str]]:
    """Each scale that the model has, as its module's table of buffers and its name there."""
    modules = dict.fromkeys(map(family.mixer_of, part(body, family.layers)))  # layers may repeat
    return [(module._buffers, name) for module in modules for name in SCALE_NAMES if name in module._buffers]


def _checked(scale: Scale | None, path: str, kv_heads: int) -> tuple[float, ...]:
    if scale is None:
        raise ValueError(f"{path} is missing, and an FP8 cache needs both scales in every layer: give them all")
    tensor = torch.as_tensor(scale, dtype=torch.float32, device="cpu")
    if tensor.numel() not in (1, kv_heads) or tensor.squeeze().dim() > 1:
        raise ValueError(
            f"{path} is {list(tensor.shape)}, and the layer has {kv_heads} KV heads: give one scale, or one for each"
        )
    values = tuple(tensor.flatten().tolist())
    for value in values:
        if not LEAST_FACTOR <= value <= MOST_FACTOR:
            raise ValueError(
                f"{path} holds {value}, and a scale must be from {LEAST_FACTOR} to {MOST_FACTOR}: "
                "calibrate the cache again, or use scales of 1"
            )
    return values


def count_kv_heads(layer: Any, family: Family) -> tuple[int, slice]:
    """How many KV heads the layer has on all ranks, and which of them are this rank's."""
    output = read_linear(part(layer, family.attention_output))
    keys_and_values = read_linear(*(part(layer, path) for path in family.qkv)).outputs - output.inputs
    own = keys_and_values // (2 * part(layer, family.head_size))
    if (shard := output.shard) is None:
        return own, slice(None)
    width = output.inputs // own  # of the queries that share a KV head
    return sum(shard.widths) // width, slice(shard.inputs.start // width, shard.inputs.stop // width)


def _path(family: Family, index: int, name: str) -> str:
    return f"{family.layers}.{index}.{family.attention}.{name}"
