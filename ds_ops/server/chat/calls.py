"""Reads the tool calls at the end of an answer."""

import json
import re
from collections.abc import Container
from typing import Any

from ds_ops.server.chat.formats import Call, CallFormat

NAME = r"[A-Za-z0-9_.:-]{1,128}"
_NAME_FIRST = re.compile(rf"({NAME})\s*(?:\[CALL_ID\]\s*\w*\s*)?\[ARGS\]\s*")
_AFTER_CALL = re.compile(r"\s*(?:</tool_call>|;)?\s*")
_decode = json.JSONDecoder(strict=False).raw_decode  # models put line breaks into strings


def read_calls(text: str, form: CallFormat, tools: Container[str]) -> tuple[list[Call], str]:
    """The calls, and the text that is none. So what is malformed or cut short reaches the client as it was written."""
    marker, calls, rest, start = form.markers[0], list[Call](), "", 0
    while start < len(text):
        is_marked = text.startswith(marker, start)
        try:
            found, end = _calls_at(text, start + len(marker) * is_marked)
            if not is_marked and not (form.may_be_bare and all(call.name in tools for call in found)):
                raise ValueError("JSON that calls no tool is an answer")
        except (ValueError, RecursionError):
            end = following if (following := text.find(marker, start + 1)) >= 0 else len(text)
            rest += text[start:end]
        else:
            calls += found
        start = end
    return calls, rest


def _calls_at(text: str, start: int) -> tuple[list[Call], int]:
    """The JSON says where it ends, so a marker inside a string stays part of that."""
    while text[start : start + 1].isspace():
        start += 1
    if named := _NAME_FIRST.match(text, start):
        arguments, end = _decode(text, named.end())
        value: Any = {"name": named[1], "arguments": arguments}
    else:
        value, end = _decode(text, start)
    after = _AFTER_CALL.match(text, end)
    assert after is not None
    return [_call(each) for each in (value if isinstance(value, list) and value else [value])], after.end()


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not re.fullmatch(NAME, name):
        raise ValueError("a call has a name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return Call.of(name, arguments)
