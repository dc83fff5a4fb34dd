"""Reads `--data`: plain text, or JSON lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'

Chat = list[dict[str, Any]]


class Document(NamedTuple):
    line: int
    content: str | Chat


def read_documents(path: str) -> list[Document]:
    """A document for each line of JSON, or one for a whole file of plain text."""
    lines = list(_lines(path))
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if re.match(r'\s*\[\s*\{\s*"', "".join(line for _, line in filled[:3])):
        raise ValueError(f"{path} is one JSON array: give each record a line of its own, as `jq -c '.[]'` does")
    if filled and (Path(path).suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', filled[0][1])):
        documents = [Document(number, _parse(line, f"{path}, line {number}")) for number, line in filled]
    else:
        documents = [Document(1, "".join(lines).strip())]
    if not (documents := [document for document in documents if document.content]):
        raise ValueError(f"{path} holds no text: give another file, or leave out --data to use the target's samples")
    return documents


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not _is_unicode(line):
                    raise ValueError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8")
                yield line.removeprefix("\ufeff")  # files that were joined have a BOM each
    except OSError as error:
        raise ValueError(f"cannot read --data {path}: {error.strerror}") from None


def _is_unicode(text: str) -> bool:
    return re.search("[\ud800-\udfff]", text) is None


def _parse(line: str, place: str) -> str | Chat:
    try:
        record = json.loads(line.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: bad JSON at column {error.colno} ({error.msg}); a line is {_FORMS}") from None
    except RecursionError:
        raise ValueError(f"{place}: the JSON is nested too deeply; a line is {_FORMS}") from None
    if isinstance(record, dict) and record.get("messages") is not None:
        if not isinstance(record["messages"], list):
            raise ValueError(f'{place}: "messages" must be a list; a line is {_FORMS}')
        return [_message(message, f"{place}, message {index}") for index, message in enumerate(record["messages"], 1)]
    if isinstance(record, dict) and "text" not in record:
        raise ValueError(f'{place}: neither "text" nor "messages" is among the fields {json.dumps(list(record))}')
    return _text(record["text"] if isinstance(record, dict) else record, place)


def _message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{place}: a message needs a "role" and a "content"')
    content = message.get("content")
    if isinstance(content, list):  # of parts, as in OpenAI's API
        content = "".join(_text(part.get("text") if isinstance(part, dict) else part, place) for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    return message | {"content": _text(content, place)}


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{place}: found {json.dumps(value)[:40]} in place of a text; a line is {_FORMS}")
    if not _is_unicode(value):
        raise ValueError(f"{place}: an escape from \\ud800 to \\udfff lacks its other half; remove it")
    return value
