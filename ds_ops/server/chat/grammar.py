"""Writes the grammar of a whole turn, in llguidance's Lark: any reasoning first, then an answer or tool calls."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ds_ops.batching.text.grammar import regex_rule
from ds_ops.server.chat.answer import Thinking
from ds_ops.server.chat.formats import CallFormat, ChatFormat

_ANY_TEXT = "/(?s:.*)/"


class Calling(NamedTuple):
    """The calls that a turn may have."""

    arguments: dict[str, str]  # a rule for each function's, by its name
    is_required: bool
    is_parallel: bool


def escaped(text: str) -> str:
    """A regex for just that text."""
    return "".join(each if each.isalnum() or each > "\x7f" else f"\\x{ord(each):02x}" for each in text)


def turn_grammar(chat: ChatFormat, thinking: Thinking, answer: str | None, calling: Calling | None) -> str:
    """`answer` is the rule for a turn without calls. None allows any text."""
    rules = {"start": "turn"}
    if chat.reasoning and thinking is not Thinking.IS_OVER:
        begin, end = (_row(chat, [marker]) for marker in chat.reasoning)
        thought = f"THOUGHT {end} /\\n{{1,2}}/?"
        rules["start"] = f"{thought} turn" if thinking is Thinking.HAS_BEGUN else f"({begin} {thought})? turn"
        rules["THOUGHT"] = _text_without(chat.reasoning[1])
    if calling is None:
        assert answer is not None
        rules["turn"] = answer
    else:
        assert chat.calls is not None
        rules |= _turn_with_calls(chat, chat.calls, answer, calling)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _turn_with_calls(chat: ChatFormat, form: CallFormat, answer: str | None, calling: Calling) -> dict[str, str]:
    rules, calls = {}, []
    for number, (name, arguments) in enumerate(calling.arguments.items()):
        head = [part if part in form.markers else part.replace("NAME", name) for part in form.head]
        calls.append(f"{_row(chat, head)} arguments_{number} {_row(chat, form.tail)}")
        rules[f"arguments_{number}"] = arguments
    rules["call"] = " | ".join(calls)
    more = f"({_row(chat, form.separator)} call)*" if form.separator and calling.is_parallel else ""
    rules["calls"] = f"call {more} {_row(chat, form.closer)}"
    marked = f'{_row(chat, form.opener[:1])} " "? {_row(chat, form.opener[1:])} calls'  # some write a space there
    either = f"{marked} | calls" if form.may_be_bare else marked
    if calling.is_required:
        return rules | {"turn": either}
    if answer is not None:  # the lexer could not tell a bare call from an answer in JSON
        return rules | {"turn": f"answer | {marked}", "answer": answer}
    text = _text_without(form.markers[0]) + (r" & ~/\s*\{(?s:.*)/" if form.may_be_bare else "")
    return rules | {"turn": f"TEXT | TEXT {marked}{' | calls' if form.may_be_bare else ''}", "TEXT": text}


def _row(chat: ChatFormat, parts: Iterable[str]) -> str:
    """A marker that is a token must come as that token. llguidance would not match it by its text."""
    return " ".join(f"<[{chat.token_ids[part]}]>" if _is_marker(chat, part) else json.dumps(part) for part in parts)


def _is_marker(chat: ChatFormat, part: str) -> bool:
    return part in chat.token_ids and part in (*(chat.reasoning or ()), *(chat.calls.markers if chat.calls else ()))


def _text_without(marker: str) -> str:
    """Spelled out, a marker would begin a region that the grammar does not know of."""
    return f"{_ANY_TEXT} & ~{regex_rule(f'(?s:.*){escaped(marker)}(?s:.*)')}"
