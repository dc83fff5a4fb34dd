"""Makes a job of what a caller submits, in the caller's thread. Whatever is wrong with it is a ValueError."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ds_ops.batching.adapters import AdapterNames
from ds_ops.batching.job import Job
from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.sampling import Sampling
from ds_ops.batching.settings import Settings, end_tokens_of, read_settings
from ds_ops.batching.text.grammar import Grammars
from ds_ops.batching.text.prompts import MOST_CHARACTERS_A_TOKEN, PromptReader
from ds_ops.batching.text.stream import TextStream


class Intake:
    def __init__(
        self, model: Any, tokenizer: Any, vocabulary: int, context: int, tables: PageTables, adapters: AdapterNames
    ) -> None:
        self._adapters = adapters
        self._model, self._tokenizer, self.vocabulary, self.context = model, tokenizer, vocabulary, context
        self._read_prompt = PromptReader(tokenizer, vocabulary, context * MOST_CHARACTERS_A_TOKEN)
        ends = end_tokens_of(model.generation_config, vocabulary)
        self.grammars = None if tokenizer is None else Grammars(tokenizer, vocabulary, ends)
        # The longest sequence that the pool can hold. Its last token is never stored.
        self._room = bisect_right(range(context), tables.pool.size, key=tables.needed_for)

    def settings(self, sampling: Sampling | None) -> Settings:
        settings = read_settings(sampling, self._model.generation_config, self.vocabulary, self._adapters)
        if self._tokenizer is None and (settings.stop or settings.has_grammar):
            raise ValueError("stop strings and grammars need text: give the Batcher the model's tokenizer")
        return settings

    def job(self, prompt: Any, settings: Settings) -> Job:
        tokens, grammar, text = self._read_prompt(prompt), None, None
        most_tokens = self._most_tokens(len(tokens), settings)
        if self.grammars is not None and settings.has_grammar:
            grammar = self.grammars.compile(settings.json_schema, settings.regex, settings.lark)
        if self._tokenizer is not None:
            text = TextStream(self._tokenizer, tokens, settings.stop, settings.shown_tokens, settings.keeps_stop)
        return Job(tokens, most_tokens, settings, text, grammar)

    def jobs(self, prompts: Iterable[Any], sampling: Sampling | Sequence[Sampling] | None) -> list[Job]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ValueError(f"prompts is a {type(prompts).__name__}: pass a list of prompts")
        prompts = list(prompts)
        is_each = isinstance(sampling, list | tuple)
        samplings: Any = sampling if is_each else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts and {len(samplings)} settings: give one, or one each")
        shared = None if is_each or not prompts else self.settings(samplings[0])
        jobs = []
        for number, (prompt, own) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                jobs.append(self.job(prompt, shared or self.settings(own)))
            except ValueError as error:
                raise ValueError(f"prompts[{number}]: {error}") from error
        return jobs

    def _most_tokens(self, prompt: int, settings: Settings) -> int:
        if prompt >= self.context:
            raise ValueError(
                f"the prompt has {prompt} tokens, and the model takes {self.context} with its output: shorten it"
            )
        if settings.most_length is not None and prompt >= settings.most_length:
            raise ValueError(
                f"the prompt has {prompt} tokens, and the generation config's max_length is {settings.most_length}: "
                "set max_new_tokens"
            )
        needed = min(prompt + (settings.most_tokens or max(settings.least_tokens, 1)), self.context)
        if needed > self._room:
            raise ValueError(
                f"the pool holds a sequence of {self._room} tokens, and this request may reach {needed}: "
                "raise cache_tokens, lower max_new_tokens, or shorten the prompt"
            )
        if settings.most_tokens is not None:
            return needed - prompt
        return max(min(self._room, settings.most_length or self._room), needed) - prompt
