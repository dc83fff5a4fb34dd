"""Log-probabilities, in the shapes of chat, of completions and of vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Container, Sequence
from typing import Any

from ds_ops.batching.request import Score
from ds_ops.server.protocol.model import Model

_LEAST = -9999.0  # OpenAI's, since JSON has no infinity


def for_chat(model: Model, tokens: list[int], scores: list[Score]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = model.bytes_of(token)
        return {"token": _name(data), "logprob": max(logprob, _LEAST), "bytes": list(data)}

    return [
        entry(token, own) | {"top_logprobs": [entry(*each) for each in top.items()]}
        for token, (own, top) in zip(tokens, scores, strict=True)
    ]


def for_prompt(model: Model, prompt: Sequence[int], scores: list[Score]) -> list[dict[str, Any] | None]:
    """The prompt's own token has no rank where it is not among the likeliest."""

    def entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        return {"logprob": max(logprob, _LEAST), "rank": rank, "decoded_token": _name(model.bytes_of(token))}

    def entries(token: int, own: float, top: dict[int, float]) -> dict[str, Any]:
        ranked = {str(each): entry(each, top[each], rank) for rank, each in enumerate(top, 1)}
        return {str(token): entry(token, own, None)} | ranked

    return [None, *(entries(token, *score) for token, score in zip(prompt[1:], scores, strict=True))]


class ForCompletion:
    """Those of one choice. It follows the choice's text, for the offsets."""

    def __init__(self, model: Model, shown: Container[int]) -> None:
        self._model, self._shown = model, shown
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of(self, tokens: Sequence[int], scores: Sequence[Score | None]) -> dict[str, list[Any]]:
        return self._listed(tokens, scores, [self._advance(token) for token in tokens])

    def of_prompt(self, prompt: Sequence[int], scores: list[Score], text: str) -> dict[str, list[Any]]:
        offsets = [self._advance_in(text, token) for token in prompt]
        self._offset = len(text)
        return self._listed(prompt, [None, *scores], offsets)

    def _listed(
        self, tokens: Sequence[int], scores: Sequence[Score | None], offsets: list[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [_name(self._model.bytes_of(token)) for token in tokens],
            "token_logprobs": [score and max(score[0], _LEAST) for score in scores],
            "top_logprobs": [score and self._top(token, *score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, own: float, top: dict[int, float]) -> dict[str, float]:
        """With the token itself. Of two that have one name, the likelier stays."""
        named: dict[str, float] = {}
        for each, logprob in (top | {token: own}).items():
            named.setdefault(_name(self._model.bytes_of(each)), max(logprob, _LEAST))
        return named

    def _advance(self, token: int) -> int:
        offset = self._offset
        if token in self._shown or token not in self._model.special_tokens:
            self._offset += len(self._decoder.decode(self._model.bytes_of(token)))
        return offset

    def _advance_in(self, text: str, token: int) -> int:
        """A prompt may spell a special token or lack it, and it lacks any space that the tokenizer has put in."""
        offset, piece = self._offset, self._decoder.decode(self._model.bytes_of(token))
        guess = "" if token in self._model.special_tokens else piece  # where the tokenizer has changed the text
        written = next((each for each in (piece, piece.removeprefix(" ")) if text.startswith(each, offset)), guess)
        self._offset = min(offset + len(written), len(text))
        return offset


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
