"""A model's quantised layers: which ones are rounded, and how they take the place of plain ones."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from deepspeed.module_inject.layers import TensorParallel_Layer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_ops.fallback.quantized import Codes
from ds_ops.loading.adapters.wrappers import is_wrapper, without_wrappers
from ds_ops.loading.cache_scales import cache_strategy, choose_cache
from ds_ops.loading.families import family_of
from ds_ops.loading.patches import interception
from ds_ops.loading.precision import float32_patterns
from ds_ops.loading.quantized.description import write_description
from ds_ops.loading.quantized.experts import QuantizedExperts
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.quantized.rounding import rounded, scheme_for
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored_experts import ExpertsShape, Part
from ds_ops.loading.weights import JOINED, joined_matrices, matrix_of, read_shard
from ds_ops.options import CacheFormat, CodeFormat, WeightFormat

_logger = logging.getLogger("ds_ops")
_ROUTERS = ("gate", "router", "shared_expert_gate")  # tiny, and a small error in one chooses another expert


class Placement(NamedTuple):
    """A layer is rounded and packed on one device. It is kept on another if each rank will want only a share."""

    work: torch.device
    home: torch.device


def check_format(weights: Any) -> None:
    if weights not in (None, *get_args(WeightFormat)):
        raise ValueError(f"weights is {weights!r}: give 'fp8', 'int8' or 'int4'")


def is_linear(kind: type) -> bool:
    """Whether modules of this class are known to compute a product and a bias, and nothing else."""
    if issubclass(kind, nn.Linear):
        return kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
    return kind is Conv1D or issubclass(kind, TensorParallel_Layer)


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def quantized_experts(model: nn.Module) -> dict[str, QuantizedExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedExperts)}


def plain_experts(model: Any) -> dict[str, ExpertsShape]:
    """Those that ds_ops can hold quantised: transformers' own, in a family of the fused tier."""
    if (family := family_of(model)) is None or family.mixture is None:
        return {}
    experts = set(family.experts_of(family.body_of(model)))
    return {
        name: ExpertsShape.of(module, family.mixture.stored_names)
        for name, module in model.named_modules()
        if module in experts and type(module).__module__ == type(model.base_model).__module__
    }


def roundable_layers(model: Any, dtype: torch.dtype) -> list[str]:
    """The plain linear layers of the model's blocks. Its heads, and what it keeps in float32, are left out."""
    blocks = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    exact, family = float32_patterns(model, dtype), family_of(model)
    unrounded = tuple(f".{ending}" for ending in (*_ROUTERS, *(family.unrounded if family else ())))
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # Torch's own attention hands its layers' weights to a function, and never calls them.
    bypassed = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    paths = {module: name for name, module in model.named_modules()}
    return [
        paths[module]
        for name, module in without_wrappers(dict(model.named_modules()), model).items()
        if is_linear(type(module)) and module not in bypassed and uses[id(module.weight)] == 1
        if name.startswith(blocks) and not name.endswith(unrounded)
        if not any(pattern.search(f"{name}.weight") for pattern in exact)
    ]


def check_same_format(found: CodeFormat, asked: WeightFormat | None) -> None:
    if asked not in (None, found):
        raise ValueError(
            f"its weights are {found} already, and would be rounded twice: make {asked} of the plain model"
        )


def plan_rounding(model: Any, weights: WeightFormat, dtype: torch.dtype, is_loaded: bool = True) -> list[str]:
    """The layers and experts to round: none, if they have that format already. It raises if they cannot all be."""
    if getattr(model, "is_quantized", False):
        raise ValueError("transformers has quantised it already: open the checkpoint with ds_ops.load")
    present = [layer.scheme for layer in quantized_layers(model).values()]
    present += [scheme for experts in quantized_experts(model).values() for scheme in experts.schemes]
    if present:
        for scheme in present:
            check_same_format(scheme.format, weights)
        return []
    for name, module in model.named_modules():
        if type(module).__module__.startswith("peft.") and (not is_wrapper(module) or module.merged):
            raise ValueError(
                f"{name} is a PEFT wrapper of other than an unmerged LoRA linear: call merge_and_unload() first"
            )
    experts = plain_experts(model)
    if not (names := [*experts, *roundable_layers(model, dtype)]):
        raise ValueError("its blocks have no linear layer that ds_ops can round: leave it plain")
    for name in names:
        module = model.get_submodule(name)
        if obstacle := interception(name, module):
            raise ValueError(obstacle)
        for ending in JOINED if name in experts else ("weight",):
            if is_loaded and not (weight := getattr(module, ending)).is_meta:
                _check_finite(f"{name}.{ending}", torch.stack(torch.aminmax(weight.detach())))
    if not experts:
        _warn_of_experts(model)
    return names


def rounded_layer(
    name: str, matrix: Tensor, weights: WeightFormat, dtype: torch.dtype, place: Placement
) -> QuantizedLinear:
    """Of a layer's matrix [outputs, inputs], without its bias."""
    scheme = scheme_for(weights, matrix.shape[1])
    plain = rounded(matrix, scheme, place.work)
    _check_finite(f"{name}.weight", plain.scales)
    return QuantizedLinear(plain, scheme, dtype).to(place.home)


def rounded_experts(
    name: str,
    shape: ExpertsShape,
    matrix: Callable[[Part], Tensor],
    weights: WeightFormat,
    dtype: torch.dtype,
    place: Placement,
) -> QuantizedExperts:
    """Of the experts whose parts `matrix` gives, without their biases."""
    scheme = scheme_for(weights, math.gcd(shape.width, shape.inner_width))  # the kernels take one group for all

    def read(part: Part) -> tuple[Codes, Scheme]:
        plain = rounded(matrix(part), scheme, place.work)
        _check_finite(f"{name}.{part.name}", plain.scales)
        return plain, scheme

    return QuantizedExperts(shape, read, dtype, place.work).to(place.home)


def part_of(joined: list[Tensor], part: Part) -> Tensor:
    """Of `joined_matrices`."""
    return joined[part.joined][part.expert, part.rows]


def round_layers(model: Any, names: list[str], weights: WeightFormat, place: Placement | None = None) -> None:
    """One at a time, so that each plain weight is freed before the next is rounded. By default they stay in place."""
    experts = plain_experts(model)
    try:
        for name in names:
            put_layer(model, name, _rounded(name, model.get_submodule(name), experts.get(name), weights, place))
    finally:  # even after a lack of memory, the config tells which layers were rounded
        describe(model)


def _rounded(
    name: str, old: Any, shape: ExpertsShape | None, weights: WeightFormat, place: Placement | None
) -> QuantizedLinear | QuantizedExperts:
    matrices = [matrix_of(old)] if shape is None else joined_matrices(old)
    dtype, device = matrices[0].dtype, matrices[0].device
    place = place or Placement(device, device)
    if shape is not None:
        return rounded_experts(name, shape, partial(part_of, matrices), weights, dtype, place)
    layer = rounded_layer(name, matrices[0], weights, dtype, place)
    layer.shard = read_shard(old)
    return layer


def _warn_of_experts(model: nn.Module) -> None:
    if experts := [name for name, weight in model.named_parameters() if weight.dim() == 3 and "experts" in name]:
        _logger.warning("ds_ops rounds the experts of fused families only, so %s and its kin stay plain", experts[0])


def put_layer(model: nn.Module, name: str, layer: QuantizedLinear | QuantizedExperts) -> None:
    """The layer takes the place and the bias of the plain one."""
    old: Any = model.get_submodule(name)
    if isinstance(layer, QuantizedExperts):
        layer.inherit(old)
    else:
        layer.bias = old.bias
    model.set_submodule(name, layer.train(old.training))


def describe(model: Any) -> None:
    """Makes the config say how the model is quantised now, so that `save_pretrained` writes compressed-tensors."""
    kinds = nn.Linear, Conv1D, TensorParallel_Layer, QuantizedLinear
    modules = without_wrappers(dict(model.named_modules()), model)
    schemes = {name: vars(each).get("scheme") for name, each in modules.items() if isinstance(each, kinds)}
    for name, experts in quantized_experts(model).items():
        # A checkpoint may have another name for `mlp`, and other engines take a router for a linear layer.
        block = "re:" + re.sub(r"mlp\\\.$", r"\\w+\\.", re.escape(name.removesuffix("experts")))
        *first, last = (rf"{block}experts\.\d+\.{kind}$" for kind in experts.shape.kinds)
        schemes |= dict.fromkeys(first, experts.schemes[0]) | {last: experts.schemes[1]}
        schemes[r"re:.*\.(gate|router)$"] = None
    forget_description(model.config)
    if (strategy := cache_strategy(model)) or any(schemes.values()):
        model.config.quantization_config = write_description(schemes, strategy)


def set_cache(model: Any, cache: CacheFormat | None) -> None:
    if cache:
        choose_cache(model, cache)
        if not getattr(model, "is_quantized", False):  # then the description is another package's
            describe(model)


def forget_description(config: Any) -> None:
    for each in (config, getattr(config, "text_config", None) or config):
        vars(each).pop("quantization_config", None)


def _check_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity: load the model again, in a dtype that holds its weights")
