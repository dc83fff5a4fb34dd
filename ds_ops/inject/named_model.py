"""How the commands and the server get an engine for the model that a user names. It is slow to import."""

import logging
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers
from deepspeed.inference.config import DeepSpeedInferenceConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ds_ops import inject
from ds_ops.inject.engine import placement
from ds_ops.loading import pretrained
from ds_ops.loading.eagle.checkpoint import holds_eagle
from ds_ops.loading.eagle.config import is_eagle, read_config
from ds_ops.loading.quantized.description import METHODS, method_of, read_description, stated
from ds_ops.loading.quantized.layers import set_cache
from ds_ops.loading.quantized.pretrained import open_model
from ds_ops.ops import DTYPES
from ds_ops.options import CacheFormat, WeightFormat

_logger = logging.getLogger("ds_ops")


def causal_model_dtype(name: str, asked: str | None) -> torch.dtype:
    """The dtype to load it in. Any other kind of model is refused here, before its weights are fetched."""
    config = pretrained.config(name)
    if config.is_encoder_decoder:  # transformers would load its decoder alone
        raise ValueError(f"{name} is an encoder-decoder model: give a causal language model")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True):
        raise ValueError(f"{name} is an encoder, which only fills in masks: give a causal language model")
    return getattr(torch, asked) if asked else pretrained.usual_dtype(config, torch.cuda.is_available())


def causal_model(
    name: str,
    dtype: torch.dtype,
    weights: WeightFormat | None = None,
    cache: CacheFormat | None = None,
    **settings: Any,
) -> Any:
    """For `injected` with the same settings."""
    config = pretrained.config(name)
    if not weights and _is_left_to_transformers(config):
        model = pretrained.model(name, dtype)
    else:
        try:
            model = open_model(name, dtype, weights, placement(DeepSpeedInferenceConfig(**settings)))
        except ValueError as refusal:
            if weights or not (_has_other_scheme(config) or _may_have_quantized_experts(config)):
                raise
            try:
                model = pretrained.model(name, dtype)
            except ValueError as error:
                raise ValueError(f"{refusal}\ntransformers fails too: {error}") from error
            _logger.warning("ds_ops leaves the weights to transformers, which is slower, because %s", refusal)
    set_cache(model, cache)
    return model


def check_drafter(name: str) -> None:
    """Refuses what its config alone shows to be no drafter, so that nobody waits for the target to load first."""
    stored = pretrained.stored_config(name)
    if is_eagle(name, stored):
        read_config(name, stored)
    else:
        causal_model_dtype(name, None)


def drafter_model(name: str, dtype: torch.dtype) -> Any:
    """An `assistant_model`. For an EAGLE drafter that is the name itself, since it is built for its target."""
    check_drafter(name)
    if holds_eagle(name):
        return name
    return causal_model(name, dtype) if stated(pretrained.config(name)) else pretrained.drafter(name, dtype)


def save_quantized(name: str, asked_dtype: str | None, weights: WeightFormat, folder: Path) -> None:
    """With its tokenizer, if it has one. A GPU only rounds, so the model need not fit it."""
    dtype = causal_model_dtype(name, asked_dtype)
    if not asked_dtype and (own := pretrained.config(name).dtype) in DTYPES:
        dtype = own
    if pretrained.has_tokenizer(name):
        pretrained.tokenizer(name).save_pretrained(folder)
    place = placement(DeepSpeedInferenceConfig())._replace(home=torch.device("cpu"))
    open_model(name, dtype, weights, place).save_pretrained(folder)


def injected(model: Any, dtype: torch.dtype, **settings: Any) -> Any:
    inject.install()
    return deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True, **settings)


def _is_left_to_transformers(config: Any) -> bool:
    """Whether it is plain, or has a method that only transformers reads."""
    return not (settings := stated(config)) or method_of(settings) in AUTO_QUANTIZER_MAPPING.keys() - METHODS.keys()


def _has_other_scheme(config: Any) -> bool:
    """Whether its method is one that ds_ops reads, but not with these settings, as for 3-bit GPTQ."""
    try:
        read_description(stated(config))
    except ValueError:
        return method_of(stated(config)) in METHODS.keys() - {"fp8"}  # transformers takes any such codes for e4m3
    return False


def _may_have_quantized_experts(config: Any) -> bool:
    """transformers reads some that ds_ops refuses. A config does not tell them from plain ones."""
    has_experts = any(value for key, value in vars(config.get_text_config()).items() if key.endswith("_experts"))
    return has_experts and method_of(stated(config)) in METHODS
