"""The choice of the next token."""

from collections import defaultdict

import torch
from torch import Tensor

from ds_ops.options import ENDS, NO_TOKEN, SEEN, Choice, Progress


def choose(logits: Tensor, progress: Progress, vocabulary: Tensor | None = None) -> None:
    settings, tokens, positions, lengths, finished, marks, log, streams = progress
    logits = in_full(logits, vocabulary, marks)
    choices = [Choice(*fields) for fields in torch.atleast_2d(settings).tolist()]
    rows = torch.arange(len(logits), device=logits.device)
    lengths += 1
    positions += 1
    if len(choices) == 1:
        seeds = None if streams is None else [int(choices[0].seed)] * len(rows)
        chosen = _choose_alike(logits, choices[0], progress, slice(None), seeds)
    else:
        chosen = torch.empty_like(rows)
        alike = defaultdict(list)
        for row, choice in enumerate(choices):
            alike[choice._replace(seed=0)].append(row)
        progress = progress._replace(streams=rows if streams is None else streams)
        for choice, members in alike.items():
            seeds = [int(choices[row].seed) for row in members]
            chosen[members] = _choose_alike(logits, choice, progress, members, seeds)

    log[lengths.to(log.device) % len(log), rows.to(log.device)] = chosen.to(log.device)
    chosen.masked_fill_((chosen < 0) | (chosen >= marks.shape[1]), 0)  # a pad token need not be one that the model has
    tokens[:, 0] = chosen
    finished |= (marks[rows, chosen] & ENDS).bool()
    marks[rows, chosen] |= SEEN


def _choose_alike(
    logits: Tensor, choice: Choice, progress: Progress, rows: slice | list[int], seeds: list[int] | None
) -> Tensor:
    """The tokens of some rows whose choices differ at most in their seeds. Without those, torch's generator draws."""
    lengths, streams, noise = progress.lengths[rows], progress.streams, None
    scores = adjusted(logits[rows], choice, lengths - 1, progress.marks[rows])
    if choice.samples and seeds is not None and streams is not None:
        noise = noise_for(seeds, streams[rows], lengths - 1, scores)
    return choose_from(scores, choice, noise).masked_fill_(progress.finished[rows], int(choice.pad_token))


def in_full(logits: Tensor, vocabulary: Tensor | None, marks: Tensor) -> Tensor:
    """With a logit for every token."""
    if vocabulary is None:
        return logits
    return logits.new_full(marks.shape, -torch.inf).index_copy_(1, vocabulary.long(), logits)


def adjusted(logits: Tensor, choice: Choice, lengths: Tensor, marks: Tensor) -> Tensor:
    scores = logits.float()
    if choice.penalty != 1:
        penalised = torch.where(scores < 0, scores * choice.penalty, scores / choice.penalty)
        scores = torch.where((marks & SEEN).bool(), penalised, scores)
    if (too_short := lengths + 1 < choice.least_length).any():
        scores = scores.masked_fill((marks & ENDS).bool() & too_short[:, None], -torch.inf)
    return scores


def choose_from(scores: Tensor, choice: Choice, noise: Tensor | None) -> Tensor:
    return _draw(scores / choice.temperature, choice, noise) if choice.samples else scores.argmax(1)


def noise_for(seeds: list[int], streams: Tensor, lengths: Tensor, scores: Tensor) -> Tensor:
    """An exponential variate for each score, which depends on the row's seed, its stream and its length alone."""
    keys = list(zip(seeds, streams.tolist(), (lengths + 1).tolist(), strict=True))
    generator = torch.Generator(scores.device)
    rows = {
        key: scores.new_empty(scores.shape[1]).exponential_(generator=generator.manual_seed(hash(key)))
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
