"""Checksums by which a run notices that its text, its target or its own weights have changed."""

import hashlib
import json
from pathlib import Path

import torch
from torch import nn

from ds_ops.training.documents import Document

_DIGITS = 16


def of_text(documents: list[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps(document.content, sort_keys=True).encode())
    return digest.hexdigest()[:_DIGITS]


def of_weights(model: nn.Module, dtype: torch.dtype) -> str:
    """Of their values in `dtype`. The names are left out, since releases of transformers rename some."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().to(dtype).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:_DIGITS]


def of_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
