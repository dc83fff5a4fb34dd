"""The target's own samples as training text. They are drawn as the run goes, so it never runs out of new ones.

Drawing a sample and reading it cost the target several times what a step on it costs the drafter. So a pool on the
device holds the last few draws with the target's reading of them, and after each period a new one replaces the oldest.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ds_ops.runtime.prefill import CHUNK_TOKENS
from ds_ops.training.corpus import Examples, Rows, mixed, shuffled
from ds_ops.training.openings import Openings
from ds_ops.training.target import Reading, Target

_USES = 6  # of each sample
_TEMPERATURE = 0.7  # so that the text lies between greedy and sampled text
_MOST_ROWS = {"cuda": 1024, "cpu": 16}  # in a draw
_POOLED_DRAWS = {"cuda": 6, "cpu": 1}  # more put the uses of a sample further apart, and delay the first step


class SampleCorpus:
    def __init__(
        self, target: Target, length: int, batch_size: int, held_out: int, seed: int, steps: int | None
    ) -> None:
        self._target, self._length, self._batch_size, self._seed = target, length, batch_size, seed
        self._openings, at_once = Openings(target, length), _rows_at_once(target, length)
        batches, draws = max(at_once // batch_size, 1), _POOLED_DRAWS[target.device.type]
        if steps:  # a short run draws no more than it uses
            batches = min(batches, -(-steps // _USES))
            draws = min(draws, -(-steps // (_USES * batches)))
        self._draw_rows, self._period_steps = batches * batch_size, batches * _USES
        self._pool: list[Tensor] = []  # the fields of `Examples`
        self._pooled: list[int | None] = [None] * draws  # the draw in each part of the pool
        self._order: tuple[int, Tensor] | None = None  # a period, and the pool's rows for each of its steps
        self.held_out = self._draw(min(held_out, at_once), 0)

    def examples(self, step: int) -> Examples:
        period, index = divmod(step, self._period_steps)
        if self._order is None or self._order[0] != period:
            self._fill(period)
            rows, uses = len(self._pool[0]), self._period_steps * self._batch_size
            epochs = [shuffled(rows, self._seed, period * _USES + epoch) for epoch in range(-(-uses // rows))]
            self._order = period, torch.cat(epochs)[:uses].view(-1, self._batch_size).to(self._target.device)
        return self._take(self._order[1][index])

    def survey(self) -> Iterator[Examples]:
        self._fill(0)
        self._order = None
        yield self._take(slice(None))

    def _take(self, index: Tensor | slice) -> Examples:
        ids, counted, *reading = (field[index] for field in self._pool)
        return Examples(Rows(ids, counted), Reading(*reading))

    def _fill(self, period: int) -> None:
        """Draw 0 is the held-out one."""
        for draw in range(period + 1, period + 1 + len(self._pooled)):
            if self._pooled[part := draw % len(self._pooled)] != draw:
                self._store(self._draw(self._draw_rows, draw).to(self._target.device), part * self._draw_rows)
                self._pooled[part] = draw

    def _store(self, rows: Rows, start: int) -> None:
        at_once = max(2 * CHUNK_TOKENS // self._length, 1)
        for first in range(0, self._draw_rows, at_once):
            piece = rows.take(slice(first, first + at_once))
            fields = (*piece, *self._target.read(piece.ids))
            if not self._pool:
                self._pool = [each.new_empty(len(self._pooled) * self._draw_rows, *each.shape[1:]) for each in fields]
            for pooled, field in zip(self._pool, fields, strict=True):
                pooled.narrow(0, start + first, len(field)).copy_(field)

    def _draw(self, count: int, draw: int) -> Rows:
        """Rows that go on past an end token, so that they are nearly full. Their openings do not count."""
        torch.manual_seed(seed := mixed(self._seed, draw))
        openings = self._openings.draw(count, seed)
        longest, room = max(map(len, openings)), 3 * self._length // 4
        if draw == 0 and longest > room:
            raise ValueError(
                f"a chat with this target takes up to {longest} tokens before the answer: "
                f"give a --sequence-length of {2 * longest} or more"
            )
        openings = [opening[-room:] for opening in openings]  # one long request must not end a run
        lengths, new = torch.tensor([[len(opening)] for opening in openings]), self._length - min(longest, room)
        ids, positions = torch.zeros(count, self._length, dtype=torch.int64), torch.arange(self._length)
        ids[positions < lengths] = torch.tensor([token for opening in openings for token in opening])
        ids.scatter_(1, lengths + positions[:new], self._target.sample(openings, new, _TEMPERATURE))
        return Rows(ids, (positions >= lengths - 1) & (positions < lengths + new))


def _rows_at_once(target: Target, length: int) -> int:
    """On a GPU, their KV cache and the pool take at most a third of the memory that the target's weights leave."""
    most = _MOST_ROWS[target.device.type]
    if target.device.type == "cpu":
        return most
    layers = target.decoder.keeps.token_bytes()
    reading = layers[-1] + target.head.linear.inputs * target.decoder.dtype.itemsize
    token = sum(layers) + _POOLED_DRAWS["cuda"] * reading
    memory = torch.cuda.get_device_properties(target.device).total_memory - target.model.get_memory_footprint()
    return max(min(most, memory // (3 * length * token)), 1)
