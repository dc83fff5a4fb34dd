"""Loads a causal language model from a quantised checkpoint, or rounds a plain one on the way."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from ds_ops.loading import pretrained
from ds_ops.loading.checkpoint.files import PRETRAINED_NAMES, read_json, weight_files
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
        with torch.device("meta"):
            skeleton = pretrained.auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
        model = read_model(skeleton, _weight_files(os.path.expanduser(name)), description, weights, dtype, place)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot load the weights of {name}: {error}") from error.__cause__
    model.name_or_path = model.config.name_or_path = name
    model.generation_config = pretrained.generation_config(name) or model.generation_config
    return model


def _weight_files(name: str) -> list[Path]:
    if os.path.isdir(name):
        return weight_files(name, "")
    for file in PRETRAINED_NAMES:
        if found := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            for shard in set(read_json(Path(found))["weight_map"].values()) if file.endswith(".json") else ():
                cached_file(name, shard)
            return weight_files(found, "")
    raise ValueError(f"it has none of {', '.join(PRETRAINED_NAMES)}: give a checkpoint in transformers' format")
