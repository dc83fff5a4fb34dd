"""A rank's share of the work. Under tensor parallelism the first rank sends each of its calls to the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_ops.batching.channel import channel_of
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.models.linear import Head
from ds_ops.runtime.paged.drafting import DraftInputs, Entries
from ds_ops.runtime.paged.passes import PassInputs, PassLimits
from ds_ops.runtime.paged.runner import Drafts, Draw, Outcome, PagedRunner, PoolSize, PromptScoring
from ds_ops.torch_compat import version_of

ModelReading = Callable[[], tuple[Decoder, Head]]  # gives the model as it is now
DrafterReading = Callable[[Decoder], Drafter | None]  # gives the drafter for that target
AdapterReading = Callable[[Decoder], Decoder | None]  # gives it with all adapters that requests may pick


class Worker:
    """Owns the runner, and follows the model's weights."""

    def __init__(
        self,
        model: nn.Module,
        read: ModelReading,
        read_drafter: DrafterReading,
        read_adapters: AdapterReading,
        pool: PoolSize,
        limits: PassLimits,
        group: Any,
    ) -> None:
        """`group` is that of the ranks that share the model."""
        decoder, head = read()
        self._model, self._read, self._keeps = model, read, decoder.keeps
        self.device, self.vocabulary = decoder.device, head.vocabulary
        self._read_drafter, drafter = read_drafter, read_drafter(decoder)
        self._drafter_keeps = drafter and drafter.decoder.keeps
        self._read_adapters = read_adapters
        self._note_weights(decoder, head)
        with torch.inference_mode(False):  # the caller's mode does not reach the loop's thread
            self._runner = PagedRunner(decoder, head, drafter, pool, limits, read_adapters(decoder))
        self._channel = group and channel_of(group, self.device)
        self.is_first = group is None or dist.get_rank(group) == 0
        self._is_in_step = True  # with the other ranks: no call has failed half way

    @property
    def graph_misses(self) -> int:
        """It rises with each pass that is slower than later ones of its shape will be."""
        return self._runner.graph_misses

    def has_new_weights(self, reads_values: bool) -> bool:
        """Since they were last taken. Only by reading the values does it see a write through `.data`."""
        is_new = self._identify(*self._read()) != self._identity
        return is_new or (reads_values and _checksum(self._parameters) != self._checksum)

    def take_weights(self) -> None:
        with self._on_all_ranks("take_weights"):
            decoder, head = self._read()
            if (decoder.keeps, head.vocabulary) != (self._keeps, self.vocabulary):
                raise ValueError(
                    "the model's layers, vocabulary, cache, dtype or device have changed: make a new Batcher"
                )
            drafter = self._read_drafter(decoder)  # which may share weights with its target
            if (drafter and drafter.decoder.keeps) != self._drafter_keeps:
                raise ValueError("the drafter's layers or cache have changed: make a new Batcher")
            self._note_weights(decoder, head)
            self._runner.change_weights(decoder, head, drafter, self._read_adapters(decoder))

    def catch_up(self, entries: Entries) -> None:
        with self._on_all_ranks("catch_up", entries):
            self._runner.catch_up(entries)

    def draft(self, inputs: DraftInputs) -> Drafts:
        with self._on_all_ranks("draft", inputs):
            return self._runner.draft(inputs)

    def forward(self, inputs: PassInputs, scoring: PromptScoring | None) -> None:
        with self._on_all_ranks("forward", inputs, scoring):
            self._runner.forward(inputs, scoring)

    def choose(self, draw: Draw) -> Outcome:
        """Every rank has the same logits and seeds, and so chooses the same tokens."""
        with self._on_all_ranks("choose", draw):
            return self._runner.choose(draw)

    def accept(self, counts: np.ndarray) -> None:
        """Ends a round, in which each sequence has stored that many tokens."""
        if self._keeps.states is not None:
            with self._on_all_ranks("accept", counts):
                self._runner.accept(counts)

    def share(self, value: Any) -> None:
        """Makes the other ranks' `follow` return it."""
        self._send("share", value)

    def follow(self) -> Any:
        """Repeats the first rank's calls, until it shares a value. None if it closes instead."""
        while self._is_in_step:
            self._is_in_step = False
            name, *arguments = self._channel.receive()
            if name == "close":
                break
            self._is_in_step = True
            if name == "share":
                return arguments[0]
            with torch.inference_mode(False), torch.no_grad():
                getattr(self, name)(*arguments)
        return None

    def close(self) -> None:
        """Frees the pool and the graphs."""
        with suppress(RuntimeError):  # a rank or a device that is lost needs no farewell
            if self._is_in_step:
                self._send("close")
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
        self._is_in_step = False
        for name in ("_runner", "_model", "_parameters", "_identity", "_read", "_read_drafter", "_read_adapters"):
            vars(self).pop(name, None)

    def _note_weights(self, decoder: Decoder, head: Head) -> None:
        self._parameters = list(self._model.parameters())
        self._identity, self._checksum = self._identify(decoder, head), _checksum(self._parameters)

    def _identify(self, decoder: Decoder, head: Head) -> object:
        """It changes with a new module or tensor, and with each write in place that does not go through `.data`."""
        return decoder, head.identity(), [version_of(each) for each in self._parameters if not each.is_inference()]

    @contextmanager
    def _on_all_ranks(self, *call: Any) -> Iterator[None]:
        self._is_in_step = False
        self._send(*call)
        yield
        self._is_in_step = True

    def _send(self, *message: Any) -> None:
        if self._channel is not None and self.is_first:
            self._channel.send(message)


def _checksum(weights: list[nn.Parameter]) -> list[int]:
    """It takes as long as a decode step, and waits for the device."""
    return torch.stack([_as_integers(each.detach()).sum() for each in weights]).tolist()


def _as_integers(weight: Tensor) -> Tensor:
    """In 64 bits where they fit, since torch would copy narrower ones to sum them."""
    flat = weight.reshape(-1)
    is_whole = flat.nbytes % 8 == 0 and flat.storage_offset() * flat.itemsize % 8 == 0 and flat.stride(0) == 1
    return flat.view(torch.int64 if is_whole else {1: torch.int8, 2: torch.int16}.get(flat.itemsize, torch.int32))
