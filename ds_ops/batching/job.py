"""A request as the loop sees it: a sequence, and what becomes of each of its tokens."""

import struct
from array import array

import torch

from ds_ops.batching.request import FinishReason, Output, Score
from ds_ops.batching.sequence import Sequence
from ds_ops.batching.settings import Settings
from ds_ops.batching.text.grammar import Grammar
from ds_ops.batching.text.stream import TextStream

_SEEDS = 2**53  # a `Choice` travels in float64


class Job(Sequence):
    def __init__(
        self,
        prompt: "array[int]",
        most_tokens: int,
        settings: Settings,
        text: TextStream | None,
        grammar: Grammar | None,
    ) -> None:
        salt = settings.adapter.to_bytes(4) + settings.cache_salt  # K and V depend on the adapter
        super().__init__(prompt, most_tokens, settings.prompt_logprobs is not None, salt)
        self.settings, self.grammar, self._text = settings, grammar, text
        self.output = Output(len(prompt), text is not None, settings.logprobs, settings.prompt_logprobs)
        may_end_early = settings.end_tokens or settings.stop or grammar
        self.least_output = settings.least_tokens if may_end_early else most_tokens
        seed = settings.seed if settings.choice.samples else 0
        seed = int(torch.randint(_SEEDS, (), device="cpu")) if seed is None else seed % _SEEDS
        self.choice = struct.pack(f"{len(settings.choice)}d", *settings.choice._replace(seed=seed))
        penalties = settings.repetition_penalty != 1, settings.presence_penalty, settings.frequency_penalty
        self.is_adjusted = any((*penalties, settings.bias, settings.least_tokens, grammar))

    @property
    def made(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_streamed(self) -> bool:
        return self.output.is_streamed

    def take(self, token: int, logprobs: Score | None) -> None:
        """Passes its next token on, and ends the output if that is the last."""
        stream, grammar, text = self._text, self.grammar, ""
        end: FinishReason | None = None
        self.tokens.append(token)
        if token in self.settings.end_tokens:
            end = "stop"
            if stream is not None and self.settings.keeps_stop:
                text = stream.push(token, False)
        else:
            if stream is not None:
                text = stream.push(token, self.made >= self.settings.least_tokens)
            if grammar is not None:
                grammar.accept(token)
            if (stream is not None and stream.stopped) or (grammar is not None and grammar.is_complete):
                end = "stop"
            elif len(self.tokens) == self.limit:
                end = "length"
        if end is not None and stream is not None and not stream.stopped:
            text += stream.flush()
        self.output.cached_tokens = self.cached_tokens or 0
        self.output.add(token, text, logprobs, end)
