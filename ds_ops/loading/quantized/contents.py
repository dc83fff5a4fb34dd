"""Takes the quantised layers out of a checkpoint's tensors, or rounds its plain ones, a layer at a time.

Each leaves a placeholder that takes no memory, so that transformers can load the rest as a plain model's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ds_ops.fallback.quantized import Codes
from ds_ops.loading.cache_scales import Scale, take_cache_scales
from ds_ops.loading.quantized.description import Description
from ds_ops.loading.quantized.experts import QuantizedExperts
from ds_ops.loading.quantized.layers import (
    Placement,
    check_same_format,
    is_linear,
    part_of,
    plain_experts,
    plan_rounding,
    rounded_experts,
    rounded_layer,
)
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.quantized.scheme import MARKS, Scheme, undescribed
from ds_ops.loading.quantized.stored import StoredLayer
from ds_ops.loading.quantized.stored_experts import MXFP4, MXFP4_NAMES, ExpertsShape, Part, StoredExperts
from ds_ops.loading.weights import JOINED, matrix_of, named_tensors
from ds_ops.options import WeightFormat


class Contents(NamedTuple):
    tensors: dict[str, Tensor]  # by the checkpoint's names
    layers: dict[str, QuantizedLinear | QuantizedExperts]  # by the model's, and without their biases
    cache_scales: list[tuple[Scale, Scale]] | None


class _Entry(NamedTuple):
    """What a checkpoint holds for one of the model's linear layers, or for one layer's experts but for their biases."""

    stored_name: str
    name: str
    module: Any
    tensors: dict[str, Tensor]
    experts: ExpertsShape | None = None

    @property
    def matrices(self) -> dict[str, Tensor]:
        """The module's own, by name."""
        return {name: getattr(self.module, name) for name in (JOINED if self.experts else ("weight",))}


def is_quantized(tensors: dict[str, Tensor]) -> bool:
    """Of a checkpoint's tensors, or one layer's."""
    endings = ((name.rpartition(".")[2], tensor) for name, tensor in tensors.items())
    return any(
        ending in (*MARKS, *MXFP4_NAMES) or (ending == "weight" and tensor.itemsize == 1) for ending, tensor in endings
    )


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
    for entry in sorted(chosen, key=lambda entry: -sum(map(Tensor.numel, entry.matrices.values()))):
        if entry.experts and description is not None:
            contents.layers[entry.name] = _read_experts(entry, entry.experts, description, weights, dtype, place)
        elif entry.experts and weights and (parts := _plain_parts(entry, entry.experts)):
            contents.layers[entry.name] = rounded_experts(
                entry.stored_name, entry.experts, parts, weights, dtype, place
            )
        elif description is not None:
            contents.layers[entry.name] = _read_layer(entry, description, weights, dtype, place)
        elif weights:
            matrix = entry.tensors["weight"].t() if isinstance(entry.module, Conv1D) else entry.tensors["weight"]
            contents.layers[entry.name] = rounded_layer(entry.stored_name, matrix, weights, dtype, place)
        for ending in entry.tensors:
            if entry.experts or ending != "bias" or entry.module.bias is None:
                del contents.tensors[f"{entry.stored_name}.{ending}"]
        for ending, own in entry.matrices.items():
            placeholder = torch.zeros((), dtype=dtype, device="cpu").expand(own.shape)
            contents.tensors[f"{entry.stored_name}.{ending}"] = placeholder
    return contents


def _has_marks(saved: dict[str, Tensor], model: nn.Module) -> bool:
    """Whether a checkpoint seems quantised. Some plain models have tensors of such names themselves."""
    return is_quantized(saved) and not is_quantized(named_tensors(model))


def _entries(model: Any, saved: dict[str, Tensor]) -> list[_Entry]:
    by_module: dict[str, dict[str, Tensor]] = {}
    experts = plain_experts(model)
    for key in sorted(saved):
        stored_name, _, ending = key.rpartition(".")
        if experts and ".experts." in key:
            block, _, ending = key.partition(".experts.")
            stored_name = f"{block}.experts"
        if not (experts and ending.endswith("_proj_bias")):
            by_module.setdefault(stored_name, {})[ending] = saved[key]
    transforms, own, entries = get_model_conversion_mapping(model), named_tensors(model), []
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for stored_name, tensors in by_module.items():
        if experts and stored_name.endswith(".experts"):
            key, _ = rename_source_key(f"{stored_name}.{JOINED[0]}", renamings, [], model.base_model_prefix, own)
            if (name := key.rpartition(".")[0]) in experts:
                entries.append(_Entry(stored_name, name, model.get_submodule(name), tensors, experts[name]))
            continue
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
                "linear layer of its own: give a checkpoint that leaves it plain, as it must embeddings, "
                "routers, and the experts of a family that is not fused"
            )
    return entries


def _fits(entry: _Entry) -> bool:
    """Any other entry is left to transformers, which reports it."""
    if entry.experts:
        return _plain_parts(entry, entry.experts) is not None
    names = {name for name, _ in entry.module.named_parameters()}
    return entry.tensors.keys() == names and entry.tensors["weight"].shape == entry.module.weight.shape


def _plain_parts(entry: _Entry, shape: ExpertsShape) -> Callable[[Part], Tensor] | None:
    """Finds the matrices of plain experts, which are stored joined or one by one."""
    found = {name: tensor.shape for name, tensor in entry.tensors.items()}
    if found == {name: own.shape for name, own in entry.matrices.items()}:
        joined = [entry.tensors[name] for name in JOINED]
        return partial(part_of, [each.mT for each in joined] if entry.module.is_transposed else joined)
    if found == {f"{part.name}.weight": part.shape for joined in (0, 1) for part in shape.parts(joined)}:
        return lambda part: entry.tensors[f"{part.name}.weight"]
    return None


def _scheme(names: tuple[str, str], description: Description, weights: WeightFormat | None) -> Scheme:
    """Of a quantised layer, by its names in the checkpoint and in the model."""
    if (scheme := description.scheme_of(names)) is None:
        raise ValueError(
            f"{names[0]} is quantised, though the quantization_config ignores it or has no target for it: "
            "correct config.json"
        )
    check_same_format(scheme.format, weights)
    return scheme


def _read_experts(
    entry: _Entry,
    shape: ExpertsShape,
    description: Description,
    weights: WeightFormat | None,
    dtype: torch.dtype,
    place: Placement,
) -> QuantizedExperts:
    # Other families' rows lie otherwise than gpt-oss's, and no checkpoint of theirs has these names.
    is_mxfp4 = not entry.module.is_concatenated and not entry.tensors.keys().isdisjoint(MXFP4_NAMES)
    if is_mxfp4:
        check_same_format(MXFP4.format, weights)
    stored = StoredExperts(f"{entry.stored_name}.", entry.tensors, shape, place.work)
    stored.check_names(is_mxfp4)

    def read(part: Part) -> tuple[Codes, Scheme]:
        names = f"{entry.stored_name}.{part.name}", f"{entry.name}.{part.name}"
        scheme = MXFP4 if is_mxfp4 else _scheme(names, description, weights)
        return stored.read(part, description.layout, scheme), scheme

    return QuantizedExperts(shape, read, dtype, place.work).to(place.home)


def _read_layer(
    entry: _Entry, description: Description, weights: WeightFormat | None, dtype: torch.dtype, place: Placement
) -> QuantizedLinear:
    scheme = _scheme((entry.stored_name, entry.name), description, weights)
    outputs, inputs = matrix_of(entry.module).shape
    layer = StoredLayer(f"{entry.stored_name}.", entry.tensors, (outputs, inputs), place.work)
    plain = description.layout(layer, scheme)
    layer.check_all_taken(scheme, has_bias=entry.module.bias is not None)
    return QuantizedLinear(plain, scheme, dtype).to(place.home)
