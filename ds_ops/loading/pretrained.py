"""Loads the parts of a checkpoint that a user names. Whatever is wrong with it is a ValueError of a line or two."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from ds_ops.loading.checkpoint.files import PRETRAINED_NAMES, shard_names, weight_files
from ds_ops.loading.checkpoint.tensors import read_tensors
from ds_ops.loading.families.vision_language import OPTIONAL_TOWERS, VISION_LANGUAGE
from ds_ops.loading.quantized.scheme import MARKS, undescribed
from ds_ops.models.glide import GlideLlamaForCausalLM

# The files that people edit. transformers reports a bad one without its name or its fault, or passes over it.
_JSON_FILES = {
    "configuration": ("config.json",),
    "generation config": ("generation_config.json",),
    "tokenizer": ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "weights": ("config.json", "generation_config.json"),
}


def config(name: str) -> Any:
    return _load(transformers.AutoConfig, "configuration", name)


def stored_config(name: str) -> dict[str, Any]:
    """The config.json as it is written, which need not be of a model that transformers knows."""
    with explained("configuration", name) as place:
        stored = json.loads(Path(str(cached_file(place, "config.json"))).read_text(encoding="utf-8"))
        if not isinstance(stored, dict):
            raise TypeError("config.json holds no JSON object")
        return stored


def file(name: str, file_name: str) -> Path | None:
    """A file of the checkpoint's weights, fetched if need be. None if it has no such file."""
    with explained("weights", name) as place:
        path = cached_file(place, file_name, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def generation_config(name: str) -> Any:
    """None if the checkpoint has none."""
    if not cached_file(os.path.expanduser(name), GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
        return None
    return _load(transformers.GenerationConfig, "generation config", name)


def usual_dtype(config: Any, on_gpu: bool) -> torch.dtype:
    if not on_gpu:
        return torch.float32
    return torch.float16 if config.dtype is torch.float16 else torch.bfloat16


def has_tokenizer(name: str) -> bool:
    """A model of the hub is taken to have one."""
    folder = Path(name).expanduser()
    return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in ("token*", "vocab*"))


def tokenizer(name: str) -> Any:
    loaded = _load(transformers.AutoTokenizer, "tokenizer", name)
    if len(loaded) <= len(loaded.all_special_tokens) + 1:  # without its files, transformers makes an empty one
        raise ValueError(f"{name} has no tokenizer: save the model's own there, with tokenizer.save_pretrained")
    if isinstance(loaded.chat_template, str):  # transformers would put the file's BOM before every chat
        loaded.chat_template = loaded.chat_template.removeprefix("\ufeff")
    return loaded


def is_glide(config: Any) -> bool:
    return hasattr(config, "large_hidden_size")  # ColossalAI's drafter calls itself a Llama


def drafter(name: str, dtype: torch.dtype) -> Any:
    return model(name, dtype, GlideLlamaForCausalLM if is_glide(config(name)) else None)


def files_of_weights(name: str) -> list[Path]:
    """They are fetched if need be."""
    if os.path.isdir(name := os.path.expanduser(name)):
        return weight_files(name, "")
    for file in PRETRAINED_NAMES:
        if found := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            for shard in shard_names(Path(found)) if file.endswith(".json") else ():
                cached_file(name, shard)
            return weight_files(found, "")
    raise ValueError(f"it has none of {', '.join(PRETRAINED_NAMES)}: give a checkpoint in transformers' format")


def auto_class(name: str, config: Any) -> Any:
    """The class that builds a checkpoint's model with its language-model head."""
    has_towers = config.model_type in VISION_LANGUAGE
    if config.model_type in OPTIONAL_TOWERS:
        has_towers = any(OPTIONAL_TOWERS[config.model_type] in key for key in read_tensors(files_of_weights(name)))
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


def model(name: str, dtype: torch.dtype, model_class: Any = None) -> Any:
    if model_class is None:
        own_config = config(name)
        with explained("weights", name):
            model_class = auto_class(name, own_config)
    loaded, info = _load(model_class, "weights", name, dtype=dtype, output_loading_info=True)
    for layer, _, ending in (key.rpartition(".") for key in sorted(info["unexpected_keys"])):
        if ending in MARKS and not hasattr(loaded.config, "quantization_config"):  # its codes were taken for weights
            raise undescribed(f"{layer} of {name}")
    if missing := sorted(info["missing_keys"]):  # transformers would fill them with random numbers
        raise ValueError(
            f"{name} lacks {len(missing)} of a {type(loaded).__name__}'s weights, such as {missing[0]}: "
            "give a whole causal language model"
        )
    return loaded


def _load(loader: Any, part: str, name: str, **options: Any) -> Any:
    with explained(part, name) as place:
        return loader.from_pretrained(place, trust_remote_code=False, **options)


@contextmanager
def explained(part: str, name: str) -> Iterator[str]:
    """For work that reads a part of the checkpoint. It gives the name with its `~` expanded."""
    name, cure = os.path.expanduser(name), "give the name or the folder of a causal language model"
    is_folder = os.path.isdir(name)
    if not is_folder and (not name or name.startswith((".", "/")) or name.endswith("/") or os.path.exists(name)):
        raise ValueError(f"{name!r} is no folder: {cure}")
    if is_folder and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"{name} has no config.json: {cure}")
    for file in _JSON_FILES[part] if is_folder else ():
        _check_json(Path(name, file))
    try:
        yield name
    except Exception as error:  # the hub, the tokenizers and the weight formats each have errors of their own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        remote = "check the name and the network, run `hf auth login` for a gated model, or give a folder"
        hint = "check the folder's files" if is_folder else remote
        if isinstance(error, SafetensorError) and (damaged := _damaged_files(Path(name))):
            hint = f"{damaged[0]} is cut short or damaged, so fetch or write it again"
        raise ValueError(f"cannot load the {part} of {name}: {hint}\n{cause}") from error


def _damaged_files(folder: Path) -> list[Path]:
    damaged = []
    for file in sorted(folder.glob("*.safetensors")):
        try:
            safe_open(file, "pt")
        except SafetensorError:
            damaged.append(file)
    return damaged


def _check_json(file: Path) -> None:
    """Reads it as transformers does, which takes no BOM."""
    try:
        if file.exists():
            json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{file} cannot be read ({error}): save it as valid JSON, in UTF-8 without a BOM") from None
