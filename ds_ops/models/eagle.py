"""The arithmetic of an EAGLE-3 drafter, which reads its target's hidden states.

Its entry i is the target's state at token i together with token i + 1. It stands at position i, and predicts token
i + 2. For a token that is only drafted, the drafter's own result takes the place of the target's state.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch
from ds_ops.models.decoder import Decoder
from ds_ops.models.linear import Linear
from ds_ops.options import Norm


@dataclass(frozen=True, eq=False)
class EagleDecoder(Decoder):
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    merger: Linear
    token_norm: Norm
    state_norm: Norm

    def merge(self, tapped: Tensor) -> Tensor:
        """The states [B, S, width] for what `Batch.taps` has collected."""
        return self.merger(tapped)

    def __call__(self, batch: Batch, store: Store) -> Tensor:
        """The states that follow the batch's `logit_rows`. It leaves `batch.states` as they are."""
        assert batch.states is not None
        [layer] = self.layers
        mixed = self._mix(batch, store)
        hidden = batch.select(batch.states).clone(memory_format=torch.contiguous_format)
        return layer.mlp(layer.mixer_branch.join(batch.select(mixed), hidden))

    def remember(self, batch: Batch, store: Store) -> None:
        """Only stores the entries."""
        self._mix(batch, store)

    def _mix(self, batch: Batch, store: Store) -> Tensor:
        assert batch.states is not None
        both = ops.normalize(self.embedding(batch), self.token_norm), ops.normalize(batch.states, self.state_norm)
        return self.layers[0].mixer(self.layers[0].mixer_branch.input(torch.cat(both, 2)), batch, store)
