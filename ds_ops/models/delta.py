"""A gated delta net, in the place of a layer's attention."""

from typing import NamedTuple

from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import Store
from ds_ops.mixer_options import DeltaNet, DeltaRuns
from ds_ops.models.batch import Batch


class DeltaMixer(NamedTuple):
    layer: int  # among the store's states
    net: DeltaNet

    @property
    def attention(self) -> None:
        return None

    @property
    def graph_obstacle(self) -> str | None:
        return ops.delta_obstacle(self.net)

    def __call__(self, projected: Tensor, batch: Batch, store: Store) -> Tensor:
        if batch.real_tokens is not None:  # as in transformers, padding is zeros, at which the matrices still decay
            projected.masked_fill_(~batch.real_tokens[:, :, None], 0)
        if batch.drafted is not None:
            batch.drafted[self.layer] = projected
        runs = DeltaRuns(batch.lengths, batch.cu_seqlens, batch.state_slots, is_trial=batch.drafted is not None)
        return store.recur(self.layer, projected, self.net, runs)

    def accept(self, batch: Batch, store: Store, counts: Tensor) -> None:
        """Moves the states past the first `counts` tokens of a batch with drafts."""
        assert batch.drafted is not None
        runs = DeltaRuns(batch.lengths, None, batch.state_slots, accepted=counts)
        store.recur(self.layer, batch.drafted[self.layer], self.net, runs)
