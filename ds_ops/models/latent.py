"""Latent attention, whose store holds one latent and one rotary key for a token, whatever the number of heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import LatentCall, LayerSpec, NewTokens, Store
from ds_ops.mixer_options import Latent
from ds_ops.models.batch import Batch
from ds_ops.models.linear import Linear
from ds_ops.options import Norm, Options

_ALIGNMENT = 8  # the kernels read that many channels at a time


class LatentAttention(NamedTuple):
    layer: int  # in the store
    latent: Latent
    query_size: int
    rotary_size: int
    scale: float
    interleaved: bool  # adjacent rotary channels turn together
    query_norm: Norm | None = None  # with these two, the layer's projection gives the queries in a lower rank
    query_projection: Linear | None = None

    @property
    def attention(self) -> None:
        return None

    @property
    def heads(self) -> int:
        return len(self.latent.up)

    @property
    def keeps(self) -> LayerSpec:
        return LayerSpec(1, self.latent.up.shape[2])

    @property
    def graph_obstacle(self) -> str | None:
        return ops.latent_obstacle(self.latent, self.query_size, self.rotary_size)

    def __call__(self, projected: Tensor, batch: Batch, store: Store) -> Tensor:
        """From the queries, the latent and the rotary key, side by side, to [B, S, H x Dv]."""
        sizes = self.keeps.head_size, self.rotary_size
        q, *stored = projected.split_with_sizes((projected.shape[2] - sum(sizes), *sizes), 2)
        if self.query_projection is not None:
            q = self.query_projection(q, self.query_norm)
        if (projected.shape[2] - sum(sizes)) % _ALIGNMENT:
            stored = [each.clone(memory_format=torch.contiguous_format) for each in stored]
        latents, rotary_keys = (each[:, :, None] for each in stored)
        rotation = batch.rotations[None]._replace(positions=batch.positions, interleaved=self.interleaved)
        call = LatentCall(self.latent, batch.long_chunks)
        new = NewTokens(q.unflatten(2, (self.heads, -1)), latents, rotary_keys, batch.lengths, batch.cu_seqlens, call)
        options = Options(self.scale, True, mask=batch.mask, block_table=batch.pages)
        return store.attend(self.layer, new, rotation, options).flatten(2)
