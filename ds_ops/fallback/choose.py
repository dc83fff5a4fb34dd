"""The choice of the next token."""

import torch
from torch import Tensor

from ds_ops.options import ENDS, NO_TOKEN, SEEN, Choice, Progress


def choose(logits: Tensor, progress: Progress) -> None:
    settings, tokens, positions, lengths, finished, marks, log = progress
    choice = Choice(*settings.tolist())
    lengths += 1
    positions += 1
    scores = logits.float()
    if choice.penalty != 1:
        punished = torch.where(scores < 0, scores * choice.penalty, scores / choice.penalty)
        scores = torch.where((marks & SEEN).bool(), punished, scores)
    if (too_short := lengths < choice.least_length).any():
        scores = scores.masked_fill((marks & ENDS).bool() & too_short[:, None], -torch.inf)
    chosen = _draw(scores / choice.temperature, choice) if choice.samples else scores.argmax(1)
    chosen.masked_fill_(finished, int(choice.pad_token))

    rows = torch.arange(len(chosen), device=chosen.device)
    log[lengths.cpu() % len(log), rows.cpu()] = chosen.cpu()
    chosen.masked_fill_((chosen < 0) | (chosen >= marks.shape[1]), 0)  # a pad token need not be one that the model has
    tokens[:, 0] = chosen
    finished |= (marks[rows, chosen] & ENDS).bool()
    marks[rows, chosen] |= SEEN


def _draw(scores: Tensor, choice: Choice) -> Tensor:
    best = scores.amax(1, keepdim=True)
    broken = ~best.isfinite()
    if 0 < choice.top_k < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(int(choice.top_k)).values[:, -1:], -torch.inf)
    if choice.top_p < 1:
        rising, order = scores.sort()
        dropped = rising.softmax(1).cumsum(1) <= 1 - choice.top_p
        dropped[:, -1] = False
        scores.scatter_(1, order, rising.masked_fill_(dropped, -torch.inf))
    if choice.min_p:
        scores.masked_fill_((scores - best).exp() < choice.min_p, -torch.inf)
    return scores.masked_fill_(broken, 0).softmax(1).multinomial(1).masked_fill_(broken, NO_TOKEN)[:, 0]
