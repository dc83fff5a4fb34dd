"""The device's side of continuous batching: a pass, and then the choice of its tokens. Neither waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import PagedStore
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.models.linear import Head
from ds_ops.options import Progress
from ds_ops.runtime.paged.drafting import DraftInputs, DraftMemory, Entries, PagedDrafter
from ds_ops.runtime.paged.passes import PagedPass, PassInputs, PassLimits
from ds_ops.runtime.paged.scores import SCORED_ROWS, Adjustments, LogProbabilities
from ds_ops.runtime.paged.transfer import download, upload
from ds_ops.runtime.sampling import new_scratch, on_scratch


class PoolSize(NamedTuple):
    pages: int
    slots: int = 0  # for recurrent states


class PromptScoring(NamedTuple):
    """Of the last of a pass's results. Those before them are drawn from."""

    tokens: np.ndarray  # int64: the one that follows each
    top: int


class Draw(NamedTuple):
    """How the rows of the last pass choose their tokens."""

    choices: np.ndarray  # float64 [rows, fields of `Choice`]
    lengths: np.ndarray  # int32 [rows]: a row's noise follows from this and its seed
    adjustments: Adjustments
    scored_rows: np.ndarray  # int64: those that ask for log-probabilities
    top: int


class Outcome(NamedTuple):
    """On the host, once `wait` has returned."""

    tokens: Tensor | None  # int64 [rows], negative where the scores are no distribution
    scores: Tensor | None  # [rows]: those of the tokens, which are not finite where a greedy row's are broken
    logprobs: list[LogProbabilities]
    prompt_logprobs: list[LogProbabilities]
    event: torch.cuda.Event | None

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class Drafts(NamedTuple):
    tokens: Tensor  # int64 [B, drafts], on their way to the host
    event: torch.cuda.Event | None

    def read(self) -> list[list[int]]:
        if self.event is not None:
            self.event.synchronize()
        return self.tokens.tolist()


class PagedRunner:
    """The two halves are apart so that the host can read the last step's tokens, which a draw needs, during a pass."""

    def __init__(
        self,
        decoder: Decoder,
        head: Head,
        drafter: Drafter | None,
        pool: PoolSize,
        limits: PassLimits,
        adapted: Decoder | None = None,
    ) -> None:
        """`adapted` is the decoder with all the adapters that sequences may pick."""
        self.decoder, self.head = decoder, head
        self._store, self._limits = PagedStore(decoder.keeps, *pool), limits
        self._draft_memory = drafter and DraftMemory(drafter, pool.pages)
        self._taps = drafter.eagle.taps if drafter and drafter.eagle else ()
        self._pass = PagedPass(decoder, self._store, limits, self._taps, adapted)
        self._drafter = self._paged(drafter)
        self._scratch = new_scratch(0, head.vocabulary, decoder.device)
        self._logits: Tensor | None = None
        self._prompt_logprobs: list[LogProbabilities] = []

    @property
    def graph_misses(self) -> int:
        return self._pass.graphs.misses + (0 if self._drafter is None else self._drafter.graphs.misses)

    def change_weights(self, decoder: Decoder, head: Head, drafter: Drafter | None, adapted: Decoder | None) -> None:
        """The store stays, so its contents must be forgotten. No token of the last pass may be fed to the next."""
        if decoder is not self.decoder or adapted is not self._pass.adapted:
            self._pass = PagedPass(decoder, self._store, self._limits, self._taps, adapted)
        self.decoder, self.head = decoder, head
        self._drafter = self._paged(drafter)

    def catch_up(self, entries: Entries) -> None:
        assert self._drafter is not None
        self._drafter.catch_up(entries)

    def draft(self, inputs: DraftInputs) -> Drafts:
        """Leaves them where the next pass finds them, one sequence's after the other's."""
        assert self._drafter is not None
        drafts = self._pass.chosen[: len(inputs.lengths) * inputs.drafts].view(-1, inputs.drafts)
        self._drafter.draft(inputs, drafts)
        return Drafts(download(drafts), _event_on(drafts.device))

    def forward(self, inputs: PassInputs, scoring: PromptScoring | None) -> None:
        hidden = self._pass(inputs)
        if self._taps and self._drafter is not None:
            self._drafter.keep_states(inputs, self._pass.tapped[: len(inputs.tokens)])
        drawn = len(hidden) - (0 if scoring is None else len(scoring.tokens))
        self._logits = self.head(hidden[None, :drawn])[0] if drawn else None
        self._prompt_logprobs = []
        if scoring is not None:
            following = upload(scoring.tokens, hidden.device)[:, None]
            for states, tokens in zip(hidden[drawn:].split(SCORED_ROWS), following.split(SCORED_ROWS), strict=True):
                self._prompt_logprobs.append(LogProbabilities.of(self.head(states[None])[0], tokens, scoring.top))

    def accept(self, counts: np.ndarray) -> None:
        self._pass.accept(counts)

    def choose(self, draw: Draw) -> Outcome:
        """Leaves the tokens where the next pass finds them."""
        device, logits, self._logits = self.decoder.device, self._logits, None
        tokens, own_scores, logprobs = None, None, []
        if logits is not None:
            scores, progress = draw.adjustments.apply(logits), self._progress_for(draw)
            ops.choose(scores, progress)
            tokens, own_scores = download(progress.log[0]), download(scores.gather(1, progress.tokens)[:, 0])
            del scores
            for start in range(0, len(draw.scored_rows), SCORED_ROWS):
                rows = upload(draw.scored_rows[start : start + SCORED_ROWS], device)
                logprobs.append(LogProbabilities.of(logits[rows], progress.tokens[rows], draw.top))
        return Outcome(tokens, own_scores, logprobs, self._prompt_logprobs, _event_on(device))

    def _paged(self, drafter: Drafter | None) -> PagedDrafter | None:
        if drafter is None or self._draft_memory is None:
            return None
        return PagedDrafter(drafter, self._draft_memory, self.decoder, self._store, self._limits, self.head.vocabulary)

    def _progress_for(self, draw: Draw) -> Progress:
        rows, device = len(draw.lengths), self.decoder.device
        if rows > len(self._scratch.tokens):
            self._scratch = new_scratch(2 ** (rows - 1).bit_length(), self.head.vocabulary, device)
        choices, lengths = upload(draw.choices, device), upload(draw.lengths, device)
        return on_scratch(self._scratch, choices, self._pass.chosen[:rows, None], lengths)


def _event_on(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
