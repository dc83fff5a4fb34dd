"""Takes an assistant's turn apart as it streams: its reasoning, its text and its tool calls."""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ds_ops.server.chat.calls import read_calls
from ds_ops.server.chat.formats import Call, ChatFormat

_GAP = r"\s{0,8}"  # around a marker; with no bound, a long run of spaces would take cubic time
_BREAKS = r"[\r\n]{0,8}"  # after the reasoning; a space there may be the indent of code, or be due to a grammar


class Thinking(Enum):
    """Where the prompt leaves the model."""

    MAY_BEGIN = auto()
    HAS_BEGUN = auto()
    IS_OVER = auto()


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: Sequence[Call]


class Answer:
    """transformers' response parser finds the regions. Calls are read at the end, when they are known to be sound."""

    def __init__(self, chat: ChatFormat, thinking: Thinking, tools: Collection[str]) -> None:
        self._form, self._tools = chat.calls if tools else None, tools
        self._markers = chat.reasoning if thinking is not Thinking.IS_OVER else None
        self._marker_ids = [chat.token_ids[marker] for marker in self._markers or ()]
        self._is_thinking, self._may_think = thinking is Thinking.HAS_BEGUN, bool(self._markers)
        self._calls_text, self._parser = "", None
        self.reasoning_tokens = 0
        if regions := self._regions():
            template = {"start_anchor": "\0", "fields": regions | {"content": {}}}  # there is no prefix to anchor in
            self._parser = chat.tokenizer.get_response_parser(template, prefix="")
            if self._markers and self._is_thinking:
                self._parser.feed(self._markers[0])

    def read(self, tokens: list[int], text: str, is_last: bool) -> Parts:
        """What these make certain."""
        if self._parser is None:
            return Parts("", text, ())
        events = self._parser.feed(text)
        if is_last:
            events += self._parser.finalize()[1]
        texts = {"reasoning": "", "content": "", "calls": self._calls_text}
        for event in events:
            if event["type"] == "region_chunk":
                texts[event["field"]] += event["text"]
        if self._may_think:
            self._count_reasoning(tokens)
            self._may_think &= self._is_thinking or not texts["content"]
        self._calls_text = texts["calls"]
        calls, rest = read_calls(self._calls_text, self._form, self._tools) if is_last and self._form else ((), "")
        return Parts(texts["reasoning"], texts["content"] + rest, calls)

    def _regions(self) -> dict[str, Any]:
        regions = {}
        if self._markers:  # only at the start, so that an answer can speak of the marker
            begin, end = map(re.escape, self._markers)
            regions["reasoning"] = {"open_pattern": rf"\A{_GAP}{begin}{_GAP}", "close_pattern": f"{_GAP}{end}{_BREAKS}"}
        if self._form:  # with the gap, which is text if no call follows
            bare = rf"|\A(?={_GAP}\{{)" if self._form.may_be_bare else ""
            regions["calls"] = {"open_pattern": f"(?={_GAP}{re.escape(self._form.markers[0])}){bare}"}
        return regions

    def _count_reasoning(self, tokens: list[int]) -> None:
        begin, end = self._marker_ids
        for token in tokens:
            self._is_thinking |= token == begin
            self.reasoning_tokens += self._is_thinking
            if token == end:
                self._is_thinking = self._may_think = False
                return
