"""Finds the files that `checkpoint=` stands for. A ValueError gives the cause and the cure."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

MERGE_SHARDS = "ds_ops does not merge tensor-parallel shards, so give it the whole model's checkpoint"

PRETRAINED_NAMES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_TRAINING_NAME = "mp_rank_00_model_states.pt"
_DESCRIPTION_EXAMPLE = '{"type": "ds_model", "version": 1.0, "checkpoints": ["model.safetensors"]}'
# "type", "version" and "dtype" are accepted and not needed: the tensors' own names and dtypes say the same.
_DESCRIPTION_KEYS = ("checkpoints", "base_dir", "parallelization", "tp_size", "mp_size", "type", "version", "dtype")


def weight_files(checkpoint: str | dict[str, Any], base_dir: str) -> list[Path]:
    """`checkpoint` is DeepSpeed's description as a dict or a JSON file, a folder, or one file of weights."""
    if isinstance(checkpoint, dict):
        return _described(checkpoint, base_dir, Path())
    return _files_at(_find(checkpoint, Path(), Path(base_dir)), base_dir)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # given bytes, it also takes a BOM and UTF-16
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}): correct it") from None


def shard_names(index: Path) -> list[str]:
    """The files that an index of `save_pretrained` lists."""
    shards = content.get("weight_map") if isinstance(content := read_json(index), dict) else None
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise ValueError(f'{index} has no "weight_map" that names a file for each tensor: fetch or write it again')
    return sorted(set(shards.values()))


def _find(name: str | os.PathLike[str], *folders: Path) -> Path:
    places = dict.fromkeys((folder.expanduser() / Path(name).expanduser()).absolute() for folder in folders)
    for place in places:
        if os.fspath(name) and place.exists():
            return place
    raise ValueError(
        f"there is no {os.fspath(name)!r} (looked for {' and '.join(map(str, places))}): correct the path or base_dir. "
        "For a model on the Hub, pass the folder that huggingface_hub.snapshot_download returns"
    )


def _files_at(path: Path, base_dir: str) -> list[Path]:
    if path.is_dir():
        return _in_folder(path)
    if path.suffix.lower() != ".json":
        return [path]
    content = read_json(path)
    if isinstance(content, dict) and "weight_map" in content:
        return [_find(name, path.parent) for name in shard_names(path)]
    return _described(content, base_dir, path.parent)


def _in_folder(folder: Path) -> list[Path]:
    for name in PRETRAINED_NAMES:
        if (folder / name).is_file():
            return _files_at(folder / name, "")
    if (folder / "latest").is_file():
        folder = _find(_read_tag(folder / "latest"), folder)
    if any(folder.glob("zero_pp_rank_*_model_states.pt")):
        raise ValueError(
            f"{folder} is a ZeRO-3 checkpoint, whose weights are spread over the optimizer's files: "
            "run the zero_to_fp32.py that DeepSpeed saved with it, and pass its output"
        )
    if len(ranks := list(folder.glob("mp_rank_*_model_states.pt"))) > 1:
        raise ValueError(f"{folder} was saved by {len(ranks)} model-parallel ranks: {MERGE_SHARDS}")
    if not (folder / _TRAINING_NAME).is_file():
        raise ValueError(
            f"{folder} has none of {', '.join(PRETRAINED_NAMES)}, latest and {_TRAINING_NAME}: "
            f"name the file of weights itself, or list the files, as in {_DESCRIPTION_EXAMPLE}"
        )
    return [folder / _TRAINING_NAME]


def _read_tag(latest: Path) -> str:
    try:
        tag = latest.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{latest} is not UTF-8 text: save it as UTF-8") from None
    if not (tag and tag.isprintable()):
        raise ValueError(f"{latest} does not name one folder: write there a step's folder, such as global_step100")
    return tag


def _described(description: Any, base_dir: str, own_folder: Path) -> list[Path]:
    if not isinstance(description, dict) or "checkpoints" not in description:
        raise ValueError(f'it has no "checkpoints": list the files, as in {_DESCRIPTION_EXAMPLE}')
    for key in description:
        if key not in _DESCRIPTION_KEYS:
            raise ValueError(f"it has the unknown key {key!r}: use only {', '.join(_DESCRIPTION_KEYS)}")
    names = description["checkpoints"]
    if isinstance(names, dict) and "tp" in names:
        raise ValueError(
            "save_mp_checkpoint_path wrote it, as tensor-parallel shards of DeepSpeed's own layers: "
            "pass the checkpoint that it was made from"
        )
    names = [names] if isinstance(names, str | os.PathLike) else names
    if not (names and isinstance(names, list | tuple) and all(isinstance(name, str | os.PathLike) for name in names)):
        raise ValueError(f'"checkpoints" is {names!r}: list the files, as in {_DESCRIPTION_EXAMPLE}')
    implied_ranks = len(names) if description.get("parallelization") == "tp" else 1
    if (ranks := description.get("mp_size", description.get("tp_size", implied_ranks))) not in (None, 0, 1):
        raise ValueError(f"it is split over {ranks!r} ranks: {MERGE_SHARDS}")

    base = description.get("base_dir") or base_dir
    if not isinstance(base, str | os.PathLike):
        raise ValueError(f'"base_dir" is {base!r}: give the path of a folder')
    # Without base_dir, DeepSpeed looks in the working directory, so that comes first.
    folders = [Path(base)] if base else [Path(), own_folder]
    return [_find(name, *folders) for name in names]
