"""How a generation chooses its tokens and ends, and the state in which `ops.choose` follows its sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.options import ENDS, SEEN, Choice, Progress


class Sampling(NamedTuple):
    choice: Choice
    most_tokens: int
    end_tokens: frozenset[int] = frozenset()
    seen: Tensor | None = None  # the ids [B, any number] that the penalty knows of at the start; -1 for none
    pads_stopped: bool = False  # whether a sequence that an observer stops gets pad tokens, or goes on with the others


def new_progress(rows: int, vocabulary: int, device: torch.device) -> Progress:
    """Its log holds the last choice, on the device."""

    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    return Progress(
        choice=zeros(torch.float64, 1, len(Choice._fields)),
        tokens=zeros(torch.int64, rows, 1),
        positions=zeros(torch.int64, rows, 1),
        lengths=zeros(torch.int32, rows),
        finished=zeros(torch.bool, rows),
        marks=zeros(torch.uint8, rows, vocabulary),
        log=zeros(torch.int64, 1, rows),
    )


def new_scratch(rows: int, vocabulary: int, device: torch.device) -> Progress:
    """For `on_scratch`. All rows have one stream, so a row's noise follows from its seed and its length alone."""
    scratch = new_progress(rows, vocabulary, device)
    return scratch._replace(streams=torch.zeros_like(scratch.lengths))


def on_scratch(scratch: Progress, choices: Tensor, tokens: Tensor, lengths: Tensor) -> Progress:
    """For choices that need nothing kept between them: none has a penalty or a least length, and no token ends."""
    assert scratch.streams is not None
    rows = len(tokens)
    return Progress(
        choice=choices,
        tokens=tokens,
        positions=scratch.positions[:rows],
        lengths=lengths,
        finished=scratch.finished[:rows],
        marks=scratch.marks[:rows],
        log=scratch.log[:, :rows],
        streams=scratch.streams[:rows],
    )


def start(progress: Progress, sampling: Sampling, sequences: int) -> None:
    """Begins new sequences in the first rows. The other rows count as ended."""
    choice, seen, device = sampling.choice, sampling.seen, progress.marks.device
    progress.choice.copy_(torch.tensor([choice], dtype=torch.float64, device="cpu"))
    if choice.samples and (device.type == "cuda" or progress.streams is not None):
        progress.choice[0, Choice._fields.index("seed")] = torch.randint(2**52, (), device=device)
    progress.finished.zero_()[sequences:] = True
    marks = progress.marks.zero_()
    if choice.penalty != 1 and seen is not None:
        rows, columns = ((seen >= 0) & (seen < marks.shape[1])).nonzero(as_tuple=True)
        marks[rows, seen[rows, columns]] = SEEN
    for token in sampling.end_tokens:
        if 0 <= token < marks.shape[1]:
            marks[:, token] |= ENDS
