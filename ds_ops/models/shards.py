"""A rank's share of a linear layer that DeepSpeed's AutoTP has split along its inputs."""

from typing import Any, NamedTuple

from deepspeed import comm
from deepspeed.module_inject.layers import LinearAllreduce
from torch import Tensor, nn

from ds_ops import ops
from ds_ops.options import Projection


class Shard(NamedTuple):
    group: Any
    rank: int  # in the group
    widths: tuple[int, ...]  # each rank's number of inputs

    @property
    def inputs(self) -> slice:
        start = sum(self.widths[: self.rank])
        return slice(start, start + self.widths[self.rank])


def shard_of(linear: nn.Module) -> Shard | None:
    if not isinstance(linear, LinearAllreduce):
        return None
    return Shard(linear.mp_group, linear.tp_index, tuple(linear._partition_sizes))


def project(x: Tensor, projection: Projection, shard: Shard | None, add_to: Tensor | None = None) -> Tensor:
    """`ops.project`, summed over the ranks. Only the first adds the bias and the residual, which all of them hold."""
    if shard is None:
        return ops.project(x, projection, add_to=add_to)
    if shard.rank:
        projection, add_to = projection._replace(biases=(None,)), None
    result = ops.project(x, projection, add_to=add_to)
    comm.inference_all_reduce(result, group=shard.group)
    return result
