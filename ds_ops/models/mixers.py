"""The parts of a layer through which a token learns of others."""

from typing import NamedTuple

from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import LayerSpec, NewTokens, Store
from ds_ops.models.batch import Batch
from ds_ops.models.queries import WideNorms
from ds_ops.options import Norm, Options, Rotation


class SelfAttention(NamedTuple):
    layer: int  # in the store
    heads: int
    keeps: LayerSpec
    scale: float
    rope: str | None  # its entry in a batch's `rotations`, if there is one
    softcap: float | None
    alibi_slopes: Tensor | None
    query_norm: Norm | None
    key_norm: Norm | None
    qkv_by_head: bool  # the projection's outputs lie as [Hkv, its queries + 2, D], not as all of Q, then K, then V
    wide_norms: WideNorms | None = None  # in place of `query_norm` and `key_norm`
    sinks: Tensor | None = None

    def __call__(self, qkv: Tensor, batch: Batch, store: Store) -> Tensor:
        """From [B, S, (H + 2 x Hkv) x D] to [B, S, H x D]. The new K and V stay in the store."""
        rotation = batch.rotations.get(self.rope)
        rotation = rotation and rotation._replace(positions=batch.positions)
        terms = self.alibi_slopes, batch.mask, batch.key_bias, batch.ancestors
        images = batch.images
        causal = images is None or images.ahead is None  # else the decoder has put the order into the mask
        options = Options(self.scale, causal, self.keeps.window, self.softcap, *terms, batch.pages, sinks=self.sinks)
        q, k, v = self._split(qkv)
        angles = None if images is None else images.angles
        if self.query_norm is not None and self.key_norm is not None:
            if rotation is not None and angles is None and batch.query_scales is None:
                rotation = rotation._replace(norms=(self.query_norm, self.key_norm))
            else:
                q, k = ops.normalize_heads(q, self.query_norm, k, self.key_norm)
        if rotation is not None and angles is not None:
            q, k, rotation = _turned(q, angles, rotation), _turned(k, angles, rotation), None
        if batch.query_scales is not None:
            q *= batch.query_scales
        new = NewTokens(q, k, v, batch.lengths, batch.cu_seqlens)
        return store.attend(self.layer, new, rotation, options).flatten(2)

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q [B, S, H, D], and K and V [B, S, Hkv, D]."""
        (batch, tokens, _), (kv_heads, head_size, _) = qkv.shape, self.keeps
        if self.qkv_by_head:
            groups = qkv.view(batch, tokens, kv_heads, -1, head_size)
            # Q is copied if there are several groups of several heads, which then have no one stride.
            q, k, v = groups[:, :, :, :-2].flatten(2, 3), groups.select(3, -2), groups.select(3, -1)
        else:
            q, k, v = qkv.view(batch, tokens, -1, head_size).split_with_sizes((self.heads, kv_heads, kv_heads), 2)
        if self.wide_norms is not None:
            q, k = self.wide_norms(q, k)
        return q, k, v


def _turned(heads: Tensor, angles: Tensor, rotation: Rotation) -> Tensor:
    """For a rope that turns all of a head's channels."""
    turned = ops.rotate(heads, angles, interleaved=rotation.interleaved)
    return turned if rotation.scale == 1 else turned.mul_(rotation.scale)


class CrossAttention(NamedTuple):
    """Attends to a batch's `source`."""

    layer: int  # in the source's store
    head_size: int
    scale: float
    rotation: Rotation | None = None  # of the queries
    is_same_text: bool = False  # the source holds the batch's own sequences, so their order and padding apply

    def __call__(self, queries: Tensor, batch: Batch) -> Tensor:
        """From [B, S, H x D] to the same."""
        assert batch.source is not None
        rotation = self.rotation and self.rotation._replace(positions=batch.positions[:, -queries.shape[1] :])
        is_causal = self.is_same_text and not batch.source.is_past
        mask = batch.mask if self.is_same_text else None
        options = Options(self.scale, is_causal, mask=mask, block_table=batch.source.pages)
        new = NewTokens(queries.unflatten(2, (-1, self.head_size)), None, None, batch.source.lengths, batch.cu_seqlens)
        return batch.source.store.attend(self.layer, new, rotation, options).flatten(2)
