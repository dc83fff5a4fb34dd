"""The choice of the next token."""

import torch
from torch import Tensor

from ds_ops.options import ENDS, NO_TOKEN, SEEN, Choice, Progress


def choose(logits: Tensor, progress: Progress) -> None:
    settings, tokens, positions, lengths, finished, marks, log, streams = progress
    choice = Choice(*settings.tolist())
    lengths += 1
    positions += 1
    scores = logits.float()
    if choice.penalty != 1:
        punished = torch.where(scores < 0, scores * choice.penalty, scores / choice.penalty)
        scores = torch.where((marks & SEEN).bool(), punished, scores)
    if (too_short := lengths < choice.least_length).any():
        scores = scores.masked_fill((marks & ENDS).bool() & too_short[:, None], -torch.inf)
    if choice.samples:
        noise = None if streams is None else _noise(int(choice.seed), streams, lengths, scores)
        chosen = _draw(scores / choice.temperature, choice, noise)
    else:
        chosen = scores.argmax(1)
    chosen.masked_fill_(finished, int(choice.pad_token))

    rows = torch.arange(len(chosen), device=chosen.device)
    log[lengths.to(log.device) % len(log), rows.to(log.device)] = chosen.to(log.device)
    chosen.masked_fill_((chosen < 0) | (chosen >= marks.shape[1]), 0)  # a pad token need not be one that the model has
    tokens[:, 0] = chosen
    finished |= (marks[rows, chosen] & ENDS).bool()
    marks[rows, chosen] |= SEEN


def _noise(seed: int, streams: Tensor, lengths: Tensor, scores: Tensor) -> Tensor:
    """An exponential variate for each score, which depends on the seed, the row's stream and its length alone."""
    keys = list(zip(streams.tolist(), lengths.tolist(), strict=True))
    generator = torch.Generator(scores.device)
    rows = {
        key: scores.new_empty(scores.shape[1]).exponential_(generator=generator.manual_seed(hash((seed, *key))))
        for key in set(keys)
    }
    return torch.stack([rows[key] for key in keys])


def _draw(scores: Tensor, choice: Choice, noise: Tensor | None) -> Tensor:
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
    chances = scores.masked_fill_(broken, 0).softmax(1)
    chosen = chances.multinomial(1) if noise is None else (chances / noise).argmax(1, keepdim=True)
    return chosen.masked_fill_(broken, NO_TOKEN)[:, 0]
