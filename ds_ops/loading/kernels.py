"""Compiles a model's kernels in parallel, before its first calls would compile them one by one."""

from functools import partial
from typing import Any

import torch

from ds_ops import ops
from ds_ops.loading.adapters.wrappers import wrappers_in
from ds_ops.loading.family import Family, part
from ds_ops.loading.quantized.layers import quantized_experts, quantized_layers
from ds_ops.models.decoder import Decoder


def prepare_kernels(body: Any, family: Family, device: torch.device, dtype: torch.dtype, **changes: bool) -> None:
    """Those that the body's decoder will need, or would with `changes` to the keywords of `ops.prepare`."""
    layers = [layer for layer in part(body, family.layers) if family.delta_net_of(layer) is None]
    attention, is_latent = part(layers[0], family.attention), family.latent_pairs is not None
    features = {
        "softcap": part(layers[0], family.softcap) is not None,
        "alibi": family.alibi,
        "fp8_cache": hasattr(attention, "k_scale"),
        "experts": any(hasattr(each, "down_proj") for each in family.experts_of(body)),  # which quantised ones lack
        "adapters": bool(wrappers_in(body)),
        "delta": bool(family.delta_inputs),
        "latent": is_latent,
    } | changes
    for head_size in dict.fromkeys(part(layer, family.head_size) for layer in layers):
        ops.prepare(device, dtype, max(head_size, attention.v_head_dim) if is_latent else head_size, **features)


def prepare_quantized_kernels(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """The further ones that its quantised layers and experts need."""
    weights = [layer.quantized for layer in quantized_layers(model).values()]
    joined = [weight for experts in quantized_experts(model).values() for weight in experts.quantized]
    if weights or joined:
        kinds, expert_kinds = ({(weight.format, weight.group) for weight in each} for each in (weights, joined))
        ops.prepare_quantized(device, dtype, kinds, expert_kinds)


def prepare_batching_kernels(decoder: Decoder, drafts: int, has_adapters: bool = False) -> None:
    """The further ones of a `Batcher`, in whose rounds a sequence brings up to `drafts` beside its last token."""
    keeps = decoder.keeps
    prepare = partial(ops.prepare_batching, decoder.device, decoder.dtype, adapters=has_adapters)
    if keeps.rotary_size is not None:
        prepare(keeps.layers[0].head_size, 1, softcap=False, alibi=False, fp8_cache=False, latent=True)
    for (kv_heads, head_size), mixer in {each.keeps[:2]: each for each in decoder.attentions}.items():
        features = {"softcap": mixer.softcap is not None, "alibi": mixer.alibi_slopes is not None}
        for group in groups_with_drafts(mixer.heads // kv_heads, drafts):
            prepare(head_size, group, fp8_cache=keeps.scales is not None, **features)


def groups_with_drafts(group: int, drafts: int) -> list[int]:
    """To the decode kernel, a sequence with drafts is one with more query heads. Its tiles are powers of two."""
    rows = [group * tokens for tokens in range(drafts + 1, 0, -1)]
    return list({(count - 1).bit_length(): count for count in rows}.values())
