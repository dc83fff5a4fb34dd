"""A step that goes from token to next token: the decoder, the head and the choice."""

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.models.decoder import Decoder, Rotations
from ds_ops.models.head import Head
from ds_ops.runtime.chooser import new_progress
from ds_ops.runtime.step import Shape, Step

_LOGGED_STEPS = 2  # the one that the host reads, and the one that runs meanwhile


class TokenStep(Step):
    def __init__(self, decoder: Decoder, shape: Shape, rotations: Rotations, head: Head) -> None:
        super().__init__(decoder, shape, rotations)
        self._head = head
        is_pinned = decoder.device.type == "cuda"
        self.progress = new_progress(shape.batch, head.vocabulary, decoder.device)._replace(
            tokens=self.tokens,
            positions=self.positions,
            lengths=self.lengths,
            log=torch.zeros(_LOGGED_STEPS, shape.batch, dtype=torch.int64, device="cpu", pin_memory=is_pinned),
        )

    def finish(self, hidden: Tensor) -> Tensor:
        """Chooses the next tokens, and returns their logits [B, V]."""
        logits = self._head(hidden)[:, 0]
        ops.choose(logits, self.progress)
        return logits

    def chosen(self, length: int) -> list[int]:
        """The tokens that have `length` before them, once the device has chosen them."""
        return self.progress.log[length % _LOGGED_STEPS].tolist()
