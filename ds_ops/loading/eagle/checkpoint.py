"""An EAGLE-3 drafter's config and tensors, from its files or from a model of `speculators`."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from ds_ops.loading import pretrained
from ds_ops.loading.checkpoint.files import shard_names
from ds_ops.loading.eagle.config import EagleConfig, is_eagle, other_method, read_config

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Training keeps parts of the target beside the drafter, and old releases of transformers saved their frequencies.
_UNUSED = ("verifier", "rotary_emb.inv_freq")


class EagleCheckpoint(NamedTuple):
    name: str  # for messages
    config: EagleConfig
    tensors: dict[str, Tensor]  # under the names that `speculators` gives them


def holds_eagle(name: str) -> bool:
    """Whether a name or folder holds an EAGLE drafter, and not a language model."""
    stored = pretrained.stored_config(name)
    if is_eagle(name, stored):
        return True
    # The first EAGLE drafters call themselves language models of one layer.
    return stored.get("num_hidden_layers") == 1 and "fc.weight" in _renamed(_read_tensors(name))


def open_checkpoint(name: str) -> EagleCheckpoint:
    return _checkpoint(name, read_config(name, pretrained.stored_config(name)), _read_tensors(name))


def is_speculator(model: Any) -> bool:
    """Whether it is a model of the `speculators` package."""
    return hasattr(getattr(model, "config", None), "speculators_model_type")


def checkpoint_of(speculator: Any) -> EagleCheckpoint:
    name, stored = f"the {type(speculator).__name__}", speculator.config.to_dict()
    is_eagle(name, stored)  # which refuses another method by its name
    return _checkpoint(name, read_config(name, stored), speculator.state_dict())


def _checkpoint(name: str, config: EagleConfig, stored: dict[str, Tensor]) -> EagleCheckpoint:
    tensors = _renamed(stored)
    if "fc.weight" in tensors and not any("hidden_norm" in key for key in tensors):
        raise other_method(name, "EAGLE-1 or EAGLE-2")
    for key in ("embed_tokens.weight", "lm_head.weight"):  # `speculators` leaves NaN where the target's belong
        if key in tensors and tensors[key].flatten()[:1].isnan().any():
            del tensors[key]
    return EagleCheckpoint(name, config, tensors)


def _renamed(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    used = {key: tensor for key, tensor in stored.items() if not any(part in key for part in _UNUSED)}
    return {key.removeprefix("model.").replace("midlayer.", "layers.0."): tensor for key, tensor in used.items()}


def _read_tensors(name: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in _weight_files(name):
        try:
            is_safe = file.suffix == ".safetensors"
            tensors |= load_file(file) if is_safe else torch.load(file, map_location="cpu", weights_only=True)
            if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
                raise TypeError("it holds more than tensors")
        except MemoryError:
            raise
        except Exception as error:  # zip, pickle and safetensors each have errors of their own
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"{file} is cut short or damaged, or is no file of weights alone: fetch or write it again\n{cause}"
            ) from error
    return tensors


def _weight_files(name: str) -> list[Path]:
    for file in _WEIGHT_FILES:
        if whole := pretrained.file(name, file):
            return [whole]
        if index := pretrained.file(name, f"{file}.index.json"):
            parts = shard_names(index)
            found = {part: path for part in parts if (path := pretrained.file(name, part))}
            if missing := [part for part in parts if part not in found]:
                raise ValueError(f"{name} lacks {missing[0]}, which its index names: fetch or write it again")
            return list(found.values())
    raise ValueError(f"{name} has neither {' nor '.join(_WEIGHT_FILES)}: give the folder with the drafter's weights")
