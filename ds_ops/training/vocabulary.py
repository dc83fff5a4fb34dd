"""Chooses the tokens of a drafter's small head."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ds_ops.training.corpus import Examples
from ds_ops.training.target import Target

_LEAST_DEFAULT = 16384
_ROWS_UNIT = 128  # a tile of a matrix product


def head_size(target: Target, wanted: int | None) -> int | None:
    """The rows for --vocabulary-size, or None for a whole head."""
    whole, ends = target.head.vocabulary, len(target.end_tokens())
    if wanted is not None and not ends <= wanted <= whole:
        raise ValueError(
            f"--vocabulary-size is {wanted}, and the target has {whole} tokens, of which {ends} end a text: "
            f"give from {max(ends, 1)} to {whole}"
        )
    size = wanted or max(_LEAST_DEFAULT, whole // 4 // _ROWS_UNIT * _ROWS_UNIT)
    return size if size < whole else None


@torch.no_grad()
def likeliest_tokens(target: Target, batches: Iterable[Examples], size: int) -> Tensor:
    """The end tokens, and those that the target expects in the most sequences, in rising order.

    Its probabilities also rank the many tokens that so little text lacks. A sequence counts once at most for a token,
    so that one which repeats a rare name does not outweigh several that use a common word.
    """
    scores = torch.zeros(target.head.vocabulary, device=target.device)
    for rows, reading in batches:
        for hidden, counted in zip(reading.hidden, rows.counted, strict=True):
            scores += (counted.float() @ target.logits(hidden).softmax(1, torch.float32)).clamp_(max=1)
    scores[target.end_tokens()] = torch.inf
    return scores.argsort(descending=True, stable=True)[:size].sort().values
