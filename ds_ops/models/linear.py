"""A model's linear layers, whole or as one rank's share."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.adapter_options import Adapters
from ds_ops.fallback import quantized
from ds_ops.options import Norm, Projection


class Shard(NamedTuple):
    """How a linear layer is split along its inputs."""

    group: Any
    rank: int  # in the group
    widths: tuple[int, ...]  # each rank's number of inputs
    all_reduce: Callable[[Tensor], object]

    @property
    def inputs(self) -> slice:
        start = sum(self.widths[: self.rank])
        return slice(start, start + self.widths[self.rank])


class Linear(NamedTuple):
    """Plain or quantised weights, with one call for any number of tokens."""

    projection: Projection
    shard: Shard | None = None
    adapters: Adapters | None = None

    @property
    def inputs(self) -> int:
        return self.projection.weights[0].shape[1]

    @property
    def whole_inputs(self) -> int:
        """Those of all ranks together."""
        return self.inputs if self.shard is None else sum(self.shard.widths)

    @property
    def own_inputs(self) -> slice:
        """Which of those this rank has."""
        return slice(0, self.inputs) if self.shard is None else self.shard.inputs

    @property
    def outputs(self) -> int:
        return sum(weight.shape[0] for weight in self.projection.weights) >> self.projection.gated

    @property
    def size(self) -> int:
        """The number of its weights."""
        return self.inputs * (self.outputs << self.projection.gated)

    def before(self, other: "Linear") -> "Linear":
        """The same, told that the other comes next."""
        weight = other.projection.weights[0]
        following = weight if isinstance(weight, Tensor) else weight.codes
        return self._replace(projection=self.projection._replace(following=following))

    def __call__(
        self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None, picks: Tensor | None = None
    ) -> Tensor:
        """As `ops.project` or `ops.project_adapted`, and summed over the ranks."""
        projection, shard, adapters = self
        if shard is not None and shard.rank:  # every rank holds the bias and the residual, and only the first adds them
            projection, add_to = projection._replace(biases=(None,)), None
        if adapters is None:
            result = ops.project(x, projection, norm=norm, add_to=add_to)
        else:
            result = ops.project_adapted(x, projection, adapters, picks, norm=norm, add_to=add_to)
        if shard is not None:
            shard.all_reduce(result)
        return result


class Head(NamedTuple):
    """The language-model head."""

    linear: Linear
    softcap: float | None
    scale: float = 1.0  # of the logits

    @property
    def vocabulary(self) -> int:
        return self.linear.outputs

    @property
    def weight(self) -> Tensor:
        """A quantised one is expanded, to float32."""
        (weight,) = self.linear.projection.weights
        return quantized.expand(weight, torch.float32) if self.linear.projection.is_quantized else weight

    def identity(self) -> Hashable:
        """All that a graph has recorded of the head."""
        (weight,), (bias,), *_ = self.linear.projection
        fields = weight if self.linear.projection.is_quantized else (weight,)
        tensors = [each for each in (*fields, bias) if isinstance(each, Tensor)]
        return self.softcap, self.scale, *((tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors)

    def __call__(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        """The logits [B, S, V], after `norm`."""
        if (shard := self.linear.shard) is not None:  # a rank has only some of the inputs, and the norm needs all
            hidden, norm = (hidden if norm is None else ops.normalize(hidden, norm))[..., shard.inputs], None
        logits = self.linear(hidden, norm)
        if self.scale != 1:
            logits *= self.scale
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)
