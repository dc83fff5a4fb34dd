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

    @property
    def attention(self) -> "SelfAttention":
        return self

    @property
    def graph_obstacle(self) -> None:
        return None

    def __call__(self, qkv: Tensor, batch: Batch, store: Store) -> Tensor:
        """From [B, S, (H + 2 x Hkv) x D] to [B, S, H x D]. The new K and V stay in the store."""
        return self.attend(*self._split(qkv), batch, store).flatten(2)

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, batch: Batch, store: Store) -> Tensor:
        """[B, S, H, D]. Without K and V, an earlier layer has stored the batch's."""
        rotation, images, window = batch.rotations.get(self.rope), batch.images, self.keeps.window
        rotation = rotation and rotation._replace(positions=batch.positions)
        angles, two_way = (None, None) if images is None else (images.angles, images.mask_for(window))
        terms = self.alibi_slopes, batch.mask if two_way is None else two_way, batch.key_bias, batch.ancestors
        options = Options(self.scale, two_way is None, window, self.softcap, *terms, batch.pages, sinks=self.sinks)
        if k is None:
            assert batch.totals is not None and self.query_norm is not None
            new = NewTokens(ops.normalize(q, self.query_norm), None, None, batch.totals, batch.cu_seqlens)
            return store.attend(self.layer, new, rotation, options)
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
        return store.attend(self.layer, new, rotation, options)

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
    turned = ops.rotate(heads, angles, interleaved=rotation.interleaved)
    if rotation.scale != 1:
        turned[..., : 2 * angles.shape[2]] *= rotation.scale
    return turned


class GatedAttention(NamedTuple):
    """Each query is followed by a gate of its size, whose sigmoid scales the head's result."""

    attention: SelfAttention

    @property
    def graph_obstacle(self) -> None:
        return None

    def __call__(self, projected: Tensor, batch: Batch, store: Store) -> Tensor:
        heads, (kv_heads, head_size, _) = self.attention.heads, self.attention.keeps
        pairs, k, v = projected.unflatten(2, (-1, head_size)).split_with_sizes((2 * heads, kv_heads, kv_heads), 2)
        return ops.gate(self.attention.attend(pairs[:, :, ::2], k, v, batch, store), pairs[:, :, 1::2]).flatten(2)


class SharingAttention(NamedTuple):
    """Gemma 4's. V is normed, and may come from K's projection. A layer with neither attends to an earlier one's."""

    attention: SelfAttention
    value_norm: Norm | None
    parts: int  # of Q, K and V, that many are projected

    @property
    def graph_obstacle(self) -> None:
        return None

    def __call__(self, projected: Tensor, batch: Batch, store: Store) -> Tensor:
        heads, (kv_heads, head_size, _) = self.attention.heads, self.attention.keeps
        q, *others = projected.unflatten(2, (-1, head_size)).split_with_sizes(
            (heads, kv_heads, kv_heads)[: self.parts], 2
        )
        k, v = (None, None) if self.value_norm is None else (others[0], ops.normalize(others[-1], self.value_norm))
        return self.attention.attend(q, k, v, batch, store).flatten(2)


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
