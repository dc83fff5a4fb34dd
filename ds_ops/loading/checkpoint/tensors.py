"""Reads files of weights into one state dict. They are mapped into memory where the format allows it."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ds_ops.loading.checkpoint.files import MERGE_SHARDS

_WEIGHTS_KEYS = ("module", "model", "state_dict", "model_state_dict")  # where trainers put the weights
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DeepSpeed's engines and DistributedDataParallel; of torch.compile


def read_tensors(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    origins: dict[str, Path] = {}
    for file in files:
        for name, tensor in _weights_in(_read(file), file).items():
            if name in tensors and not torch.equal(tensors[name], tensor):
                raise ValueError(
                    f"{origins[name]} and {file} hold different values for {name}: list the files of one checkpoint. "
                    f"If they are parts of one, {MERGE_SHARDS}"
                )
            tensors[name], origins[name] = tensor, file
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return tensors


def _read(file: Path) -> Any:
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle raises almost anything
        if isinstance(error, pickle.UnpicklingError) and (classes := _foreign_classes(file)):
            raise ValueError(
                f"{file} holds {', '.join(classes)} besides tensors, and unpickling that could run any code: "
                "save the weights alone, or if you trust the file, use torch.serialization.add_safe_globals"
            ) from None
        raise ValueError(
            f"{file} cannot be read as safetensors or as tensors from torch.save ({type(error).__name__}): "
            "check that it is a whole file of weights, and not a Git LFS pointer"
        ) from error


def _foreign_classes(file: Path) -> list[str]:
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except (ValueError, pickle.UnpicklingError):
        return []


def _weights_in(content: Any, file: Path) -> dict[str, Tensor]:
    if isinstance(content, dict):
        content = next((content[key] for key in _WEIGHTS_KEYS if isinstance(content.get(key), dict)), content)
    if not (content and isinstance(content, dict) and all(map(_is_weight, content.items()))):
        raise ValueError(f"{file} does not hold a model's weights by name: save model.state_dict() of a loaded model")
    return content


def _is_weight(entry: tuple[Any, Any]) -> bool:
    name, value = entry
    return isinstance(name, str) and isinstance(value, Tensor) and not value.is_meta
