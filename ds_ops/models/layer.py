"""One layer of the decoder: how it is read from transformers' module, and what it computes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ds_ops.loading.family import Family, part
from ds_ops.loading.weights import read_activation, read_norm, read_projection
from ds_ops.models import shards
from ds_ops.ops import normalize, project
from ds_ops.options import Norm, Projection


class Branch(NamedTuple):
    """An attention or the MLP, as seen from the residual stream."""

    norm: Norm | None
    input: Projection
    output: Projection
    output_norm: Norm | None


class Layer:
    def __init__(self, layer: Any, layer_type: str | None, config: Any, family: Family) -> None:
        def norm(path: str | None) -> Norm | None:
            return read_norm(part(layer, path), family)

        self.attention = Branch(
            norm(family.attention_norm),
            read_projection(layer, *family.qkv),
            read_projection(layer, family.attention_output)._replace(is_output=True),
            norm(family.attention_output_norm),
        )
        activation = read_activation(part(layer, family.activation))
        self.mlp = Branch(
            norm(family.mlp_norm),
            read_projection(layer, *family.mlp_input)._replace(activation=activation, gated=family.gated),
            read_projection(layer, family.mlp_output)._replace(is_output=True),
            norm(family.mlp_output_norm),
        )
        self._cross = None
        if (cross := part(layer, family.cross_attention)) is not None:
            projections = read_projection(cross, "q_proj"), read_projection(cross, family.cross_attention_output)
            self._cross = Branch(norm(family.cross_attention_norm), *projections, None)
        self.shard = shards.shard_of(part(layer, family.attention_output))  # the MLP's has the same group
        self.head_size: int = part(layer, family.head_size)
        self.heads = self.attention.output.weights[0].shape[1] // self.head_size
        self.kv_heads = (sum(map(len, self.attention.input.weights)) // self.head_size - self.heads) // 2
        self.layer_type = layer_type
        self.scale: float = part(layer, family.scale) or self.head_size**-0.5
        self.softcap: float | None = part(layer, family.softcap)
        self.window = _read_window(layer, layer_type, config, family)
        self._query_norm, self._key_norm = norm(family.query_norm), norm(family.key_norm)
        self._qkv_by_head = family.qkv_by_head
        self._norm_first = part(layer, family.norm_first)
        self._normed_residual = part(layer, family.normed_residual)
        self._parallel_residual = part(layer, family.parallel_residual)

    def __call__(
        self, hidden: Tensor, attend: Callable[..., Tensor], look: Callable[[Tensor], Tensor] | None, last_only: bool
    ) -> Tensor:
        """Takes the residual stream [B, S, hidden size] through the layer, and overwrites it on the way.

        With `last_only`, all S tokens reach `attend`, and only the last goes on from there.
        `look` is the cross-attention, from queries [B, S, H x D].
        """
        qkv, hidden = self._branch_off(hidden, self.attention)
        if last_only:
            hidden = hidden[:, -1:].contiguous()
        if self._parallel_residual:  # first, since two output projections in a row could not share an SM
            hidden = self._through_mlp(hidden)
        context = attend(*self._split(qkv)).flatten(2)
        hidden = self._rejoin(hidden, context[:, -1:].contiguous() if last_only else context, self.attention)
        if self._cross is not None and look is not None:
            queries, hidden = self._branch_off(hidden, self._cross)
            hidden = self._rejoin(hidden, look(queries), self._cross)
        return hidden if self._parallel_residual else self._through_mlp(hidden)

    def _through_mlp(self, hidden: Tensor) -> Tensor:
        inner, hidden = self._branch_off(hidden, self.mlp)
        return self._rejoin(hidden, inner, self.mlp)

    def _branch_off(self, hidden: Tensor, branch: Branch) -> tuple[Tensor, Tensor]:
        """The branch's first projection, and the residual stream."""
        norm = branch.norm if self._norm_first else None
        if norm is not None and self._normed_residual:
            hidden, norm = normalize(hidden, norm), None
        return project(hidden, branch.input, norm=norm), hidden

    def _rejoin(self, hidden: Tensor, inner: Tensor, branch: Branch) -> Tensor:
        if branch.output_norm is None:
            hidden = shards.project(inner, branch.output, self.shard, add_to=hidden)
        else:
            hidden = normalize(shards.project(inner, branch.output, self.shard), branch.output_norm, add_to=hidden)
        return hidden if self._norm_first or branch.norm is None else normalize(hidden, branch.norm)

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q [B, S, H, D], and K and V [B, S, Hkv, D]."""
        batch, tokens, _ = qkv.shape
        if self._qkv_by_head:
            q, k, v = qkv.view(batch, tokens, self.heads, 3, self.head_size).unbind(3)
        else:
            heads = (self.heads, self.kv_heads, self.kv_heads)
            q, k, v = qkv.view(batch, tokens, -1, self.head_size).split_with_sizes(heads, 2)
        if self._query_norm is not None and self._key_norm is not None:
            return normalize(q, self._query_norm), normalize(k, self._key_norm), v
        return q, k, v


def _read_window(layer: Any, layer_type: str | None, config: Any, family: Family) -> int | None:
    if family.window_mask:
        last_row = part(layer, family.window_mask)[0, 0, -1]
        return None if last_row.all() else int(last_row.sum())
    return part(config, family.window) if layer_type in (None, "sliding_attention") else None
