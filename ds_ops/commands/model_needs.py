"""What `python -m ds_ops build --for MODEL` compiles. It is slow to import.

The functions with which injection and a Batcher compile their kernels run here on a model without weights, and their
needs are noted. So there is no second list to keep up to date.
"""

import argparse
import math
from typing import Any

import torch
import transformers

from ds_ops import ops
from ds_ops.batching.adapters import read_adapter_flags
from ds_ops.batching.speculation.settings import read_drafting_flags
from ds_ops.commands.console import say
from ds_ops.fallback import quantized
from ds_ops.inject.attention import interface
from ds_ops.inject.attention.callers import callers, stated_head_size
from ds_ops.inject.named_model import causal_model_dtype, check_drafter
from ds_ops.inject.tiers import why_no_fused_forward
from ds_ops.jit.variants import speculation_variants
from ds_ops.loading import pretrained
from ds_ops.loading.cache_scales import choose_cache
from ds_ops.loading.decoder import read_decoder
from ds_ops.loading.eagle.config import is_eagle, read_config
from ds_ops.loading.families import GLIDE_DRAFTER, family_of
from ds_ops.loading.families.vision_language import VISION_LANGUAGE
from ds_ops.loading.inspection import stock_parts, unknown_part
from ds_ops.loading.kernels import groups_with_drafts, prepare_batching_kernels, prepare_kernels
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.description import method_of, read_description, stated
from ds_ops.loading.quantized.rounding import scheme_for
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored_experts import MXFP4
from ds_ops.loading.weights import matrix_of
from ds_ops.models.glide import GlideLlamaConfig, GlideLlamaForCausalLM
from ds_ops.ops.choice import Need, noting_needs
from ds_ops.ops.kernels import dtype_name
from ds_ops.options import CacheFormat, WeightFormat

_META = torch.device("meta")

_Matrices = set[tuple[Scheme, int]]  # quantised ones, each by its scheme and its number of inputs


def model_needs(arguments: argparse.Namespace, asked_dtype: str | None) -> list[Need]:
    """Those of `generate` and of `serve` on a GPU, with these flags."""
    name, drafter, drafting = arguments.model, arguments.drafter, read_drafting_flags(arguments)
    drafts, has_adapters = drafting.most if drafting else 0, bool(read_adapter_flags(arguments.adapter))
    on_gpu = dtype_name(pretrained.usual_dtype(pretrained.config(name), on_gpu=True))
    dtype = causal_model_dtype(name, asked_dtype or on_gpu)
    with noting_needs() as needs:
        _prepare_model(name, dtype, drafts, arguments.weights, arguments.cache, has_adapters)
        if drafter is not None:
            _prepare_drafter(drafter, dtype, drafts)
    return [*needs, lambda _: speculation_variants(dtype_name(dtype))] if drafting else needs


def _prepare_model(
    name: str,
    dtype: torch.dtype,
    drafts: int,
    weights: WeightFormat | None = None,
    cache: CacheFormat | None = None,
    has_adapters: bool = False,
) -> None:
    config = pretrained.config(name)
    settings, model = stated(config), _skeleton(name, config, dtype)
    linears, experts = _stored_matrices(model, settings) if settings else (set(), set())
    # A config does not say whether a checkpoint's writer has left some experts plain.
    changes = {"experts": False} if method_of(settings) == "mxfp4" else {}
    for scheme, _ in linears | experts:
        layers.check_same_format(scheme.format, weights)
    if weights and not (linears or experts):
        linears, experts = _rounded_matrices(model, weights, dtype)
        changes = {"experts": False}
    if linears or experts:
        ops.prepare_quantized(_META, dtype, _kinds(linears), _kinds(experts))

    family = GLIDE_DRAFTER if isinstance(model, GlideLlamaForCausalLM) else family_of(model)
    if settings and read_description(settings).has_cache_scales and family and family.has_plain_attention:
        cache = cache or "fp8"
    choose_cache(model, cache or "plain")
    body = family and family.body_of(model)
    not_fused = unknown_part(body, family, stock_parts(body)) if family else why_no_fused_forward(model)
    if family is None or not_fused:
        _prepare_attention_tier(name, model, dtype, not_fused)
        return
    prepare_kernels(body, family, _META, dtype, adapters=has_adapters, **changes)
    prepare_batching_kernels(read_decoder(body, family), drafts, has_adapters)


def _prepare_attention_tier(name: str, model: Any, dtype: torch.dtype, not_fused: str | None) -> None:
    if obstacle := interface.obstacle(model):
        raise ValueError(f"ds_ops cannot inject {name}. Fused tier: {not_fused}. Attention tier: {obstacle}")
    say(f"{name} gets only ds_ops' attention, and cannot be served, because {not_fused}")
    for head_size in filter(None, map(stated_head_size, callers(model))):
        ops.prepare(_META, dtype, head_size, is_fused=False)


def _prepare_drafter(name: str, dtype: torch.dtype, drafts: int) -> None:
    check_drafter(name)
    if not is_eagle(name, stored := pretrained.stored_config(name)):
        _prepare_model(name, dtype, drafts=1)
        return
    eagle = read_config(name, stored)  # its decoder is made of its weights, so there is none to read
    ops.prepare(_META, dtype, eagle.head_size)
    for group in groups_with_drafts(eagle.heads // eagle.kv_heads, drafts):
        ops.prepare_batching(_META, dtype, eagle.head_size, group, softcap=False, alibi=False, fp8_cache=False)


def _skeleton(name: str, config: Any, dtype: torch.dtype) -> Any:
    """The model's modules, in no memory. Whether a checkpoint has its towers changes no kernel."""
    has_towers = config.model_type in VISION_LANGUAGE
    auto_class = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    model: Any
    with pretrained.explained("configuration", name) as place, _META:
        if pretrained.is_glide(config):
            model = GlideLlamaForCausalLM(GlideLlamaConfig.from_pretrained(place)).to(dtype)
        else:
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype is torch.bool:  # GPT-Neo's window is read from such a mask, and changes no kernel
                setattr(module, key, torch.tensor(True).expand(buffer.shape))
    return model.eval()


def _stored_matrices(model: Any, settings: dict[str, Any]) -> tuple[_Matrices, _Matrices]:
    """Those of the linear layers and those of the experts, as a `quantization_config` describes them."""
    scheme_of, is_mxfp4 = read_description(settings).scheme_of, method_of(settings) == "mxfp4"
    linears = {
        (scheme, matrix_of(module).shape[1])
        for name, module in model.named_modules()
        if layers.is_linear(type(module)) and (scheme := scheme_of([name]))
    }
    experts = {
        (scheme, part.inputs)
        for name, shape in layers.plain_experts(model).items()
        for joined in (0, 1)
        for part in shape._replace(number=1).parts(joined)  # a layer's experts have one scheme
        if (scheme := MXFP4 if is_mxfp4 else scheme_of([f"{name}.{part.name}"]))
    }
    return linears, experts


def _rounded_matrices(model: Any, weights: WeightFormat, dtype: torch.dtype) -> tuple[_Matrices, _Matrices]:
    """The same for a plain model that is rounded as it loads."""
    widths = {matrix_of(model.get_submodule(name)).shape[1] for name in layers.roundable_layers(model, dtype)}
    experts = {
        (scheme_for(weights, math.gcd(shape.width, shape.inner_width)), inputs)
        for shape in layers.plain_experts(model).values()
        for inputs in (shape.width, shape.inner_width)
    }
    return {(scheme_for(weights, inputs), inputs) for inputs in widths}, experts


def _kinds(matrices: _Matrices) -> list[tuple[str, int]]:
    return sorted({(scheme.format, _kernel_group(scheme, inputs)) for scheme, inputs in matrices})


def _kernel_group(scheme: Scheme, inputs: int) -> int:
    """It need not be the scheme's own, so a row of zeros is packed to find it."""
    block, groups = scheme.block(1, inputs), None
    if scheme.has_order:  # any order that scatters the groups gives the same
        groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) // block[1]
    codes, scales = torch.zeros(1, inputs, dtype=torch.uint8), torch.ones(scheme.scales_shape(1, inputs))
    return quantized.pack(quantized.Codes(scheme.format, codes, scales, block, None, groups)).group
