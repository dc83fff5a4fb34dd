"""What some families do to their queries and keys before attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.models.linear import Shard
from ds_ops.options import Norm


class QueryScale(NamedTuple):
    """Sharpens attention in long texts: a query grows by 1 + growth x log(1 + the whole periods before it)."""

    growth: float
    period: int

    def at(self, positions: Tensor) -> Tensor:
        """float32 [B or 1, S, 1, 1]."""
        periods = positions.clamp(min=0) // self.period  # padding may stand at -1
        return periods.float().log1p_().mul_(self.growth).add_(1)[:, :, None, None]


class WideNorms(NamedTuple):
    """RMS norms of Q and of K, each over all of a token's heads together."""

    query: Norm
    key: Norm
    shard: Shard | None  # of the heads. The norms' weights are whole on every rank

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Of Q [B, S, H, D] and K [B, S, Hkv, D]."""
        rows, norms = (q.flatten(2), k.flatten(2)), (self.query, self.key)
        normed = list(map(ops.normalize, rows, norms)) if self.shard is None else _over_ranks(rows, norms, self.shard)
        return normed[0].view(q.shape), normed[1].view(k.shape)


def _over_ranks(rows: tuple[Tensor, ...], norms: tuple[Norm, ...], shard: Shard) -> list[Tensor]:
    """Each rank has a share of the rows [B, S, width], so the ranks add up their sums of squares."""
    squares = torch.stack([row.float().square().sum(2, keepdim=True) for row in rows])
    shard.all_reduce(squares)
    normed = []
    for row, (_, weight, _, eps, _), total in zip(rows, norms, squares, strict=True):
        assert weight is not None
        own = weight.narrow(0, shard.inputs.start * len(weight) // sum(shard.widths), row.shape[2])
        normed.append((row * (total / len(weight) + eps).rsqrt() * own).to(row.dtype))
    return normed
