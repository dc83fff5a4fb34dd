"""One prompt of the input, and what a JSON line may hold."""

import json
import re
from collections import Counter
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, NamedTuple

from ds_ops.batching.sampling import Sampling

_KEYS = ["prompt", "messages", "id", *(field.name for field in fields(Sampling))]


class Prompt(NamedTuple):
    line: int
    content: str | list[Any]  # text, token ids or chat messages
    settings: dict[str, Any]  # fields of `Sampling`
    id: Any = None


class NotAnObject(ValueError):
    """The line may be meant as text."""


def parse_json_line(line: int, text: str) -> Prompt:
    """Checks the line's form. Only the Batcher, which knows the model, can judge its values."""
    try:
        record = json.loads(text, strict=False, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise NotAnObject(f"bad JSON at column {error.colno} ({error.msg})") from None
    except RecursionError:
        raise NotAnObject("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise NotAnObject("this is no JSON object")
    for key in record:
        if key not in _KEYS:
            near = get_close_matches(key.lower(), _KEYS, n=1)
            cure = f'did you mean "{near[0]}"?' if near else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"the key {json.dumps(key)} is unknown: {cure}")
    given = {key: value for key, value in record.items() if value is not None}  # a table's export has nulls
    content, own_id = _content(given.pop("prompt", None), given.pop("messages", None)), given.pop("id", None)
    try:
        json.dumps(own_id, allow_nan=False)
    except ValueError:
        raise ValueError('"id" holds NaN or infinity, which the output cannot: give a string or a number') from None
    if isinstance(bias := given.get("logit_bias"), dict):
        given["logit_bias"] = {_token_id(key): amount for key, amount in bias.items()}
    return Prompt(line, content, given, own_id)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {json.dumps(key)} is given twice: keep one")
    return unique


def _content(prompt: Any, messages: Any) -> str | list[Any]:
    if (prompt is None) == (messages is None):
        raise ValueError('a line needs either "prompt" or "messages": give exactly one of them')
    if messages is not None:
        if not _is_list_of(dict, messages):
            raise ValueError('"messages" is no list of messages: write it like [{"role": "user", "content": "Hello"}]')
        return messages
    if prompt in ("", []):
        raise ValueError('"prompt" is empty: give it some text')
    if not (isinstance(prompt, str) or _is_list_of(int, prompt)):
        raise ValueError('"prompt" is neither text nor a list of token ids: give one of those, or a chat as "messages"')
    return prompt


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _token_id(key: str) -> int:
    if not re.fullmatch("0|[1-9][0-9]*", key):
        raise ValueError(f'"logit_bias" has the key {json.dumps(key)}: give token ids, as in {{"42": -5}}')
    return int(key)
