"""Training text as rows of tokens, and the rows of a file."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from ds_ops.training.documents import Document
from ds_ops.training.hyperparameters import SHORTEST
from ds_ops.training.target import Reading, Target

_PIECES_A_CALL = 1024  # of the tokenizer, which takes many times the memory of the ids
_SURVEYED_TOKENS = {"cuda": 2**20, "cpu": 2**13}


class Rows(NamedTuple):
    ids: Tensor  # int64 [B, T]
    counted: Tensor  # bool [B, T]: where the prediction of the next token counts; one stretch in each row

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(self.ids[index], self.counted[index])

    def to(self, device: torch.device) -> "Rows":
        if device.type == "cpu":
            return self
        return Rows(*(each.pin_memory().to(device, non_blocking=True) for each in self))  # the host does not wait


class Examples(NamedTuple):
    """Rows on the target's device, with its reading of them."""

    rows: Rows
    reading: Reading


class Corpus(Protocol):
    held_out: Rows  # on the CPU

    def examples(self, step: int) -> Examples:
        """They depend only on the settings, so a run that resumes gets the same."""

    def survey(self) -> Iterator[Examples]:
        """Enough of the training text to tell which tokens are common."""


def shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(mixed(seed, epoch)))


def mixed(seed: int, index: int) -> int:
    """A seed for each index. torch's CPU generator keeps only 32 bits."""
    return (seed * 1_000_003 + index) % 2**32


class FileCorpus:
    """The documents, one after another, cut into rows. Every twentieth row at most is held out."""

    def __init__(
        self, target: Target, ids: Tensor, start: list[int], length: int, batch_size: int, held_out: int, seed: int
    ) -> None:
        width = length - len(start)
        count = -(-len(ids) // width)
        body = torch.nn.functional.pad(ids, (0, count * width - len(ids))).view(count, width)
        ids, tokens = torch.cat([torch.tensor(start, dtype=torch.int64).expand(count, -1), body], 1), len(ids)
        counted = torch.ones_like(ids, dtype=torch.bool)
        counted[-1, length - (count * width - tokens) :] = False
        is_held = torch.arange(count) % max(20, -(-count // held_out)) == 0
        self.held_out, self._rows = (Rows(ids, counted).take(index) for index in (is_held, ~is_held))
        self._target, self._batch_size, self._seed = target, batch_size, seed
        self._order = (-1, torch.empty(0))

    def examples(self, step: int) -> Examples:
        count, chosen = len(self._rows.ids), []
        for index in range(step * self._batch_size, (step + 1) * self._batch_size):
            if self._order[0] != index // count:
                self._order = index // count, shuffled(count, self._seed, index // count)
            chosen.append(self._order[1][index % count])
        return self._read(torch.stack(chosen))

    def survey(self) -> Iterator[Examples]:
        count, length = self._rows.ids.shape
        chosen = shuffled(count, self._seed, 0)[: -(-_SURVEYED_TOKENS[self._target.device.type] // length)]
        batches = tqdm(chosen.split(self._batch_size), "Finding the common tokens", leave=False, disable=None)
        return map(self._read, batches)

    def _read(self, index: Tensor) -> Examples:
        rows = self._rows.take(index).to(self._target.device)
        return Examples(rows, self._target.read(rows.ids))


def tokenize(documents: list[Document], target: Target, path: str) -> tuple[Tensor, list[int]]:
    """The ids of all the documents, and those that the tokenizer puts before any text."""
    tokenizer = target.tokenizer
    if tokenizer is None:
        raise ValueError(
            "the folder of --target has no tokenizer, which --data needs: save the model's tokenizer there"
        )
    pieces = [piece for document in documents for piece in _pieces(document, tokenizer, path)]
    parts = []
    for first in range(0, len(pieces), _PIECES_A_CALL):
        lists = tokenizer(pieces[first : first + _PIECES_A_CALL], add_special_tokens=False, verbose=False)["input_ids"]
        parts.append(torch.tensor([token for each in lists for token in each], dtype=torch.int64))
    ids, vocabulary = torch.cat(parts), target.head.vocabulary
    if len(ids) < 2 * SHORTEST:
        raise ValueError(f"{path} holds only {len(ids)} tokens: give more text, or leave out --data")
    if ids.max() >= vocabulary:
        raise ValueError(f"the target's tokenizer gives the id {int(ids.max())}, past its {vocabulary} tokens")
    return ids, [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def _pieces(document: Document, tokenizer: Any, path: str) -> Iterator[str]:
    content = document.content
    if not isinstance(content, str) and tokenizer.chat_template:
        try:
            yield tokenizer.apply_chat_template(content, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{path}, line {document.line}: the target's chat template refuses it: {error}") from None
        return
    text = content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
    yield from re.findall(r"(?s).{1,4096}[^\n]*", text + (tokenizer.eos_token or "\n\n"))
