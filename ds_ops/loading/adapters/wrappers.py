"""PEFT's wrappers around a model's linear layers, and which of their adapters the decoder computes."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ds_ops.loading.family import Family, part

CHANGED_IN_PLACE = ("scaling", "merged_adapters", "lora_variant", "_active_adapter")  # a wrapper's containers
MERGE_IT = "call the PeftModel's merge_and_unload(), or without one, merge() each wrapper and put its base_layer back"


def is_wrapper(module: nn.Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"


def unwrapped(module: Any) -> Any:
    return module.base_layer if is_wrapper(module) else module


def wrappers_in(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_wrapper(module)}


def without_wrappers(named: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Something of each of the model's modules or tensors, by the names that they would have with no adapters."""
    wrappers, plain = wrappers_in(model), {}
    for name, value in named.items():
        owner, _, rest = name.partition(".base_layer")
        if name not in wrappers and name.partition(".lora_")[0] not in wrappers:
            plain[owner + rest if owner in wrappers else name] = value
    return plain


def adaptable_paths(body: Any, family: Family) -> Iterator[list[list[str]]]:
    """For each layer, the modules of its mixer's input and output projections, and then those of a dense MLP's."""
    for index, layer in enumerate(part(body, family.layers)):
        inputs, output = family.mixer_paths(layer)
        projections = [inputs, (output,)]
        if family.mixture_of(layer) is None:
            projections += [family.mlp_input, (family.mlp_output,)]
        yield [[f"{family.layers}.{index}.{path}" for path in paths] for paths in projections]


def applied_names(wrapper: Any, names: Sequence[str] | None = None) -> list[str]:
    """Those of the names that it has an adapter for. By default, the adapters that its own forward adds."""
    if names is None:
        names = () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
    return [name for name in names if name in wrapper.lora_A]


def unknown_adapter(body: Any, family: Family, names: Sequence[str] | None = None) -> str | None:
    """Why the decoder cannot compute these of the model's adapters, or else the active ones. With the cure."""
    if not (wrappers := wrappers_in(body)):
        return None
    adaptable = {path for layer in adaptable_paths(body, family) for paths in layer for path in paths}
    for path, wrapper in wrappers.items():
        if path not in adaptable:
            return f"{path} has an adapter, and the decoder has them around mixers and in dense MLPs only: {MERGE_IT}"
        if getattr(wrapper.base_layer, "shard", None) is not None:
            return f"{path} is split over ranks, and its adapter is not: unload it, and give a Batcher its folder"
        if wrapper.merged and (wrapper.disable_adapters or names is not None):
            return f"the adapter {wrapper.merged_adapters[0]!r} is merged into the weights: call unmerge_adapter()"
        for name in applied_names(wrapper, names):
            if kind := _other_kind(wrapper, name):
                return f"the adapter {name!r} has {kind}, which the decoder does not compute: {MERGE_IT}"
    return None


def _other_kind(wrapper: Any, name: str) -> str | None:
    if (variant := wrapper.lora_variant.get(name)) is not None:
        return f"PEFT's {type(variant).__name__}"
    for linear in (wrapper.lora_A[name], wrapper.lora_B[name]):
        if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter:
            return "matrices that are no plain linear layers"
        if linear.bias is not None:
            return "lora_bias"
    dropout = type(wrapper.lora_dropout[name])
    return None if dropout in (nn.Dropout, nn.Identity) else f"a {dropout.__name__} in place of its dropout"
