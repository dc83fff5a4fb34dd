"""`ds_ops.load` and `ds_ops.quantize`."""

import os
from typing import Any

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig

from ds_ops.inject.engine import make_engine, placement
from ds_ops.inject.named_model import causal_model_dtype
from ds_ops.inject.reporting import report
from ds_ops.inject.settings import check_settings, dtype_and_weights
from ds_ops.inject.tiers import transformers_models
from ds_ops.inject.wrapping import release
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.pretrained import open_model
from ds_ops.options import WeightFormat


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    weights: WeightFormat | None = None,
    **init_inference_settings: Any,
) -> Any:
    """An injected engine of a causal language model, from a plain or a quantised checkpoint.

    `weights` rounds a plain one to "fp8", "int8" or "int4", a layer at a time.
    """
    layers.check_format(weights)
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(
            f"load takes a model's name or folder, not a {type(name_or_folder).__name__}: "
            "give a loaded model to deepspeed.init_inference, and its engine to ds_ops.quantize"
        )
    name = os.fsdecode(name_or_folder)
    usual_dtype = causal_model_dtype(name, None)
    config = _config(init_inference_settings | {"dtype": dtype or usual_dtype})
    dtype, implied = dtype_and_weights(config)
    if implied and weights not in (None, implied):
        raise ValueError(f"dtype=torch.int8 means int8 weights, and weights is {weights!r}: leave out one of them")
    return make_engine(open_model(name, dtype, weights or implied, placement(config)), config)


def quantize(engine: Any, *, weights: WeightFormat | None = None) -> None:
    """Rounds the linear layers of an engine's model to "fp8", "int8" or "int4", in place and with no calibration."""
    layers.check_format(weights)
    if weights is None:
        raise ValueError("quantize was asked for nothing: give weights")
    report(engine)  # raises unless it runs on ds_ops
    [model] = transformers_models(engine)
    try:
        names = layers.plan_rounding(model, weights, model.dtype)
    except ValueError as error:
        raise ValueError(f"ds_ops cannot quantise this {type(model).__name__}: {error}") from None
    release(model)  # its decoder and graphs would keep the plain weights
    layers.round_layers(model, names, weights)
    layers.prepare_kernels(model, model.device, model.dtype)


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
