"""The decoder that every family runs on. It is arithmetic alone: `ds_ops.loading` builds it from a model."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.adapter_options import Adapters
from ds_ops.cache.store import Store, StoreSpec
from ds_ops.models.batch import Batch, Rotations
from ds_ops.models.delta import DeltaMixer
from ds_ops.models.embedding import Embedding
from ds_ops.models.images import two_way_mask
from ds_ops.models.layer import Layer
from ds_ops.models.layer_inputs import LayerInputs
from ds_ops.models.linear import Linear, Shard
from ds_ops.models.mixers import SelfAttention
from ds_ops.models.queries import QueryScale
from ds_ops.options import Norm, Rotation


class Rope(Protocol):
    def at(self, positions: Tensor) -> Rotation:
        """The frequencies for a call at these positions. Some rope types follow the largest of them."""

    def is_steady(self, shortest: int, longest: int) -> bool:
        """Whether a sequence keeps its frequencies while it grows from one length to the other."""


@dataclass(frozen=True, eq=False)
class Decoder:
    """A model without its head, on the model's own weights. It keeps no state."""

    name: str  # of its family
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    output_projection: Linear | None
    ropes: dict[str | None, Rope]  # by layer type
    keeps: StoreSpec
    query_scale: QueryScale | None = field(default=None, kw_only=True)
    layer_inputs: LayerInputs | None = field(default=None, kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.keeps.device

    @property
    def dtype(self) -> torch.dtype:
        return self.keeps.dtype

    @property
    def shard(self) -> Shard | None:
        """How the first layer's heads are split over ranks. All layers have the same group."""
        return self.layers[0].mixer_branch.output.shard

    @property
    def attentions(self) -> list[SelfAttention]:
        """Of the layers that have plain attention, in order."""
        return [attention for layer in self.layers if (attention := layer.mixer.attention) is not None]

    @property
    def net_width(self) -> int:
        """Of what a token brings to each delta net."""
        assert self.keeps.states is not None
        return self.layers[self.keeps.states.layers[0]].mixer_branch.input.outputs

    @property
    def adapters(self) -> list[Adapters]:
        """Those of each projection that has any."""
        linears = (each for layer in self.layers for each in (*layer.mixer_branch.linears, *layer.mlp.linears))
        return [linear.adapters for linear in linears if linear.adapters is not None]

    def rotations(self, positions: Tensor) -> Rotations:
        return {kind: rope.at(positions) for kind, rope in self.ropes.items()}

    def __call__(self, batch: Batch, store: Store) -> Tensor:
        """The last hidden states of the batch's `logit_rows`, [B, rows, width]. All its tokens join the store."""
        hidden, images = self.embedding(batch), batch.images
        batch = self._completed(batch, hidden)
        taps_result = batch.taps is not None and len(self.layers) in batch.taps.layers  # which needs all its rows
        for number, layer in enumerate(self.layers):
            if batch.taps is not None:
                batch.taps.offer(number, hidden)
            selects = layer is self.layers[-1] and not taps_result
            hidden = layer(hidden, batch, store, selects)
            if images is not None and (features := images.features_after(number)) is not None:
                hidden += batch.select(features) if selects else features
        if batch.taps is not None and taps_result:
            batch.taps.offer(len(self.layers), hidden)
            hidden = batch.select(hidden)
        if self.output_projection is not None:
            return self.output_projection(hidden, self.final_norm)
        return hidden if self.final_norm is None else ops.normalize(hidden, self.final_norm)

    def remember(self, batch: Batch, store: Store) -> None:
        """Only stores the batch's tokens, so the last layer ends at its mixer."""
        hidden, (*layers, last) = self.embedding(batch), self.layers
        batch = self._completed(batch, hidden)
        for layer in layers:
            hidden = layer(hidden, batch, store, False)
        last.mixer(last.mixer_branch.leave(hidden, batch.adapters)[0], batch, store)

    def memory_for_drafts(self, *tokens: int) -> Tensor | None:
        """The `drafted` of a batch with tokens of this shape. None for a decoder that needs none."""
        if self.keeps.states is None:
            return None
        return torch.empty(len(self.keeps.states.layers), *tokens, self.net_width, dtype=self.dtype, device=self.device)

    def accept(self, batch: Batch, store: Store, counts: Tensor) -> None:
        """Comes after a batch with `drafted`: moves the recurrent states past each sequence's first `counts` tokens."""
        for layer in self.layers:
            if isinstance(layer.mixer, DeltaMixer):
                layer.mixer.accept(batch, store, counts)

    def _completed(self, batch: Batch, embeddings: Tensor) -> Batch:
        """The batch with the fields that the decoder fills in, so that they are computed once for all layers."""
        if self.query_scale is not None:
            batch = batch._replace(query_scales=self.query_scale.at(batch.positions))
        if self.layer_inputs is not None:
            batch = batch._replace(layer_inputs=self.layer_inputs(embeddings, batch))
        if (images := batch.images) is not None and images.ahead is not None:
            two_way = two_way_mask(images.ahead, int(batch.lengths), batch.mask)
            batch = batch._replace(images=images._replace(two_way=two_way))
        return batch.with_totals() if self.keeps.shared else batch
