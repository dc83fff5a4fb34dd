"""How well a drafter foresees the target's greedy choice on held-out text."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.models.glide import GlideLlamaForCausalLM
from ds_ops.runtime.defaults import DRAFTS
from ds_ops.training.blocks import drafter_states
from ds_ops.training.corpus import Rows
from ds_ops.training.loss import chunks, working_dtype
from ds_ops.training.target import Target

_ROWS_AT_ONCE = 8


class Acceptance(NamedTuple):
    agreement: float  # the share of the drafter's best tokens that are the target's too, over all places in a round
    tokens_per_pass: float  # the drafts accepted, and the target's own token: 1 to 6
    tokens: int  # that were judged

    def __str__(self) -> str:
        return f"{self.agreement:.1%} accepted, {self.tokens_per_pass:.2f} tokens a pass"


class Judge:
    """Both models read the text as it stands, so the figures are exact for the target's greedy text, and else near."""

    def __init__(self, target: Target, rows: Rows) -> None:
        self._rotation, self._counted = target.rotation(rows.ids.shape[1]), rows.counted
        self._batches = []
        for ids in rows.ids.to(target.device).split(_ROWS_AT_ONCE):
            reading = target.read(ids)
            hidden = reading.hidden.flatten(0, 1)
            best = [target.logits(hidden[chunk]).argmax(1) for chunk in chunks(len(hidden), target.head.weight)]
            self._batches.append((ids, reading, torch.cat(best).view_as(ids)))

    @torch.no_grad()
    def __call__(self, drafter: GlideLlamaForCausalLM) -> Acceptance:
        head = drafter.lm_head.weight.to(working_dtype(drafter.device))

        def agreements(offset: int) -> Tensor:
            found = []
            for ids, reading, best in self._batches:
                states = drafter_states(drafter, ids, reading, self._rotation, offset).flatten(0, 1).to(head.dtype)
                drafts = torch.cat([(states[chunk] @ head.T).argmax(1) for chunk in chunks(len(states), head)])
                if drafter.draft_vocabulary is not None:
                    drafts = drafter.draft_vocabulary[drafts]
                found.append(drafts.view_as(best) == best)
            return torch.cat(found).cpu() & self._counted

        by_offset = (
            [agreements(offset) for offset in range(DRAFTS)] if drafter.model.glimpse else [agreements(0)] * DRAFTS
        )
        agrees, tokens = torch.stack(by_offset, 1), int(self._counted.sum())
        passes = sum(map(_passes, agrees.tolist(), self._counted.tolist()))
        return Acceptance(int(agrees.sum()) / (DRAFTS * tokens), tokens / passes, tokens)


def _passes(agrees: list[list[bool]], counted: list[bool]) -> int:
    """The rounds that get through a row. `agrees[offset][position]` is for rounds that start at that offset."""
    position, passes = counted.index(True), 0
    end = position + sum(counted)
    while position < end:
        drafts = agrees[position % DRAFTS][position : position + DRAFTS]
        position += [*drafts, False].index(False) + 1
        passes += 1
    return passes
