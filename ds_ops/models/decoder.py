"""The decoder that every family runs on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.loading.family import Family, part
from ds_ops.loading.weights import read_norm, read_projection
from ds_ops.models import alibi
from ds_ops.models.layer import Layer
from ds_ops.models.rotary import read_rope
from ds_ops.models.tokens import check_token_ids
from ds_ops.ops import normalize, project
from ds_ops.ops.rotary import rotation_on
from ds_ops.options import Options, Rotation

# Given a layer's index, its rotation and options, and its new Q, K and V, it stores K and V and attends.
Attend = Callable[[int, Rotation | None, Options, Tensor, Tensor, Tensor], Tensor]
# The same for cross-attention, which has only Q.
Look = Callable[[int, Rotation | None, Options, Tensor], Tensor]
Rotations = dict[str | None, Rotation]  # by layer type, and without positions


class Inputs(NamedTuple):
    """S new tokens of each sequence, among T."""

    tokens: Tensor  # ids [B, S], or embeddings [B, S, width]
    positions: Tensor  # int64 [B or 1, S]
    mask: Tensor | None = None  # bool [B or 1, 1, 1, T or more]; None without padding
    key_bias: Tensor | None = None  # as in `Options`
    ancestors: Tensor | None = None  # likewise


class Decoder:
    """A transformers model without its head, computed from the model's own weights. It keeps no state."""

    def __init__(self, model: Any, family: Family) -> None:
        config, modules = model.config, part(model, family.layers)
        types = part(config, family.layer_types) or [None] * len(modules)
        self.family = family
        self.layers = [Layer(module, kind, config, family) for module, kind in zip(modules, types, strict=False)]
        weight = self.layers[0].attention.input.weight
        self.device, self.dtype = weight.device, weight.dtype
        ropes = {kind: read_rope(model, family, kind, self.device) for kind in dict.fromkeys(types)}
        self.ropes = {kind: rope for kind, rope in ropes.items() if rope is not None}
        self.shard = self.layers[0].shard
        self.slopes = self._own_slopes() if family.alibi else None
        self.glimpse = part(model, family.glimpse)
        rotary = self.glimpse and self.glimpse.rotary
        self._glimpse_rotation = rotary and rotation_on(self.device, rotary, None)
        self.context: int | None = getattr(config, "max_position_embeddings", None)

        self._embedding = part(model, family.embedding)
        self.embedding_width: int = self._embedding.weight.shape[1]
        self._embedding_norm = read_norm(part(model, family.embedding_norm), family)
        self._position_table = None
        self.position_range: range | None = None  # of a model that has a table of positions
        if family.position_table:
            self._position_table = part(model, family.position_table).weight.detach()
            self.position_range = range(-family.position_offset, len(self._position_table) - family.position_offset)
        elif family.sine_table:
            self.position_range = range(len(part(model, family.sine_table)))
        self._final_norm = read_norm(part(model, family.final_norm), family)
        self._input_projection, self._output_projection = (
            read_projection(model, path) if path and part(model, path) is not None else None
            for path in (family.input_projection, family.output_projection)
        )

    def check_tokens(self, ids: Tensor) -> None:
        check_token_ids(ids, len(self._embedding.weight))

    def check_positions(self, *positions: int) -> None:
        """A row outside a table would be a CUDA fault."""
        for position in positions:
            if self.position_range is not None and position not in self.position_range:
                raise ValueError(
                    f"the model has positions 0 to {self.position_range[-1]}, and this call needs {position}: "
                    "shorten the prompt or the output, or check position_ids"
                )

    def nearest_known(self, positions: Tensor) -> Tensor:
        """For tokens that are only proposed, and may stand past the end of the model's table."""
        return positions if self.position_range is None else positions.clamp(0, self.position_range[-1])

    def rotations(self, positions: Tensor) -> Rotations:
        """For a call at these positions. Some rope types follow the largest of them."""
        return {kind: rope.at(positions) for kind, rope in self.ropes.items()}

    def __call__(
        self, inputs: Inputs, rotations: Rotations, attend: Attend, look: Look | None = None, *, last_only: bool = False
    ) -> Tensor:
        """The last hidden states [B, S, width], or with `last_only` [B, 1, width]."""
        turns = {kind: rotation._replace(positions=inputs.positions) for kind, rotation in rotations.items()}
        hidden = self._embed(inputs)
        terms = self.slopes, inputs.mask, inputs.key_bias, inputs.ancestors
        for index, layer in enumerate(self.layers):
            options = Options(layer.scale, True, layer.window, layer.softcap, *terms)
            attend_here = partial(attend, index, turns.get(layer.layer_type), options)
            look_here = look and partial(self._look, look, index, inputs)
            hidden = layer(hidden, attend_here, look_here, last_only and layer is self.layers[-1])
        if self._output_projection is not None:
            return project(hidden, self._output_projection, norm=self._final_norm)
        return hidden if self._final_norm is None else normalize(hidden, self._final_norm)

    def _look(self, look: Look, index: int, inputs: Inputs, queries: Tensor) -> Tensor:
        turn, size, options = self._glimpse_rotation, self.layers[index].head_size, Options(self.layers[index].scale)
        if self.glimpse is not None:
            turn = turn and turn._replace(positions=inputs.positions[:, -queries.shape[1] :])
            size, options = self.glimpse.head_size, Options(self.glimpse.scale, causal=True, mask=inputs.mask)
        return look(index, turn, options, queries.unflatten(2, (-1, size))).flatten(2)

    def _own_slopes(self) -> Tensor:
        if self.shard is None:
            return alibi.slopes(self.layers[0].heads, self.device)
        size, inputs = self.layers[0].head_size, self.shard.inputs
        return alibi.slopes(sum(self.shard.widths) // size, self.device)[:, inputs.start // size : inputs.stop // size]

    def _embed(self, inputs: Inputs) -> Tensor:
        """A tensor of its own, which the layers may overwrite."""
        tokens, positions = inputs.tokens, inputs.positions
        hidden = self._embedding(tokens) if tokens.dim() == 2 else tokens.clone(memory_format=torch.contiguous_format)
        if self._embedding_norm is not None:
            hidden = normalize(hidden, self._embedding_norm)
        if self._input_projection is not None:
            hidden = project(hidden, self._input_projection)
        if self._position_table is not None:
            offset = self.family.position_offset
            hidden += torch.embedding(self._position_table, positions + offset if offset else positions)
        return hidden
