"""A step that goes from token to next token: the decoder, the head and the choice."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.batch import LAST_TOKEN, Batch
from ds_ops.models.decoder import Decoder
from ds_ops.models.linear import Head
from ds_ops.runtime import sampling
from ds_ops.runtime.prefill import prefill
from ds_ops.runtime.sampling import Sampling
from ds_ops.runtime.step import Shape, Step

_LOGGED_STEPS = 2  # the one that the host reads, and the one that runs meanwhile


class Observer(Protocol):
    """Follows a generation token by token, and may stop its sequences. A round shows it no logits."""

    def take_logits(self, logits: Tensor) -> None:
        """Gets a step's logits [B, V] right after its launch, which may be in vain. The next launch overwrites them."""

    def take_tokens(self, tokens: list[int], unpadded: set[int]) -> set[int]:
        """Gets a step's tokens, and the rows in which they are no padding. Returns the rows to stop."""


class Request(NamedTuple):
    """A rectangle of prompts to go on from."""

    prompt: Batch  # the part that the store lacks
    head: Head
    sampling: Sampling
    ids: Tensor | None = None  # the whole prompt, which speculation needs
    observer: Observer | None = None
    keeps_states: bool = False  # the workspace keeps the recurrent states after the prompt, for `rewind`


class TokenStep(Step):
    """`begin` and `launch` give an outcome in host memory, which `read` takes once the device has got that far."""

    most_gain = 1  # the tokens that a step can give a sequence

    def __init__(self, decoder: Decoder, shape: Shape, request: Request) -> None:
        super().__init__(decoder, shape, request.prompt)
        self.head = request.head
        self._observer: Observer | None = None
        log = torch.zeros(_LOGGED_STEPS, shape.rows, dtype=torch.int64, device="cpu", pin_memory=self.tokens.is_cuda)
        self.progress = sampling.new_progress(shape.rows, self.head.vocabulary, decoder.device)._replace(
            tokens=self.tokens, positions=self.positions, lengths=self.lengths, log=log
        )

    def begin(self, request: Request, workspace: GrowingWorkspace, most_tokens: int) -> Tensor:
        """Takes the prompt through the decoder, and chooses the first of at most `most_tokens`."""
        prompt, self._observer = request.prompt, request.observer
        if self.mask is not None:
            self.mask.fill_(True)
        self.start(prompt, workspace)  # first, since its copies from the host wait for the device
        sampling.start(self.progress, request.sampling, self.sequences)
        hidden = self._prefill(request, prompt._replace(logit_rows=LAST_TOKEN), workspace)
        dummies = self.shape.rows - self.sequences
        logits = self._choose(pad(hidden, (0, 0, 0, 0, 0, dummies)) if dummies else hidden)
        self.length = prompt.total_length
        return self._outcome(logits)

    def release(self) -> None:
        super().release()
        self._observer = None

    def make_room(self, workspace: GrowingWorkspace, slots: int, most: int) -> None:
        """For sequences of `slots` tokens, which will never pass `most`."""
        if slots > min(workspace.capacity, self.shape.limit):
            workspace.reserve(slots, most)
            if slots > self.shape.limit:
                with torch.inference_mode(False):
                    self.raise_limit(self.limit_for(self.shape.rows, slots))
            self.store.point_to(workspace, self.shape.limit)

    def launch(self) -> Tensor:
        logits = self.run()
        self.length += 1
        return self._outcome(logits)

    def finish(self, row: int) -> None:
        """The steps that are launched from now on choose the pad token for this sequence."""
        self.progress.finished[row].fill_(True)

    def replace_token(self, row: int, token: int) -> None:
        """The next step that is launched feeds this sequence `token`, in place of the one that was chosen last."""
        self.tokens[row].fill_(token if 0 <= token < self.head.vocabulary else 0)  # as `ops.choose` does for padding

    def read(self, outcome: Tensor) -> list[list[int]]:
        """Each sequence's new tokens."""
        return outcome[: self.sequences].tolist()

    def note_gains(self, gains: list[int]) -> None:
        """Comes after a launch's outcome is read, with the numbers of new tokens of the sequences that go on."""

    def forward(self) -> Tensor:
        """Returns the logits [rows, V]."""
        return self._choose(self.decoder(self.batch(), self.store))

    def _prefill(self, request: Request, prompt: Batch, workspace: GrowingWorkspace) -> Tensor:
        return prefill(self.decoder, prompt, workspace)

    def _choose(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)[:, 0]
        ops.choose(logits, self.progress)
        return logits

    def _outcome(self, logits: Tensor) -> Tensor:
        """Shows the logits to the observer, and gives the log's row, which `ops.choose` picks by the length."""
        if self._observer is not None:
            self._observer.take_logits(logits[: self.sequences])
        return self.progress.log[self.length % _LOGGED_STEPS, :, None]
