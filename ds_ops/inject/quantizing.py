"""`ds_ops.load` and `ds_ops.quantize`."""

import os
from typing import Any

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig

from ds_ops.inject.engine import make_engine, placement
from ds_ops.inject.named_model import causal_model_dtype
from ds_ops.inject.paths import settings_in
from ds_ops.inject.reporting import report
from ds_ops.inject.settings import check_settings, dtype_and_weights
from ds_ops.inject.tiers import transformers_models
from ds_ops.inject.wrapping import release
from ds_ops.loading.cache_scales import check_cache_format, check_has_fp8_cache
from ds_ops.loading.families import family_of
from ds_ops.loading.kernels import prepare_kernels, prepare_quantized_kernels
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.pretrained import open_model
from ds_ops.options import CacheFormat, WeightFormat


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    weights: WeightFormat | None = None,
    cache: CacheFormat | None = None,
    **init_inference_settings: Any,
) -> Any:
    """An injected engine of a causal language model, from a plain or a quantised checkpoint.

    `weights` rounds a plain one to "fp8", "int8" or "int4", a layer at a time. `cache` is "fp8" or "plain", and by
    default what the checkpoint asks for.
    """
    layers.check_format(weights)
    check_cache_format(cache)
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(
            f"load takes a model's name or folder, not a {type(name_or_folder).__name__}: "
            "give a loaded model to deepspeed.init_inference, and its engine to ds_ops.quantize"
        )
    name = os.fsdecode(name_or_folder)
    settings = _joined_with_config(init_inference_settings | ({"dtype": dtype} if dtype else {}))
    config = _config({"dtype": causal_model_dtype(name, None)} | settings)
    dtype, implied = dtype_and_weights(config)
    if implied and weights not in (None, implied):
        raise ValueError(f"dtype=torch.int8 means int8 weights, and weights is {weights!r}: leave out one of them")
    model = open_model(name, dtype, weights or implied, placement(config))
    layers.set_cache(model, cache)
    return make_engine(model, config)


def quantize(engine: Any, *, weights: WeightFormat | None = None, cache: CacheFormat | None = None) -> None:
    """Rounds the linear layers of an engine's model to "fp8", "int8" or "int4", in place and with no calibration.

    `cache` makes its KV cache "fp8" or "plain".
    """
    layers.check_format(weights)
    check_cache_format(cache)
    if weights is None and cache is None:
        raise ValueError("quantize was asked for nothing: give weights or cache")
    found = report(engine)  # raises unless it runs on ds_ops
    if cache == "fp8" and found.tier != "fused":
        raise ValueError(f"only the fused tier has an FP8 cache: leave out cache\n{found}")
    [model] = transformers_models(engine)
    try:
        names = layers.plan_rounding(model, weights, model.dtype) if weights else []
    except ValueError as error:
        raise ValueError(f"ds_ops cannot quantise this {type(model).__name__}: {error}") from None
    if cache == "fp8" and (family := family_of(model)):  # it raises where the kernels are demanded and cannot run
        check_has_fp8_cache(family)
        prepare_kernels(family.body_of(model), family, model.device, model.dtype, fp8_cache=True)
    release(model)  # its decoder and graphs would keep the plain weights
    layers.set_cache(model, cache)
    if weights:
        layers.round_layers(model, names, weights)
        prepare_quantized_kernels(model, model.device, model.dtype)


def _joined_with_config(settings: dict[str, Any]) -> dict[str, Any]:
    """As for `init_inference`, `config` is a dict or a file of further settings."""
    if (further := settings_in(settings.pop("config", None))) is None:
        return settings
    if not isinstance(further, dict):
        raise ValueError(f"config is a {type(further).__name__}: give a dict or a JSON file of DeepSpeed's settings")
    for name in further.keys() & settings.keys():
        if further[name] != settings[name]:
            raise ValueError(f"{name} is {settings[name]!r}, and {further[name]!r} in config: leave out one of them")
    return further | settings


def _config(settings: dict[str, Any]) -> DeepSpeedInferenceConfig:
    if not settings.keys() & {"replace_with_kernel_inject", "kernel_inject"}:
        settings = settings | {"replace_with_kernel_inject": True}
    if given := settings.keys() & {"checkpoint", "base_dir"}:
        raise ValueError(f"load reads the checkpoint that it is named: leave out {' and '.join(sorted(given))}")
    config = DeepSpeedInferenceConfig(**settings)
    if not config.replace_with_kernel_inject:
        raise ValueError("load always injects ds_ops: leave out replace_with_kernel_inject")
    check_settings(config)
    return config
