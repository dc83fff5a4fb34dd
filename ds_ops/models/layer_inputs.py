"""Gemma 4's per-layer embeddings: each token has a small input of its own for every layer."""

from typing import NamedTuple

from torch import Tensor

from ds_ops import ops
from ds_ops.models.batch import Batch
from ds_ops.models.linear import Linear
from ds_ops.options import Norm


class LayerInputs(NamedTuple):
    """They are the sum of a row of a table and a projection of the token's embedding."""

    table: Tensor  # [vocabulary, layers x size]
    table_scale: Tensor
    projection: Linear
    projection_scale: float
    norm: Norm  # of each layer's part of the projection
    scale: float  # of the sum
    layers: int

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """[B, S, layers, size]."""
        if batch.layer_embeddings is None:
            rows = ops.embed(self.table, batch.tokens).mul_(self.table_scale.to(self.table.dtype))
            rows = rows.unflatten(2, (self.layers, -1))
        else:
            rows = batch.layer_embeddings
        projected = self.projection(embeddings).mul_(self.projection_scale).view(rows.shape)
        return ops.normalize(projected, self.norm).add_(rows).mul_(self.scale)


class LayerInputBranch(NamedTuple):
    """Adds a layer's input to the residual stream, through a gate that the stream sets."""

    layer: int
    gate: Linear  # with its activation
    output: Linear
    norm: Norm
    sum_scale: Tensor | None  # as in a `Branch`

    def __call__(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        result = self.output(self.gate(hidden).mul_(inputs[:, :, self.layer]))
        return ops.normalize(result, self.norm, add_to=hidden, sum_scale=self.sum_scale)
