"""The decoder that every family runs on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from ds_ops import ops
from ds_ops.models.families import Family
from ds_ops.models.rotary import rotation
from ds_ops.models.weights import Layer, part, read_layer, read_norm
from ds_ops.options import Options

# Given a layer's index and its new K, the layer's K and V caches [B, Hkv, T, D]; the new tokens go to the last S slots.
Caches = Callable[[int, Tensor], tuple[Tensor, Tensor]]


class Decoder:
    """A transformers model without its head, computed from the model's own weights. It keeps no state."""

    def __init__(self, model: nn.Module, family: Family) -> None:
        self.embedding: nn.Embedding = part(model, family.embedding)
        self.position_table: nn.Embedding | None = part(model, family.position_table) if family.position_table else None
        self.rotary: Any = part(model, family.rotary) if family.rotary else None
        self.layers = [read_layer(layer, family) for layer in part(model, family.layers)]
        self.final_norm = read_norm(part(model, family.final_norm), family)
        self.device, self.dtype = self.final_norm.weight.device, self.final_norm.weight.dtype
        self._qkv_by_head = family.qkv_by_head
        self._gated = len(family.mlp_input) == 2

    def __call__(
        self, hidden: Tensor, past: int, positions: Tensor | None, mask: Tensor | None, caches: Caches
    ) -> Tensor:
        """The last hidden states of S embedded tokens [B, S, hidden size] that follow `past` cached ones.

        `positions` is int64 [B or 1, S]; None counts on from `past`. `mask` is bool [B or 1, 1, 1, T].
        """
        batch, tokens, _ = hidden.shape
        if (table := self.position_table) is not None:
            hidden = hidden + (table.weight[past : past + tokens] if positions is None else table(positions))
        turn = None if self.rotary is None else rotation(self.rotary, hidden, past, positions)

        for index, layer in enumerate(self.layers):
            q, k, v = self._split(linear(layer.attention_norm(hidden), *layer.qkv), layer, batch, tokens)
            options = Options(layer.scale, causal=True, mask=mask)
            context = ops.attend_cached(q, *caches(index, k), k, v, None, turn, options)
            attended = hidden + linear(context.flatten(2), *layer.attention_output)
            hidden = attended + self._mlp(hidden if layer.parallel_residual else attended, layer)
        return self.final_norm(hidden)

    def _split(self, qkv: Tensor, layer: Layer, batch: int, tokens: int) -> tuple[Tensor, ...]:
        """Q [B, S, H, D], and K and V [B, S, Hkv, D], as views."""
        if self._qkv_by_head:
            return qkv.view(batch, tokens, layer.heads, 3, layer.head_size).unbind(3)
        heads = (layer.heads, layer.kv_heads, layer.kv_heads)
        return qkv.view(batch, tokens, -1, layer.head_size).split_with_sizes(heads, 2)

    def _mlp(self, hidden: Tensor, layer: Layer) -> Tensor:
        inner = linear(layer.mlp_norm(hidden), *layer.mlp_input)
        if self._gated:
            gate, gated = inner.chunk(2, 2)
            return linear(layer.activation(gate) * gated, *layer.mlp_output)
        return linear(layer.activation(inner), *layer.mlp_output)
