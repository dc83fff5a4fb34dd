"""Each record says which model, options and prompt it came from, so the output needs no file beside it to resume."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from ds_ops.commands.batch.prompt import Prompt

_DIGITS = 8
_MODEL_FILES = ("*config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "tokenizer*", "*.jinja")
_BLOCKS, _BLOCK_BYTES = 256, 4096  # that are read of a file: all of a large model would take minutes


class RunChecksums(NamedTuple):
    model: str
    options: str

    @classmethod
    def of(cls, model: str, options: dict[str, Any]) -> Self:
        """A folder is known by its contents, so it may move. A model of the hub is known by its name."""
        if os.path.isdir(folder := os.path.expanduser(model)):
            files = {file for pattern in _MODEL_FILES for file in Path(folder).glob(pattern) if file.is_file()}
            return cls(_checksum({file.name: _sample(file) for file in files}), _checksum(options))
        return cls(_checksum(model), _checksum(options))

    def with_prompt(self, prompt: Prompt) -> str:
        """The line's number is left out, since blank lines change it."""
        return f"{self.model}-{self.options}-{_checksum([prompt.content, prompt.settings, prompt.id])}"


def _checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]


def _sample(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
