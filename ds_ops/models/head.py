"""The language-model head."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ds_ops.models import shards
from ds_ops.models.family import Family, part
from ds_ops.models.weights import read_projection
from ds_ops.options import Projection


class Head(NamedTuple):
    projection: Projection
    softcap: float | None
    shard: shards.Shard | None

    @classmethod
    def of(cls, model: Any, family: Family) -> "Head":
        linear = model.get_output_embeddings()
        return cls(read_projection(linear), part(model.config, family.logit_softcap), shards.shard_of(linear))

    @property
    def vocabulary(self) -> int:
        return len(self.projection.weight)

    def identity(self) -> Hashable:
        tensors = [tensor for tensor in (self.projection.weight, self.projection.bias) if tensor is not None]
        return self.softcap, *((tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors)

    def __call__(self, hidden: Tensor) -> Tensor:
        """The logits [B, S, V]."""
        own = hidden if self.shard is None else hidden[..., self.shard.inputs]
        logits = shards.project(own, self.projection, self.shard)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)
