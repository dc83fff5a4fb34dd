"""Takes the quantised layers out of a checkpoint's tensors, or rounds its plain ones, a layer at a time.

Each leaves a placeholder that takes no memory, so that transformers can load the rest as a plain model's.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ds_ops.loading.cache_scales import Scale, take_cache_scales
from ds_ops.loading.quantized.description import Description
from ds_ops.loading.quantized.layers import Placement, check_same_format, is_linear, plan_rounding, rounded_layer
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.quantized.scheme import MARKS, undescribed
from ds_ops.loading.quantized.stored import StoredLayer
from ds_ops.loading.weights import matrix_of, named_tensors
from ds_ops.options import WeightFormat


class Contents(NamedTuple):
    tensors: dict[str, Tensor]  # by the checkpoint's names
    layers: dict[str, QuantizedLinear]  # by the model's, and without their biases
    cache_scales: list[tuple[Scale, Scale]] | None


class _Entry(NamedTuple):
    """What a checkpoint holds for one of the model's linear layers."""

    stored_name: str
    name: str
    module: Any
    tensors: dict[str, Tensor]


def is_quantized(tensors: dict[str, Tensor]) -> bool:
    """Of a checkpoint's tensors, or one layer's."""
    endings = ((name.rpartition(".")[2], tensor) for name, tensor in tensors.items())
    return any(ending in MARKS or (ending == "weight" and tensor.itemsize == 1) for ending, tensor in endings)


def read_contents(
    model: Any,
    saved: dict[str, Tensor],
    description: Description | None,
    weights: WeightFormat | None,
    dtype: torch.dtype,
    place: Placement,
) -> Contents:
    """`model` only gives the names and shapes, so it may be on the meta device. It is not changed."""
    saved = dict(saved)
    cache_scales = take_cache_scales(model, saved) if description and description.has_cache_scales else None
    contents = Contents(saved, {}, cache_scales)
    if not (weights or description or _has_marks(saved, model)):
        return contents
    entries = _entries(model, saved)
    chosen = [entry for entry in entries if is_quantized(entry.tensors)]
    if not chosen and weights:
        names = set(plan_rounding(model, weights, dtype, is_loaded=False))
        chosen, description = [each for each in entries if each.name in names and _fits(each)], None
    elif chosen and description is None:
        raise undescribed(chosen[0].stored_name)
    # The largest go first, while the device has the most room for unpacking them.
    for entry in sorted(chosen, key=lambda entry: -entry.module.weight.numel()):
        if description is not None:
            contents.layers[entry.name] = _read_layer(entry, description, weights, dtype, place)
        elif weights:
            matrix = entry.tensors["weight"].t() if isinstance(entry.module, Conv1D) else entry.tensors["weight"]
            contents.layers[entry.name] = rounded_layer(entry.stored_name, matrix, weights, dtype, place)
        for ending in entry.tensors:
            if ending != "bias" or entry.module.bias is None:
                del contents.tensors[f"{entry.stored_name}.{ending}"]
        placeholder = torch.zeros((), dtype=dtype, device="cpu").expand(entry.module.weight.shape)
        contents.tensors[f"{entry.stored_name}.weight"] = placeholder
    return contents


def _has_marks(saved: dict[str, Tensor], model: nn.Module) -> bool:
    """Whether a checkpoint seems quantised. Some plain models have tensors of such names themselves."""
    return is_quantized(saved) and not is_quantized(named_tensors(model))


def _entries(model: Any, saved: dict[str, Tensor]) -> list[_Entry]:
    by_module: dict[str, dict[str, Tensor]] = {}
    for key in sorted(saved):
        stored_name, _, ending = key.rpartition(".")
        by_module.setdefault(stored_name, {})[ending] = saved[key]
    transforms, own, entries = get_model_conversion_mapping(model), named_tensors(model), []
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for stored_name, tensors in by_module.items():
        key, converter = rename_source_key(f"{stored_name}.weight", renamings, converters, model.base_model_prefix, own)
        if key not in own:
            key, converter = rename_source_key(f"{stored_name}.weight", [], [], model.base_model_prefix, own)
        if key not in own:
            continue  # transformers reports it
        name = key.rpartition(".")[0]
        module: nn.Module = model.get_submodule(name)
        if is_linear(type(module)) and converter is None:
            entries.append(_Entry(stored_name, name, module, tensors))
        elif is_quantized(tensors):
            raise ValueError(
                f"{stored_name} is quantised, and transformers makes it part of a {type(module).__name__}, not a "
                "linear layer of its own: give a checkpoint that leaves it plain, as it must experts and embeddings"
            )
    return entries


def _fits(entry: _Entry) -> bool:
    """Any other entry is left to transformers, which reports it."""
    names = {name for name, _ in entry.module.named_parameters()}
    return entry.tensors.keys() == names and entry.tensors["weight"].shape == entry.module.weight.shape


def _read_layer(
    entry: _Entry, description: Description, weights: WeightFormat | None, dtype: torch.dtype, place: Placement
) -> QuantizedLinear:
    if (scheme := description.scheme_of((entry.stored_name, entry.name))) is None:
        raise ValueError(
            f"{entry.stored_name} is quantised, though the quantization_config ignores it or has no target for it: "
            "correct config.json"
        )
    check_same_format(scheme.format, weights)
    outputs, inputs = matrix_of(entry.module).shape
    layer = StoredLayer(f"{entry.stored_name}.", entry.tensors, (outputs, inputs), place.work)
    plain = description.layout(layer, scheme)
    for name, tensor in layer.left.items():
        # AutoGPTQ gave a bias of zeros to the layers that have none.
        if name != "bias" or (entry.module.bias is None and tensor.any()):
            raise layer.fault(name, f"is no part of this layer, whose weights are {scheme}")
    return QuantizedLinear(plain, scheme, dtype).to(place.home)
