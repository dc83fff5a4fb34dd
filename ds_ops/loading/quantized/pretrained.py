"""Loads a causal language model from a quantised checkpoint, or rounds a plain one on the way."""

from typing import Any

import torch

from ds_ops.loading import pretrained
from ds_ops.loading.checkpoint.reader import read_model
from ds_ops.loading.quantized.description import read_description, stated
from ds_ops.loading.quantized.layers import Placement
from ds_ops.options import WeightFormat


def open_model(name: str, dtype: torch.dtype, weights: WeightFormat | None, place: Placement) -> Any:
    """Only its quantised layers leave the host. A plain checkpoint that stays plain is left to transformers."""
    config = pretrained.config(name)
    if not (settings := stated(config)) and not weights:
        return pretrained.model(name, dtype)
    try:
        description = read_description(settings) if settings else None  # before any weights are fetched
        auto_class = pretrained.auto_class(name, config)
        with torch.device("meta"):
            skeleton = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
        model = read_model(skeleton, pretrained.files_of_weights(name), description, weights, dtype, place)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot load the weights of {name}: {error}") from error.__cause__
    model.name_or_path = model.config.name_or_path = name
    model.generation_config = pretrained.generation_config(name) or model.generation_config
    return model
