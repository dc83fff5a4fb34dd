"""Turns a request's tokens into text as they come, and finds its stop strings."""

import codecs
import json
import re
from collections.abc import Container, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_LONGEST_INCOMPLETE_CHARACTER = 3  # in bytes
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells a printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def check_tokenizer(tokenizer: Any) -> None:
    """Raises ValueError unless prompts can be read and text can be streamed with `tokenizer`."""
    if not isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
        raise ValueError(
            f"the tokenizer is a {type(tokenizer).__name__}, not a transformers tokenizer that is backed by the "
            "tokenizers library: give what AutoTokenizer.from_pretrained returns for a model with a tokenizer.json"
        )
    _fragments_of(tokenizer)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """What a token adds in the middle of a text, which may be part of a character. A special token gives its name."""
    fragments = _fragments_of(tokenizer)
    if (fragment := fragments[token]) is None:
        return fragments.text_of(token).encode()
    return fragment or fragments.name_of(token)


class TextStream:
    """The text that continues `prompt`, up to the first of the `stop` strings.

    DecodeStream gets only the tokens that are whole characters. On the others it raises, repeats the prompt, hides
    finished text or takes quadratic time, so their bytes go through Python's UTF-8 decoder.
    """

    __slots__ = (
        "_fragments", "_held", "_incomplete", "_initials", "_keeps_stop", "_prompt_is_cut", "_shown", "_stop",
        "_stream", "stopped",
    )  # fmt: skip

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stop: tuple[str, ...],
        shown: Container[int] = (),
        keeps_stop: bool = False,
    ) -> None:
        """Special tokens have no text, but for those in `shown`. With `keeps_stop` the stop string ends the text."""
        if "" in stop:
            raise ValueError("a stop string is empty, and would end the text before it begins: leave it out")
        self.stopped = False
        self._stop, self._shown, self._keeps_stop = stop, shown, keeps_stop
        self._initials = frozenset(string[0] for string in stop) if stop else None
        self._held = ""  # the end of the text, while it may become a stop string
        self._fragments = _fragments_of(tokenizer)
        context, last_bytes = self._fragments.end_of(prompt)
        self._stream = DecodeStream(context)
        self._incomplete = _split_utf8(last_bytes)[1]
        self._prompt_is_cut = bool(self._incomplete)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that `token` makes safe to show. Without `may_stop`, a stop string that it ends is text."""
        if self.stopped:
            return ""
        fragment = self._fragments[token]
        if fragment is None:
            text = self._decode_whole(token)
        elif fragment:
            text = self._decode_fragment(fragment)
        elif token in self._shown:
            text = self._decode_fragment(self._fragments.name_of(token))
        else:
            return ""
        if self._prompt_is_cut and text:
            self._prompt_is_cut = False
            text = text.removeprefix(_REPLACEMENT)  # a character that the prompt left broken belongs to the prompt
        if self._initials is None or (not self._held and self._initials.isdisjoint(text)):
            return text
        return self._release(text, may_stop)

    def flush(self) -> str:
        """Returns the text that was held back, when the request ends without a stop string."""
        held, self._held = self._held, ""
        return held

    def _decode_whole(self, token: int) -> str:
        try:
            text = self._stream.step(self._fragments.backend, token) or ""
        except Exception:  # "Invalid prefix", which has no class: this decoder rewrites text that is already shown
            self._stream = DecodeStream([token])
            text = self._fragments.text_of(token)
        if self._incomplete:
            text = self._incomplete.decode(errors="replace") + text
            self._incomplete = b""
        return text

    def _decode_fragment(self, fragment: bytes) -> str:
        self._stream = DecodeStream([self._fragments.anchor])  # the next token is not the first, and keeps its space
        text, self._incomplete = _split_utf8(self._incomplete + fragment)
        return text

    def _release(self, new_text: str, may_stop: bool) -> str:
        text, searched = self._held + new_text, len(self._held)
        stop_at = stop_end = hold_from = len(text)
        for string in self._stop:
            if may_stop and 0 <= (found := text.find(string, max(searched - len(string) + 1, 0))) < stop_at:
                stop_at, stop_end = found, found + len(string)
            start = text.find(string[0], max(len(text) - len(string) + 1, 0), hold_from)
            while start >= 0 and not string.startswith(text[start:]):
                start = text.find(string[0], start + 1, hold_from)
            if start >= 0:
                hold_from = start
        if stop_at < len(text):
            self.stopped, self._held = True, ""
            return text[: stop_end if self._keeps_stop else stop_at]
        self._held = text[hold_from:]
        return text[:hold_from]


class _Fragments(dict[int, bytes | None]):
    """The bytes of each token that is not whole characters: None if it is, and empty if it has no text.

    It fills as tokens are looked up. It only reads the backend, so the user's padding and truncation do not matter.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        self._decoders = _decoder_names(backend)
        self.anchor = _plain_token(backend)  # stands for earlier text, since decoders treat a first token differently
        self._anchor_length = len(backend.decode([self.anchor]))

    def __missing__(self, token: int) -> bytes | None:
        name = self.backend.id_to_token(token)
        if name is None:
            return b""  # not kept, since the user may yet add this token
        text = self.text_of(token)
        fragment = self[token] = None if text and _REPLACEMENT not in text else self._bytes_of(name, text)
        return fragment

    def text_of(self, token: int) -> str:
        """What `token` adds in the middle of a text."""
        return self.backend.decode([self.anchor, token], skip_special_tokens=True)[self._anchor_length :]

    def name_of(self, token: int) -> bytes:
        return (self.backend.id_to_token(token) or "").encode()

    def end_of(self, prompt: Sequence[int]) -> tuple[list[int], bytes]:
        """The tokens to start a DecodeStream with, and the last bytes of `prompt` if it may end inside a character."""
        last_bytes = b""
        for token in reversed(prompt):
            fragment = self[token]
            if fragment is None:
                return [self.anchor if last_bytes else token], last_bytes
            last_bytes = fragment + last_bytes
            if len(last_bytes) >= _LONGEST_INCOMPLETE_CHARACTER:
                break
        return [self.anchor] if last_bytes else [], last_bytes

    def _bytes_of(self, name: str, text: str) -> bytes:
        if text and "ByteFallback" in self._decoders and (match := _FALLBACK_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        if text and "ByteLevel" in self._decoders and set(name) <= _BYTE_OF_CHARACTER.keys():
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()


_FRAGMENTS: WeakKeyDictionary[Any, _Fragments] = WeakKeyDictionary()


def _fragments_of(tokenizer: Any) -> _Fragments:
    fragments = _FRAGMENTS.get(tokenizer)
    if fragments is None:
        fragments = _FRAGMENTS[tokenizer] = _Fragments(tokenizer.backend_tokenizer)
    return fragments


def _decoder_names(backend: Tokenizer) -> set[str]:
    try:
        steps = [] if backend.decoder is None else [json.loads(backend.decoder.__getstate__())]
    except Exception as error:  # tokenizers raises no narrower class
        raise ValueError("the tokenizer's decoder is written in Python: use one from tokenizers.decoders") from error
    for step in steps:
        steps.extend(step.get("decoders", []))
    return {step["type"] for step in steps}


def _plain_token(backend: Tokenizer) -> int:
    for token in range(backend.get_vocab_size()):
        text = backend.decode([token], skip_special_tokens=True)
        if (
            text.strip()
            and _REPLACEMENT not in text
            and not _FALLBACK_TOKEN.fullmatch(backend.id_to_token(token) or "")
        ):
            return token
    raise ValueError("the tokenizer has no token for ordinary text: load it from a folder with the model's tokenizer")


def _split_utf8(data: bytes) -> tuple[str, bytes]:
    """The text of `data`, with U+FFFD for invalid bytes, and the incomplete character at its end."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]
