"""Where `generate` finds its model, its tokenizer and its adapter. It is slow to import."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ds_ops.inject.named_model import causal_model_dtype, check_drafter
from ds_ops.loading import pretrained
from ds_ops.loading.adapters.folder import open_folder


class Source(NamedTuple):
    model: str
    dtype: torch.dtype
    adapter: Path | None

    def tokenizer(self) -> Any:
        """The model's. A trainer saves beside an adapter the chat template that the adapter has learnt."""
        tokenizer = pretrained.tokenizer(self.model)
        if self.adapter is not None and (template := self.adapter / "chat_template.jinja").is_file():
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
        return tokenizer


def checked_source(arguments: argparse.Namespace) -> Source:
    """Refuses what the configs alone show to be wrong, so that nobody waits for the weights to load first."""
    name, adapter, folder = arguments.model, arguments.adapter, Path(arguments.model).expanduser()
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        if adapter is not None:
            raise ValueError(f"{name} is an adapter already: give its model as MODEL, or leave out --adapter")
        name, adapter = _model_of(name), name
    if adapter is not None:
        adapter = open_folder(adapter)[1].parent
        if find_spec("peft") is None:
            raise ValueError("generate needs PEFT for an adapter: run `pip install peft`")
    dtype = causal_model_dtype(name, arguments.dtype)
    if arguments.drafter is not None:
        check_drafter(arguments.drafter)
    return Source(name, dtype, adapter)


def add_adapter(model: Any, source: Source) -> None:
    """In place, if the source has one."""
    if source.adapter is None:
        return
    import peft

    folder = str(source.adapter)
    misfit = f"the adapter in {folder} does not fit {source.model}: give the model that it was made for"
    try:
        config = peft.LoraConfig.from_pretrained(folder)
        config.base_model_name_or_path = None  # PEFT would warn if the model has moved since
        adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        keys = adapted.load_adapter(folder, "default", torch_device="cpu", autocast_adapter_dtype=False)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # PEFT and the formats of weights each have errors of their own
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise ValueError(f"{misfit}, and check the folder's files\n{cause}") from error
    if stray := [*keys.missing_keys, *keys.unexpected_keys]:  # PEFT would go on without them
        raise ValueError(f"{misfit}\nonly one of the two has {stray[0]}")


def _model_of(adapter: str) -> str:
    name, cure = open_folder(adapter)[0].get("base_model_name_or_path"), f"give it as MODEL, with --adapter {adapter}"
    if not isinstance(name, str) or not name:
        raise ValueError(f"the adapter does not name its model: {cure}")
    try:
        pretrained.config(name)
    except ValueError as error:
        raise ValueError(f"the adapter's model is not at {name}: {cure}\n{error}") from error
    return name
