"""What each request's own settings do to its row of logits, and the log-probabilities that it asks for.

The device keeps nothing of a request, so one that is set back or moves to another row needs no care here.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_ops.runtime.paged.transfer import download, upload

SCORED_ROWS = 256  # those whose log-probabilities exist at one time


class Edit(NamedTuple):
    places: np.ndarray  # int64: row x V + token. One that is listed again has the same amount
    amounts: np.ndarray  # float32


class Adjustments(NamedTuple):
    """In the order in which they apply."""

    bias: Edit | None = None
    repetition: Edit | None = None  # divides a positive score and multiplies a negative one
    presence: Edit | None = None  # is taken off once
    frequency: Edit | None = None  # is taken off each time that its place is listed
    banned: Edit | None = None  # replaces the score
    grammar: tuple[np.ndarray, np.ndarray] | None = None  # some rows, and for each a bit for every allowed token

    def apply(self, logits: Tensor) -> Tensor:
        """The scores of logits [B, V], which stay as they are."""
        if not any(self):
            return logits
        device, scores = logits.device, logits.to(torch.float32, copy=True)
        flat = scores.view(-1)
        bias, repetition, presence, frequency, banned = (
            None if edit is None else (upload(edit.places, device), upload(edit.amounts, device)) for edit in self[:5]
        )
        if bias:
            flat.index_add_(0, *bias)
        if repetition:
            places, penalties = repetition
            seen = flat[places]
            flat[places] = torch.where(seen < 0, seen * penalties, seen / penalties)
        if presence:
            flat[presence[0]] -= presence[1]
        if frequency:  # a place's addends are equal, so their order does not matter
            flat.index_add_(0, *frequency, alpha=-1)
        if banned:
            flat[banned[0]] = banned[1]
        if self.grammar:
            rows, words = (upload(each, device) for each in self.grammar)
            bits = words.view(torch.uint8)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device)
            is_allowed = bits.bitwise_and_(1).view(torch.bool).flatten(1)[:, : scores.shape[1]]
            scores[rows] = torch.where(is_allowed, scores[rows], -torch.inf)
        return scores


class LogProbabilities(NamedTuple):
    """Of some rows, on the host."""

    own: Tensor  # float32 [rows, 1]
    top_tokens: Tensor  # int64 [rows, top]
    top: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "LogProbabilities":
        """For logits [rows, V], and a token [rows, 1] for each."""
        every = logits.log_softmax(1, dtype=torch.float32)
        if top == 1:  # one pass, where topk makes several
            best, best_tokens = every.max(1, keepdim=True)
        else:
            best, best_tokens = every.topk(top) if top else (every[:, :0], tokens[:, :0])
        return cls(*map(download, (every.gather(1, tokens), best_tokens, best)))
