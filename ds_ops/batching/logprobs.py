"""From the log-probabilities that a pass has downloaded to those of each request."""

from collections.abc import Iterator

from ds_ops.batching.request import Score
from ds_ops.runtime.paged.scores import LogProbabilities

_Row = tuple[float, list[int], list[float]]


def rows_of(parts: list[LogProbabilities]) -> Iterator[_Row]:
    for own, top_tokens, top in parts:
        yield from zip(own[:, 0].tolist(), top_tokens.tolist(), top.tolist(), strict=True)


def score_of(row: _Row, top: int | None) -> Score:
    """With the `top` likeliest tokens. A row has as many as any request of its pass has asked for."""
    own, tokens, logprobs = row
    return own, dict(zip(tokens[: top or 0], logprobs, strict=False))
