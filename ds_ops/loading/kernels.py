"""Compiles a model's kernels in parallel, before its first calls would compile them one by one."""

from typing import Any

import torch

from ds_ops import ops
from ds_ops.loading.adapters.wrappers import wrappers_in
from ds_ops.loading.family import Family, part


def prepare_kernels(
    body: Any, family: Family, device: torch.device, dtype: torch.dtype, fp8_cache: bool = False
) -> None:
    """Those that the body's decoder will need, or would with `fp8_cache`."""
    layers = [layer for layer in part(body, family.layers) if family.delta_net_of(layer) is None]
    attention, is_latent = part(layers[0], family.attention), family.latent_pairs is not None
    features = {
        "softcap": part(layers[0], family.softcap) is not None,
        "alibi": family.alibi,
        "fp8_cache": fp8_cache or hasattr(attention, "k_scale"),
        "experts": any(hasattr(each, "down_proj") for each in family.experts_of(body)),  # which quantised ones lack
        "adapters": bool(wrappers_in(body)),
        "delta": bool(family.delta_inputs),
        "latent": is_latent,
    }
    for head_size in dict.fromkeys(part(layer, family.head_size) for layer in layers):
        ops.prepare(device, dtype, max(head_size, attention.v_head_dim) if is_latent else head_size, **features)
