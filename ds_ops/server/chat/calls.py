"""Reads the tool calls at the end of an answer."""

import json
import re
from collections.abc import Container
from typing import Any

from ds_ops.server.chat.formats import Call, CallFormat

NAME = r"[A-Za-z0-9_.:-]{1,128}"
_NAME_FIRST = re.compile(rf"({NAME})\s*(?:\[CALL_ID\]\s*\w*\s*)?\[ARGS\]\s*")
_AFTER_CALL = re.compile(r"(?:\s*(?:</tool_call>|;))?(?:\s+\Z)?")
_decode = json.JSONDecoder(strict=False).raw_decode  # models put line breaks into strings


def read_calls(text: str, form: CallFormat, tools: Container[str]) -> tuple[list[Call], str]:
    """The calls, and the text that is none. So what is malformed or cut short reaches the client as it was written."""
    marker, calls, rest, start = form.markers[0], list[Call](), "", 0
    while start < len(text):
        first = _after_spaces(text, start)
        is_marked = text.startswith(marker, first)
        try:
            found, end = _calls_at(text, _after_spaces(text, first + len(marker) * is_marked))
            if not is_marked and not (form.may_be_bare and all(call.name in tools for call in found)):
                raise ValueError("JSON that calls no tool is an answer")
        except (ValueError, RecursionError):
            end = following if (following := text.find(marker, first + 1)) >= 0 else len(text)
            rest += text[start:end]
        else:
            calls += found
        start = end
    return calls, rest


def _after_spaces(text: str, start: int) -> int:
    while text[start : start + 1].isspace():
        start += 1
    return start


def _calls_at(text: str, start: int) -> tuple[list[Call], int]:
    """The JSON says where it ends, so a marker inside a string stays part of that."""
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
    is_bare_name = value.keys() <= {"name", "type", "id"}  # any other key may be an argument out of its place
    arguments = value.get("arguments", value.get("parameters", {} if is_bare_name else None))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return Call.of(name, arguments)
