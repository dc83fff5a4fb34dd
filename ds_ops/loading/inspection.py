"""Finds what in a model would make the decoder's result differ from the model's own."""

import copy
from typing import Any

import torch
from torch import nn

from ds_ops.loading.adapters.wrappers import MERGE_IT, unknown_adapter, without_wrappers
from ds_ops.loading.family import Family, part
from ds_ops.loading.patches import interception, is_stock, patched_code
from ds_ops.loading.precision import kept_in_float32
from ds_ops.loading.quantized.experts import QuantizedExperts
from ds_ops.loading.quantized.layers import is_linear
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.rope import is_stock_table
from ds_ops.loading.weights import JOINED
from ds_ops.ops import DTYPES
from ds_ops.torch_compat import global_forward_hooks, global_forward_pre_hooks

_PLAIN_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_PLAIN_EXPERTS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")
OWN_ATTENTION = "ds_ops"  # how the attention tier's names in transformers' interface begin


def parts(model: nn.Module) -> dict[str, type]:
    """The class of each module and parameter, by name."""
    named = [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]
    return {name: type(value) for name, value in named}


def stock_parts(model: Any) -> dict[str, type]:
    """The `parts` of the model as transformers builds it from its config."""
    with torch.device("meta"):
        return parts(type(model)(copy.deepcopy(model.config)))


def unknown_part(model: Any, family: Family, stock: dict[str, type]) -> str | None:
    """Names a part or a setting that the decoder does not compute, with the cure."""
    return (
        _unknown_setting(model, family)
        or _replaced_part(model, stock)
        or unknown_adapter(model, family)
        or part(model, family.obstacle)
        or _unknown_layer(model, family)
        or _unknown_experts(model, family)
        or _patched_part(model)
    )


def unfit_state(model: nn.Module) -> str | None:
    """Names what keeps the decoder from a model whose parts it knows, with the cure."""
    if global_forward_hooks or global_forward_pre_hooks:
        return "a forward hook is registered for all modules: remove it"
    for module in model.modules():
        if module.training and _has_dropout(module):
            return "the model is in training mode, with dropout: call model.eval()"
    exact = kept_in_float32(model, torch.bfloat16)  # such as GLM-4.5's routers
    own = next(model.parameters()).dtype
    named = dict(model.named_parameters())
    base = set(without_wrappers(named, model).values())  # an adapter is copied if it has another dtype
    kinds = {
        (own if each not in base or (name in exact and each.dtype is torch.float32) else each.dtype, each.device)
        for name, each in named.items()
    }
    if len(kinds) > 1 or any(dtype not in DTYPES or device.type == "meta" for dtype, device in kinds):
        found = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        return f"the weights are {found}: give them all one device, and one of float16, bfloat16 and float32"
    return None


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    names = "attention_dropout", "activation_dropout", "hidden_dropout", "residual_dropout", "embedding_dropout"
    return any(map(vars(module).get, (*names, "dropout", "layerdrop", "jitter_noise")))


def _unknown_setting(model: Any, family: Family) -> str | None:
    config, layers = model.config, part(model, family.layers)
    if getattr(config, "add_cross_attention", False):
        return "config.add_cross_attention is set, and the decoder has no cross-attention: use a model without it"
    if not getattr(config, "is_causal", True):
        return "config.is_causal is False, and the decoder is causal: leave it unset"
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):  # the last comes as masks
        return "config.use_bidirectional_attention is set, and the decoder is causal: leave it unset"
    implementation = config._attn_implementation.removeprefix("paged|")  # the same arithmetic on another cache
    if implementation not in _PLAIN_ATTENTION and not implementation.startswith(OWN_ATTENTION):
        return f"attn_implementation is {implementation!r}, which may compute anything: choose 'sdpa'"
    if (count := part(config, family.layer_count)) != len(layers):
        return f"config.{family.layer_count} is {count} for {len(layers)} layers: make them agree"
    if (types := part(config, family.layer_types)) is not None and len(types) < count:
        return f"config.{family.layer_types} has {len(types)} entries for {count} layers: make them agree"
    return None


def _replaced_part(model: Any, stock: dict[str, type]) -> str | None:
    found = without_wrappers(parts(model), model)
    quantized = [name for name, kind in found.items() if kind in (QuantizedLinear, QuantizedExperts)]
    for name in quantized:
        is_layer = found[name] is QuantizedLinear
        replaced = [name, *(f"{name}.{ending}" for ending in (("weight",) if is_layer else JOINED))]
        if is_linear(stock.get(name, object)) if is_layer else stock.keys() >= set(replaced):
            found |= {each: stock[each] for each in replaced}
    for name in found | stock:
        if found.get(name) is stock.get(name):
            continue
        kind = _class_name(found.get(name))
        if kind.startswith("peft."):
            return f"{name} is {kind}, a wrapper that stays even after its adapter is merged or deleted: {MERGE_IT}"
        if not quantized and (getattr(model.config, "quantization_config", None) or "quantiz" in kind):
            return (
                f"the model is quantised by another package ({name} is {kind}): open an fp8, compressed-tensors, AWQ, "
                "GPTQ or MXFP4 checkpoint with ds_ops.load, or pass dequantize=True to a config that has it"
            )
        return f"{name} is {kind} where transformers has {_class_name(stock.get(name))}: put the stock part back"
    return None


def _unknown_layer(model: nn.Module, family: Family) -> str | None:
    """Checks the modules themselves, since they copied their settings from the config when they were built."""
    for path in (family.embedding, family.position_table):
        if path and part(model, path).max_norm is not None:
            return f"{path}.max_norm is set, and the decoder does not rescale embeddings: leave it None"
    for index, layer in enumerate(part(model, family.layers)):
        place, settings = f"{family.layers}.{index}", vars(family.mixer_of(layer))
        if (stated := settings.get("layer_idx", settings.get("layer_id"))) != index:
            return f"{place} has layer_idx {stated}: number the layers in order"
        if not settings.get("is_causal", True):
            return f"{place}.{family.attention}.is_causal is False, and the decoder is causal: leave it True"
        if settings.get("slow_but_exact") and settings["pretraining_tp"] > 1:
            return "config.slow_but_exact is set, under which transformers leaves out two biases: load it without"
        if family.alibi and settings.get("beta", 1) != 1:
            return f"{place}.{family.attention}.beta scales ALiBi, and the decoder does not: leave it 1"
    if family.sine_table:
        for name, table in model.named_buffers():
            if name.endswith(family.sine_table.rpartition(".")[2]) and not is_stock_table(table):
                return (
                    f"{name} holds other angles than a loaded model's: leave it unedited, "
                    "and give from_config no half-precision dtype, in which it rounds the frequencies"
                )
    return None


def _unknown_experts(model: Any, family: Family) -> str | None:
    for experts in family.experts_of(model):
        if isinstance(experts, QuantizedExperts):
            continue
        if (implementation := model.get_experts_implementation()[""]) not in _PLAIN_EXPERTS:
            return f"experts_implementation is {implementation!r}, which may compute anything: choose 'grouped_mm'"
        if not is_stock(experts._apply_gate):
            return f"_apply_gate, which {type(experts).__name__} calls, is not the stock one: remove the patch"
    return None


def _patched_part(model: nn.Module) -> str | None:
    # The base model itself is left out: its hooks run around the decoder, and its `forward` is ours.
    found = (interception(name, module) for name, module in model.named_modules() if module is not model)
    return patched_code(model) or next(filter(None, found), None)


def _class_name(kind: type | None) -> str:
    return "nothing" if kind is None else f"{kind.__module__}.{kind.__qualname__}"
