"""Checks a prompt, be it text, token ids or chat messages, and turns it into token ids."""

import math
import re
import secrets
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

MOST_CHARACTERS_A_TOKEN = 64  # on average; a longer text is refused without the seconds that tokenizing it would take
_KINDS = "give text, a list of token ids or a list of chat messages"
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE = 'write it like {"role": "user", "content": "Hello"}'


class PromptReader:
    """Reads prompts for a model that has `vocabulary` tokens. It is safe from any thread."""

    def __init__(self, tokenizer: Any | None, vocabulary: int, most_characters: float = math.inf) -> None:
        self._tokenizer = tokenizer
        self._most_characters = most_characters
        self._vocabulary = vocabulary
        if tokenizer is not None:
            self._added = dict(sorted(tokenizer.backend_tokenizer.get_added_tokens_decoder().items()))
            self._backend = _private_backend(tokenizer.backend_tokenizer, self._added.values())
            self._backend.encode_special_tokens = tokenizer.split_special_tokens

    def __call__(self, prompt: Any) -> "array[int]":
        if isinstance(prompt, array) and prompt.typecode == "i" and prompt:  # with no Python for each token
            return self._pack(prompt)
        if hasattr(prompt, "tolist"):
            prompt = _as_list(prompt)
        if not isinstance(prompt, str | list | tuple):
            raise ValueError(f"the prompt is of type {type(prompt).__name__}: {_KINDS}")
        if not prompt:
            raise ValueError("the prompt is empty: give at least one token")
        if isinstance(prompt, str):
            ids: Sequence[int] = self._encode_text(prompt)
        elif isinstance(prompt[0], Mapping):
            ids = self.encode_chat(prompt)
        else:
            _check_integers(ids := prompt)
        if not ids:
            raise ValueError("the tokenizer finds no token in the prompt: give other text")
        return self._pack(ids)

    def _pack(self, ids: Sequence[int]) -> "array[int]":
        try:
            packed = array("i", ids)
            if np.frombuffer(packed, np.uint32).max() < self._vocabulary:  # as unsigned, a negative id is large
                return packed
        except OverflowError:
            pass
        stray = next(token for token in ids if not 0 <= token < self._vocabulary)
        raise ValueError(
            f"the prompt holds the token {stray}, and the model has tokens 0 to {self._vocabulary - 1}: "
            "use the model's own tokenizer, or call resize_token_embeddings after adding tokens"
        )

    def _encode_text(self, text: str) -> list[int]:
        if self._tokenizer is None:
            raise ValueError("the prompt is text, and there is no tokenizer: give the Batcher one, or give token ids")
        self._check_length(len(text))
        encoding = _encode(self._backend, text, add_special_tokens=True)
        ids = encoding.ids
        if ids[:2] == [self._tokenizer.bos_token_id] * 2 and encoding.special_tokens_mask[0]:
            return ids[1:]  # the text brought its own BOS
        return ids

    def encode_chat(self, messages: Sequence[Any], **variables: Any) -> list[int]:
        """`variables`, such as `tools`, go to the template. Control tokens stay text in them, as in the messages."""
        if self._tokenizer is None:
            raise ValueError("the prompt is a chat, and there is no tokenizer: give the Batcher one, or give token ids")
        if not self._tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template: set its chat_template, or give the prompt as text")
        chat = [_read_message(message, index) for index, message in enumerate(messages)]
        self._check_length(sum(len(message.get("content") or "") for message in chat))
        try:
            escaped = [self._control_tokens.escape(message) for message in chat]
            escaped_variables = self._control_tokens.escape({"variables": variables})["variables"]
        except RecursionError:
            raise ValueError(f"a chat message is nested without end: {_MESSAGE}") from None
        try:
            options = {"add_generation_prompt": True} | escaped_variables
            given = list(map(_in_parts, escaped)) if _needs_parts(self._tokenizer) else escaped
            text = self._tokenizer.apply_chat_template(given, tokenize=False, **options)
        except Exception as error:  # a template is a program of the model's
            raise ValueError(f"the chat template fails ({error}): change the messages, or give text") from error
        if variables:
            self._check_length(len(text))
        if escaped == chat and escaped_variables == variables:
            return _encode(self._backend, text, add_special_tokens=False).ids
        return self._control_tokens.encode_escaped(text)

    def _check_length(self, characters: int) -> None:
        if characters > self._most_characters:
            raise ValueError(
                f"the prompt has {characters} characters, and the limit is {self._most_characters}: shorten it"
            )

    @cached_property
    def _control_tokens(self) -> "_ControlTokens":
        assert self._tokenizer is not None
        return _ControlTokens(self._backend, self._added, str(self._tokenizer.chat_template))


class _ControlTokens:
    """Keeps the text of a control token inside a chat message from becoming that token.

    `escape` breaks each with a random mark before the template runs. `encode_escaped` renames the unbroken ones, which
    the template wrote, drops the marks, and encodes the whole with a backend that knows only the new names.

    Control tokens are the special tokens, and the other added tokens that the template names. The assistant's messages
    keep the latter, such as </think>: the model writes them as text, and templates look for them there.
    """

    def __init__(self, backend: Tokenizer, added: dict[int, AddedToken], template: str) -> None:
        self._mark = str(10**30 + secrets.randbelow(10**30))  # digits pass unchanged through a template's filters
        special = [token.content for token in added.values() if token.special]
        names = [token.content for token in added.values() if not token.special and token.content in template]
        control = special + [name for name in names if name.strip() and not name.strip().isalnum()]
        self._special_start = re.compile(f"(?s)(?={_any_of(special)}).")
        self._control_start = re.compile(f"(?s)(?={_any_of(control)}).")
        self._mark_or_control = re.compile(f"{self._mark}|{_any_of(control)}(?!{self._mark})")
        self._aliases = {name: f"\0{self._mark}:{index}\0" for index, name in enumerate(control)}

        renamed = {index: self._renamed(token) for index, token in added.items()}
        self._backend = _private_backend(backend, renamed.values())
        self._real_ids = {self._backend.token_to_id(token.content): index for index, token in renamed.items()}
        # A Unigram vocabulary can spell a special token from plain text. The unknown token is meant to come that way.
        unknown = set(_encode(self._backend, "\U0010fffd", add_special_tokens=False).ids)
        self._spelled = {index for index, token in added.items() if token.special} - unknown - set(self._real_ids)

    def escape(self, message: dict[str, Any]) -> dict[str, Any]:
        is_assistants = message.get("role") == "assistant"
        return self._escape(message, self._special_start if is_assistants else self._control_start)

    def encode_escaped(self, text: str) -> list[int]:
        text = self._mark_or_control.sub(lambda match: self._aliases.get(match[0], ""), text)
        ids = _encode(self._backend, text, add_special_tokens=False).ids
        if spelled := self._spelled.intersection(ids):
            name = self._backend.id_to_token(min(spelled))
            raise ValueError(f"a chat message holds {name}, which this tokenizer cannot write as text: take it out")
        return [self._real_ids.get(token, token) for token in ids]

    def _escape(self, value: Any, start: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return start.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._escape(key, start): self._escape(item, start) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self._escape(item, start) for item in value)
        if value is None or isinstance(value, int | float):
            return value
        raise ValueError(f"a chat message holds a value of type {type(value).__name__}: give only what JSON can hold")

    def _renamed(self, token: AddedToken) -> AddedToken:
        if token.content not in self._aliases:
            return token
        return AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def _private_backend(backend: Tokenizer, added: Iterable[AddedToken]) -> Tokenizer:
    """A backend that is free of the user's padding, truncation and locks. It shares the vocabulary, so it is cheap."""
    private = Tokenizer(backend.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(private, part, getattr(backend, part))
    private.add_tokens(list(added))
    return private


def _encode(backend: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt holds the lone surrogate {text[error.start]!r}, which is no character: take it out, "
            "or decode the prompt's source with the right encoding"
        ) from None
    try:
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]  # `encode` keeps the GIL
    except Exception as error:  # tokenizers raises no narrower class
        raise ValueError(f"the tokenizer cannot encode the prompt ({error}): give other text") from error


def _as_list(values: Any) -> Any:
    if isinstance(values, str):  # NumPy's
        return values
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"the prompt has the shape {tuple(values.shape)}: give one row of token ids")
    return values.tolist()


def _check_integers(ids: Sequence[Any]) -> None:
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, int | np.integer):
            raise ValueError(f"the prompt holds a value of type {kind.__name__}, and ids are integers: {_KINDS}")


def _read_message(message: Any, index: int) -> dict[str, Any]:
    """A checked copy of `message`. Text in parts is joined, so that no control token can hide across two parts."""
    if not isinstance(message, Mapping):
        raise ValueError(f"chat message {index} is of type {type(message).__name__}: {_MESSAGE}")
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise ValueError(f"chat message {index} has no role: {_MESSAGE}")
    if (role := message["role"].lower()) in _USUAL_ROLES:  # a template takes "User" for somebody else, or drops it
        message = {**message, "role": role}
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return dict(message)
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return {**message, "content": "".join(part["text"] for part in content)}
    raise ValueError(f"the content of chat message {index} is missing or is not text: {_MESSAGE}")


def _needs_parts(tokenizer: Any) -> bool:
    """Whether the template drops a content that is one string, as LLaVA's does."""
    if "selectattr" not in str(tokenizer.chat_template):
        return False
    message = {"role": "user", "content": "a text to look for"}
    try:
        whole, in_parts = (
            tokenizer.apply_chat_template([each], tokenize=False) for each in (message, _in_parts(message))
        )
    except Exception:  # the real chat shows whether the template fails
        return False
    return message["content"] in in_parts and message["content"] not in whole


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _any_of(strings: list[str]) -> str:
    """A pattern for the longest of `strings` that matches."""
    return f"(?:{'|'.join(map(re.escape, sorted(strings, key=len, reverse=True)))})" if strings else "(?!)"
