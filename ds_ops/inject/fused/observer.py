"""Follows ds_ops' loop for a call that asks for each step's scores or logits, or has extra stopping criteria."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from ds_ops.inject.fused.processors import TRUNCATIONS
from ds_ops.inject.fused.stopping import Stopping

STEP_OUTPUTS = ("output_scores", "output_logits")


def asked_outputs(config: Any, names: tuple[str, ...]) -> list[str]:
    """Those of these settings that take effect."""
    return [name for name in names if config.return_dict_in_generate and getattr(config, name)]


class StepObserver:
    """The loop's `Observer`. It only queues work on the device, unless a criterion or another rank makes it wait."""

    def __init__(self, prompt_ids: Tensor, processors: Any, config: Any, stopping: Stopping) -> None:
        asked = asked_outputs(config, STEP_OUTPUTS)
        self.scores: tuple[Tensor, ...] | None = () if "output_scores" in asked else None
        self.logits: tuple[Tensor, ...] | None = () if "output_logits" in asked else None
        self._ids, self._stopping, self._keeps_logits = prompt_ids, stopping, bool(asked)
        # `read_sampling` has made sure that the truncations come last.
        self._adjustments = [each for each in processors if type(each) not in TRUNCATIONS]
        self._truncations = [each for each in processors if type(each) in TRUNCATIONS]
        self._launched: deque[Tensor] = deque()  # the logits of the steps whose tokens have yet to come

    def take_logits(self, logits: Tensor) -> None:
        if self._keeps_logits:
            self._launched.append(logits.to(torch.float32, copy=True))

    def take_tokens(self, tokens: list[int], unpadded: set[int]) -> set[int]:
        logits = self._launched.popleft() if self._keeps_logits else None
        if self.logits is not None and logits is not None:
            self.logits += (logits,)
        if self.scores is not None or self._stopping.needs_device_ids:
            newest = self._column(tokens)
            if self.scores is not None and logits is not None:
                self.scores += (self._score(logits, newest, unpadded),)
            self._ids = torch.cat([self._ids, newest], 1)
        return self._stopping.stopped_rows(tokens, self._ids, self.scores)

    def _score(self, logits: Tensor, tokens: Tensor, unpadded: set[int]) -> Tensor:
        """The scores [B, V] from which `tokens` [B, 1] were chosen, by transformers' own processors."""
        scores = logits
        for processor in self._adjustments:
            scores = processor(self._ids, scores)
        if not self._truncations:
            return scores
        kept = scores
        for processor in self._truncations:
            kept = processor(self._ids, kept)
        # The kernel rounds differently, and may have drawn a token at the very edge that these cut off.
        is_drawn = self._column([row in unpadded for row in range(len(tokens))])
        places = tokens * is_drawn  # a pad token need not be one that the model has
        return kept.scatter_(1, places, torch.where(is_drawn, scores.gather(1, places), kept.gather(1, places)))

    def _column(self, values: list[Any]) -> Tensor:
        """[B, 1] on the device. A copy from memory that is not pinned could wait for the step that runs ahead."""
        on_host = torch.tensor(values, device="cpu", pin_memory=self._ids.is_cuda)
        return on_host.to(self._ids.device, non_blocking=True)[:, None]
