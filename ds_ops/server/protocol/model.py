"""The served model as the protocol needs it: its name, its tokenizer and its limits."""

import time
from array import array
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ds_ops.batching.sampling import Sampling
from ds_ops.batching.text.prompts import MOST_CHARACTERS_A_TOKEN, PromptReader
from ds_ops.batching.text.stream import token_bytes
from ds_ops.server import limits
from ds_ops.server.chat.formats import ChatFormat
from ds_ops.server.engine.messages import Order, Ready
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.fields import Body

_GRAMMAR_FIELDS = "response_format", "structured_outputs", "text", "tools"
_TOO_LONG = "context_length_exceeded"  # clients shorten a chat when they see it


class Model:
    """Any thread may use it."""

    def __init__(self, name: str, tokenizer: Any, ready: Ready, adapters: Collection[str] = ()) -> None:
        self.names = [name, *adapters]  # each adapter is served as a model
        self.name, self.tokenizer, self.chat = name, tokenizer, ChatFormat(tokenizer)
        self.bytes_of: Callable[[int], bytes] = cache(partial(token_bytes, tokenizer))
        added = tokenizer.added_tokens_decoder
        self.special_tokens = frozenset(index for index, token in added.items() if token.special)
        self._context, self._created = ready.context, int(time.time())
        self._reader = PromptReader(tokenizer, ready.vocabulary, ready.context * MOST_CHARACTERS_A_TOKEN)

    def card(self, name: str) -> dict[str, Any]:
        owner = {"created": self._created, "owned_by": "ds_ops"}
        parent = {} if name == self.name else {"parent": self.name}
        return {"id": name, "object": "model", **owner, **parent, "max_model_len": self._context}

    def check_name(self, name: str | None) -> None:
        if name not in (None, *self.names):
            cure = f"ask for {' or '.join(map(repr, self.names))}"
            raise ApiError(f"the model {name!r} is not served here: {cure}", "model", 404, "model_not_found")

    def read_prompt(self, prompt: Any, param: str, variables: dict[str, Any] | None = None) -> "array[int]":
        """With the `variables` of a chat template, the prompt is a list of messages."""
        try:
            tokens = self._reader(prompt if variables is None else self._reader.encode_chat(prompt, **variables))
        except ValueError as error:
            is_long = str(error).startswith("the prompt has")  # too many characters to be worth tokenizing
            raise ApiError(str(error), param, code=_TOO_LONG if is_long else None) from None
        if len(tokens) >= self._context:
            message = f"the prompt has {len(tokens)} tokens, and the model's maximum context length is {self._context}"
            raise ApiError(f"{message} with the output: shorten it", param, code=_TOO_LONG)
        return tokens

    def order(
        self,
        body: Body,
        prompts: "list[array[int]]",
        choices: int,
        sampling: Sampling,
        grammar: str | None,
        markers: Collection[int] = (),
    ) -> Order:
        """`markers` are tokens that the text must show."""
        tokens = sum(map(len, prompts)) * choices
        _check_total(tokens, limits.PROMPT_TOKENS, "prompt tokens", "lower n, or send fewer prompts", "n")
        if sampling.prompt_logprobs is not None:
            scores, cure = tokens * (sampling.prompt_logprobs + 1), "ask for fewer, or send fewer prompts"
            _check_total(scores, limits.PROMPT_SCORES, "log-probabilities of prompt tokens", cure, "logprobs")
        if sampling.logprobs is not None and not body.stream:
            longest = min(sampling.max_new_tokens or self._context, self._context)
            scores = len(prompts) * choices * longest * (sampling.logprobs + 1)
            cure = f"lower {body.length_field()}, or stream"
            _check_total(scores, limits.OUTPUT_SCORES, "log-probabilities of new tokens", cure, "logprobs")
        _check_total(len(grammar or ""), limits.GRAMMAR_CHARACTERS, "characters of grammar", "shorten them", None)
        settings = {
            "lark": grammar,
            "cache_salt": (body.cache_salt or "").encode(),
            "shown_tokens": frozenset(markers) if body.skip_special_tokens else self.special_tokens,
            "keeps_stop": body.include_stop_str_in_output,
        }
        fields = [name for name in _GRAMMAR_FIELDS if name in body.model_fields_set]
        if body.model not in (None, self.name):
            sampling = replace(sampling, adapter=body.model)
        return Order(prompts, choices, sampling, settings, body.stream, fields, body.length_field())


def _check_total(total: int, limit: int, what: str, cure: str, param: str | None) -> None:
    if total > limit:
        raise ApiError(f"the request asks for {total} {what} in all, and the limit is {limit}: {cure}", param)
