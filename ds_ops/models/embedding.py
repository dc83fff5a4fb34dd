"""From tokens and their positions to the residual stream."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.models.batch import Batch
from ds_ops.models.linear import Linear
from ds_ops.options import Norm


class Embedding(NamedTuple):
    table: Tensor
    scale: Tensor | None
    norm: Norm | None
    projection: Linear | None
    position_table: Tensor | None
    position_offset: int  # that table's row for position 0
    position_range: range | None  # of a model that has a table of positions or of their sines
    input_scale: float = 1.0  # unlike `scale`, also of embeddings that the caller gives

    def __call__(self, batch: Batch) -> Tensor:
        """A tensor of its own, which the layers may overwrite. An id outside the table gives NaN."""
        if batch.tokens.dim() == 3:
            hidden = batch.tokens.clone(memory_format=torch.contiguous_format)
        else:
            hidden = ops.embed(self.table, batch.tokens)
            if self.scale is not None:
                hidden *= self.scale.to(hidden.dtype)
        if self.input_scale != 1:
            hidden *= self.input_scale
        if self.norm is not None:
            hidden = ops.normalize(hidden, self.norm)
        if self.projection is not None:
            hidden = self.projection(hidden)
        if self.position_table is not None:
            hidden = ops.embed(self.position_table, batch.positions, offset=self.position_offset, add_to=hidden)
        return hidden

    def check_tokens(self, ids: Tensor) -> None:
        check_token_ids(ids, len(self.table))

    def check_positions(self, *positions: int) -> None:
        for position in positions:
            if self.position_range is not None and position not in self.position_range:
                raise ValueError(
                    f"the model has positions 0 to {self.position_range[-1]}, and this call needs {position}: "
                    "shorten the prompt or the output, or check position_ids"
                )

    def clamp_positions(self, positions: Tensor) -> Tensor:
        """For tokens that are only proposed, and may stand past the end of the model's table."""
        return positions if self.position_range is None else positions.clamp(0, self.position_range[-1])


def check_token_ids(ids: Tensor, vocabulary: int) -> None:
    """This waits for the device."""
    for token in torch.stack((ids.amin(), ids.amax())).tolist():  # aminmax would copy an expanded batch
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"input_ids holds {token}, and the model has tokens 0 to {vocabulary - 1}: "
                "use the model's own tokenizer, or call resize_token_embeddings after adding tokens"
            )
