"""What low-rank adapters add to a projection, in the form that the kernels and the fallback both take."""

from typing import NamedTuple

from torch import Tensor

NO_ADAPTER = -1


class LowRank(NamedTuple):
    """Adds scale x up(down(x)) to a linear layer's result. The weights are read where they lie."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Adapters(NamedTuple):
    """Some adapters of one `Projection`. `ops.adapters_of` makes it."""

    parts: tuple[tuple[LowRank | None, ...], ...]  # for each adapter, what it adds to each of the projection's weights
    outputs: tuple[int, ...]  # of each of those
    most_rank: int
    table: Tensor | None  # where the kernels find the parts; None if they cannot take them
