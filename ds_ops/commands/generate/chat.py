"""What `python -m ds_ops generate --chat` does: one call of `generate` for each turn, with the cache of the last."""

import argparse
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ds_ops import inject
from ds_ops.batching.settings import chat_end_tokens
from ds_ops.batching.text.prompts import PromptReader
from ds_ops.batching.text.stream import check_tokenizer
from ds_ops.commands.console import say
from ds_ops.commands.generate.answer import Printer, note_if_cut, start
from ds_ops.commands.generate.source import checked_source
from ds_ops.inject.fused.generate import last_call
from ds_ops.inject.named_model import causal_model
from ds_ops.models.compat import CACHE_NAME


def chat(arguments: argparse.Namespace, messages: Iterable[str], sampling: dict[str, Any]) -> None:
    source = checked_source(arguments)
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(
            f"{source.model} has no chat template: give a model that was tuned to chat, "
            "or leave out --chat to have it continue a --prompt"
        )
    check_tokenizer(tokenizer)
    model = causal_model(source.model, source.dtype, arguments.weights, arguments.cache)
    engine, drafting = start(model, source, arguments)
    conversation = Conversation(engine, tokenizer, sampling | drafting, arguments.max_new_tokens)
    for message in messages:
        conversation.answer(message)
    if arguments.report:
        say(f"\n{inject.report(engine)}")


class Conversation:
    def __init__(self, engine: Any, tokenizer: Any, settings: dict[str, Any], max_new_tokens: int) -> None:
        """`settings` go to the engine's `generate`."""
        vocabulary = len(engine.module.get_input_embeddings().weight)
        self._settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "max_length": None, **settings}
        self._settings["eos_token_id"] = chat_end_tokens(engine.module.generation_config, tokenizer, vocabulary)
        self._engine, self._tokenizer, self._read = engine, tokenizer, PromptReader(tokenizer, vocabulary)
        self._messages: list[dict[str, str]] = []
        self._cache: DynamicCache | None = None
        self._cached: list[int] = []  # the tokens that it holds

    def answer(self, message: str) -> None:
        """Prints the answer. What Ctrl-C leaves of it stays in the chat."""
        self._messages.append({"role": "user", "content": message})
        prompt, printer = self._read(self._messages).tolist(), _TurnPrinter(self._tokenizer)
        try:
            with printer.heeding_ctrl_c():
                self._generate(prompt, printer)
            note_if_cut(len(printer.tokens), self._settings["max_new_tokens"])
        except _Interrupted:
            printer.end()
            say("[interrupted]")
        text = self._tokenizer.decode(printer.tokens, **printer.decode_kwargs)
        self._messages.append({"role": "assistant", "content": text})

    def _generate(self, prompt: list[int], printer: Printer) -> None:
        ids, cache = torch.tensor([prompt], device=self._engine.device), self._take_cache(prompt)
        # transformers refuses a cache beside a generation config that names a kind of cache.
        past = {} if cache is None else {CACHE_NAME: cache, "cache_implementation": None}
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **past}
        output = self._engine.generate(**inputs, **self._settings, streamer=printer, return_dict_in_generate=True)
        # transformers' own speculation cannot start from a filled cache, so the next turn would lose the drafter.
        can_resume = "assistant_model" not in self._settings or last_call(self._engine.module).tokens_per_pass
        if can_resume and isinstance(cache := output.get(CACHE_NAME), DynamicCache):
            self._cache, self._cached = cache, output.sequences[0, : cache.get_seq_length()].tolist()

    def _take_cache(self, prompt: list[int]) -> DynamicCache | None:
        """The last turn's, if it can be made to hold a start of the prompt. A turn that is interrupted leaves none.

        A template may rewrite earlier turns, and an answer's text may be read back as other tokens.
        """
        cache, cached, self._cache = self._cache, self._cached, None
        most = min(len(cached), len(prompt) - 1)  # one token must be left to compute
        shared = next((index for index in range(most) if cached[index] != prompt[index]), most)
        if cache is None or not shared:
            return None
        if shared < len(cached):
            # A recurrent state cannot be cropped, and a sliding layer has dropped the tokens that it would need again.
            if any(type(layer) is not DynamicLayer for layer in cache.layers):
                return None
            cache.crop(shared - len(cached))
        return cache


class _Interrupted(Exception):
    """Ctrl-C has ended an answer."""


class _TurnPrinter(Printer):
    """Also keeps the answer's tokens, and ends it after Ctrl-C."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.tokens: list[int] = []
        self._is_interrupted = False

    def put(self, value: Tensor) -> None:
        if self._is_interrupted:
            raise _Interrupted
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
        super().put(value)

    @contextmanager
    def heeding_ctrl_c(self) -> Iterator[None]:
        """The answer ends between two tokens, and never inside a graph's capture. A second Ctrl-C does not wait."""
        usual = signal.getsignal(signal.SIGINT)

        def interrupt(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, usual)

        if usual is not signal.SIG_IGN:  # as in a shell's background job
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
