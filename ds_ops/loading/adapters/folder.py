"""Reads an adapter that PEFT has saved, and leaves the model as it is. Whatever is wrong with it is a ValueError."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.adapter_options import LowRank
from ds_ops.loading.adapters.decoder import Adapter
from ds_ops.loading.adapters.wrappers import adaptable_paths
from ds_ops.loading.checkpoint.files import read_json
from ds_ops.loading.checkpoint.tensors import read_tensors
from ds_ops.loading.families.vision_language import towers
from ds_ops.loading.family import Family
from ds_ops.models.decoder import Decoder
from ds_ops.models.layer import Branch
from ds_ops.models.mixers import SelfAttention

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# These are followed, or only tell how the adapter was made. Any other setting that is on makes another kind of adapter.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    *("merge_weights", "runtime_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the model
_MERGE_IT = "merge it into the model with PEFT"
_PUT_BACK = "put back the config that PEFT wrote"
_ANOTHER_MODEL = "use an adapter that was made for this model"


class _Share(NamedTuple):
    """Which of a whole linear layer's inputs and outputs this rank has."""

    shape: tuple[int, int]  # of the whole: outputs and inputs
    outputs: list[slice]
    inputs: slice


def open_folder(folder: Any) -> tuple[dict[str, Any], Path]:
    """The config and the file of weights, after the checks that need no model."""
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"it is a {type(folder).__name__}: give the folder that PEFT's save_pretrained wrote")
    folder = Path(os.fsdecode(folder)).expanduser()
    file = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if file is None or not (folder / _CONFIG).is_file():
        raise ValueError(f"{folder} lacks {_CONFIG} or {_WEIGHTS[0]}: give a folder that PEFT's save_pretrained wrote")
    if not isinstance(config := read_json(folder / _CONFIG), dict) or config.get("peft_type") != "LORA":
        raise ValueError(f'{folder / _CONFIG} does not have "peft_type": "LORA": give a LoRA adapter')
    for name, value in config.items():
        if value not in _PLAIN_STARTS if name == "init_lora_weights" else value and name not in _UNDERSTOOD:
            raise ValueError(f"{folder / _CONFIG} has {name}={value!r}, which ds_ops does not compute: {_MERGE_IT}")
    return config, file


def read_folder(folder: Any, model: Any, family: Family, decoder: Decoder) -> Adapter:
    """This rank's share, in the decoder's dtype and on its device."""
    config, file = open_folder(folder)
    body, names = family.body_of(model), {module: name for name, module in model.named_modules()}
    shares = {f"{names[body]}.{path}": share for path, share in _shares(body, family, decoder)}
    unused = tuple(f"{names[tower]}." for tower in towers(model).values())  # text never reaches them
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in read_tensors([file]).items():
        found = _TENSOR.fullmatch(key)
        # Before transformers 4.52, a vision-language model held its parts at the top.
        name = re.sub(r"^language_model\.model\b", names[body], found[1]) if found else ""
        if found and name in shares:
            pairs.setdefault(name, {})[found[2]] = tensor
        elif not (name.startswith(unused) or f"model.{name}".startswith(unused)):
            raise ValueError(
                f"{file} holds {key}, which is no LoRA matrix of this model's attention or dense MLPs: "
                f"{_ANOTHER_MODEL}, or {_MERGE_IT}"
            )
    adapter = {}
    for name, share in shares.items():
        try:
            if name in pairs and _is_target(config, name) is False:
                raise ValueError(f"{file} holds {name}, which {_CONFIG} does not target: {_PUT_BACK}")
            if name in pairs or _is_target(config, name):
                part = _low_rank(f"{name} in {file}", pairs.get(name, {}), *_rank_and_scale(config, name), share)
                adapter[name.removeprefix(f"{names[body]}.")] = _placed(f"{name} in {file}", part, decoder)
        except (TypeError, AttributeError, ArithmeticError, re.error) as error:
            fault = f"has a bad rank, alpha or pattern ({error})"
            raise ValueError(f"{file.with_name(_CONFIG)} {fault}: {_PUT_BACK}") from None
    return adapter


def _is_target(config: dict[str, Any], name: str) -> bool | None:
    """Whether PEFT would give that layer the adapter. None where the config leaves that to the model."""

    def is_among(names: Any) -> bool:
        if isinstance(names, str):
            return re.fullmatch(names, name) is not None
        return any(f".{name}".endswith(f".{each}") for each in names)

    if is_among(config.get("exclude_modules") or ()):
        return False
    if (targets := config.get("target_modules")) in (None, [], "all-linear"):
        return None
    layers = config.get("layers_to_transform")
    if layers in (None, []) or name in targets:
        return is_among(targets)
    number = int(re.findall(r"\.(\d+)\.", name)[0])
    return is_among(targets) and number in ([layers] if isinstance(layers, int) else layers)


def _rank_and_scale(config: dict[str, Any], name: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> Any:
        own = (value for each, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({each})$", name))
        return next(own, config.get(key, 8))  # PEFT's default for both

    rank = setting("r", "rank_pattern")
    return rank, setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _low_rank(where: str, pair: dict[str, Tensor], rank: int, scale: float, share: _Share) -> LowRank:
    outputs, inputs = share.shape
    for letter, shape in (("A", [rank, inputs]), ("B", [outputs, rank])):
        if (found := list(pair[letter].shape) if letter in pair else "missing") != shape:
            raise ValueError(f"lora_{letter} of {where} is {found}, and should be {shape}: {_ANOTHER_MODEL}")
    return LowRank(pair["A"][:, share.inputs], torch.cat([pair["B"][rows] for rows in share.outputs]), scale)


def _placed(where: str, part: LowRank, decoder: Decoder) -> LowRank:
    down, up = (each.to(decoder.device, decoder.dtype, copy=True).contiguous() for each in part[:2])
    if not (math.isfinite(part.scale) and down.isfinite().all() and up.isfinite().all()):
        raise ValueError(f"{where} holds NaN or infinity in {decoder.dtype}: use a sound adapter, or a wider dtype")
    return LowRank(down, up, part.scale)


def _shares(body: Any, family: Family, decoder: Decoder) -> Iterator[tuple[str, _Share]]:
    for layer, paths in zip(decoder.layers, adaptable_paths(body, family), strict=True):
        sections, mixer = [weight.shape[0] for weight in layer.mixer_branch.input.projection.weights], layer.mixer
        if isinstance(mixer, SelfAttention) and not mixer.qkv_by_head:  # one matrix may hold all three
            sections = [count * mixer.keeps.head_size for count in (mixer.heads, *[mixer.keeps.kv_heads] * 2)]
        yield from _branch_shares(layer.mixer_branch, sections, *paths[:2])
        if isinstance(mlp := layer.mlp, Branch):
            yield from _branch_shares(mlp, [mlp.inner_width] * (1 + family.gated), *paths[2:])


def _branch_shares(
    branch: Branch, sections: list[int], input_paths: list[str], output_paths: list[str]
) -> Iterator[tuple[str, _Share]]:
    """The input projection's outputs are `sections`, such as Q, K and V. Ranks split each like the output's inputs."""
    width, own, whole = branch.inner_width, branch.output.own_inputs, branch.output.whole_inputs
    for number, path in enumerate(input_paths):
        rows, outputs = [], 0
        for size in sections if len(input_paths) == 1 else [sections[number]]:
            start = outputs + size * own.start // width
            rows.append(slice(start, start + size))
            outputs += size * whole // width
        yield path, _Share((outputs, branch.input.inputs), rows, slice(None))
    yield output_paths[0], _Share((branch.output.outputs, whole), [slice(None)], own)
