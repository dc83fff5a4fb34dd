"""From the log-probabilities that a pass has downloaded to those of each request."""

from collections.abc import Iterator

from ds_ops.batching.request import TopLogprobs
from ds_ops.runtime.paged.scores import LogProbabilities

Scored = tuple[float, TopLogprobs]  # a token's log-probability, and the likeliest tokens in its place
_Row = tuple[float, list[int], list[float]]


def rows_of(parts: list[LogProbabilities]) -> Iterator[_Row]:
    for own, top_tokens, top in parts:
        yield from zip(own[:, 0].tolist(), top_tokens.tolist(), top.tolist(), strict=True)


def cut(row: _Row, top: int | None) -> Scored:
    own, tokens, logprobs = row
    return own, dict(zip(tokens[: top or 0], logprobs, strict=False))
