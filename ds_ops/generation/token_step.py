"""A step that goes from token to next token: the decoder, the head and the choice."""

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.generation import graphs
from ds_ops.generation.step import Shape, Step
from ds_ops.models.decoder import Decoder, Rotations
from ds_ops.models.head import Head
from ds_ops.options import ENDS, SEEN, Choice, Progress

_LOGGED_STEPS = 2  # the one that the host reads, and the one that runs meanwhile


class TokenStep(Step):
    def __init__(self, decoder: Decoder, shape: Shape, rotations: Rotations, head: Head) -> None:
        super().__init__(decoder, shape, rotations)
        device = decoder.device
        self._head = head
        self._progress = Progress(
            choice=torch.zeros(len(Choice._fields), dtype=torch.float64, device=device),
            tokens=self.tokens,
            positions=self.positions,
            lengths=self.lengths,
            finished=torch.zeros(shape.batch, dtype=torch.bool, device=device),
            marks=torch.zeros(shape.batch, head.vocabulary, dtype=torch.uint8, device=device),
            log=torch.zeros(
                _LOGGED_STEPS, shape.batch, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
            ),
        )

    def start(self, choice: Choice, end_tokens: frozenset[int], seen: Tensor) -> None:
        """Begins new sequences, which hold the tokens `seen` [B, any number]."""
        progress = self._progress
        progress.choice.copy_(torch.tensor(choice, dtype=torch.float64, device="cpu"))
        if choice.samples and progress.choice.is_cuda:
            with graphs.no_capture:
                progress.choice[Choice._fields.index("seed")] = torch.randint(2**52, (), device=self.decoder.device)
        progress.finished.zero_()
        marks = progress.marks.zero_()
        if choice.penalty != 1:
            rows, columns = ((seen >= 0) & (seen < marks.shape[1])).nonzero(as_tuple=True)
            marks[rows, seen[rows, columns]] = SEEN
        for token in end_tokens:
            if 0 <= token < marks.shape[1]:
                marks[:, token] |= ENDS

    def finish(self, hidden: Tensor) -> Tensor:
        """Chooses the next tokens, and returns their logits [B, V]."""
        logits = self._head(hidden)[:, 0]
        ops.choose(logits, self._progress)
        return logits

    def chosen(self, length: int) -> list[int]:
        """The tokens that have `length` before them, once the device has chosen them."""
        return self._progress.log[length % _LOGGED_STEPS].tolist()
