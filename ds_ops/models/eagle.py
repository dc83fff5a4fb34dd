"""The arithmetic of an EAGLE-3 drafter, which reads its target's hidden states.

Its entry i is the target's state at token i together with token i + 1. It stands at position i, and predicts token
i + 2. For a token that is only drafted, the drafter's own result takes the place of the target's state.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import Store
from ds_ops.models.batch import LAST_TOKEN, Batch
from ds_ops.models.decoder import Decoder
from ds_ops.models.linear import Linear
from ds_ops.options import Norm


@dataclass(frozen=True, eq=False)
class EagleDecoder(Decoder):
    """The first layer's Q, K and V are the sum of its own projection of a state, and `token_input` of a token."""

    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    merger: Linear
    tap_norm: Norm | None  # of each tapped state
    merger_norm: Norm | None  # of them all, side by side
    token_input: Linear
    token_norm: Norm
    normed_residual: bool  # the residual stream starts from the state's norm, not from the state

    def merge(self, tapped: Tensor) -> Tensor:
        """The states [B, S, width] for what `Batch.taps` has collected."""
        if self.tap_norm is not None:
            tapped = ops.normalize(tapped.unflatten(2, (len(self.taps), -1)), self.tap_norm).flatten(2)
        return self.merger(tapped, self.merger_norm)

    def __call__(self, batch: Batch, store: Store) -> Tensor:
        """The states that follow the batch's `logit_rows`. It leaves `batch.states` as they are."""
        first, *later = self.layers
        mixed, hidden = self._mix(batch, store)
        if not later:
            mixed, hidden = batch.select(mixed), batch.select(hidden)
        if not (self.normed_residual or (not later and isinstance(batch.logit_rows, Tensor))):  # else it is a copy
            hidden = hidden.clone(memory_format=torch.contiguous_format)
        hidden = first.mlp(first.mixer_branch.join(mixed, hidden))
        for layer in later:
            hidden = layer(hidden, batch, store, layer is later[-1])
        return hidden if self.final_norm is None else ops.normalize(hidden, self.final_norm)

    def remember(self, batch: Batch, store: Store) -> None:
        """Only stores the entries."""
        if len(self.layers) == 1:
            self._mix(batch, store)
        else:
            self(batch._replace(logit_rows=LAST_TOKEN), store)

    def _mix(self, batch: Batch, store: Store) -> tuple[Tensor, Tensor]:
        """The first layer's attention, and its residual stream."""
        hidden, branch = batch.states, self.layers[0].mixer_branch
        assert hidden is not None and branch.input_norm is not None
        if self.normed_residual:
            qkv, hidden = ops.project_with_norm(hidden, branch.input.projection, branch.input_norm)
        else:
            qkv = branch.input(hidden, branch.input_norm)
        qkv = self.token_input(self.embedding(batch), self.token_norm, add_to=qkv)
        return self.layers[0].mixer(qkv, batch, store), hidden
