"""Taking a turn apart, with no model."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_ops.server.chat.answer import Answer, Thinking
from ds_ops.server.chat.formats import ChatFormat
from tests.server.models import FORMATS

SCRAPS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<", "</",
    "[", "]", "{", "}", '"', ";", " ", "\n", " " * 9, "f", "é", '{"name": "f", "arguments": {"a": 1}}', '{"a": NaN}',
]  # fmt: skip
TEXT = st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join)
WRITTEN = {
    "qwen": '<tool_call>\n{{"name": "f", "arguments": {}}}\n</tool_call>\n',
    "llama": '{{"name": "f", "parameters": {}}}; ',
    "mistral": '[TOOL_CALLS] [{{"name": "f", "arguments": {}, "id": "123456789"}}]',
    "mistral, named": "[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{}",
}


@cache
def chat_format(name):
    return ChatFormat(FORMATS[name].tokenizer())


def read(name, pieces, thinking=Thinking.MAY_BEGIN, tools=("f",)):
    answer = Answer(chat_format(name), thinking, tools)
    parts = [answer.read([], piece, number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize("name", FORMATS)
@given(text=TEXT, thinking=st.sampled_from(Thinking), data=st.data())
def test_any_split_of_a_stream_reads_as_the_whole_does(name, text, thinking, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    whole = read(name, [text], thinking)
    assert read(name, [text[start:end] for start, end in pairwise([0, *cuts, len(text)])], thinking) == whole
    assert read(name, [*text, ""], thinking) == whole


@pytest.mark.parametrize("name", FORMATS)
@given(arguments=st.lists(st.dictionaries(TEXT, TEXT | st.integers(), max_size=2), min_size=1, max_size=3))
def test_calls_come_back_whatever_markers_their_strings_hold(name, arguments):
    text = "".join(WRITTEN[name].format(json.dumps(each)) for each in arguments)
    assert read(name, [text]) == ("", "", [("f", each) for each in arguments])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "The marker <think> begins a thought, and </think> ends it.\n"),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen", "<tool_call>" + "[" * 100_000),
        ("llama", '{"name": "Ann", "age": 31}'),
        ("llama", 'Write {"name": "f", "parameters": {}} to call it.'),
        ("mistral", "[TOOL_CALLS][]"),
        ("qwen", "Use the tag <tool_call> to call.\n\n<tool_call> "),
        ("qwen", '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>'),
        ("llama", '\n {"name": "f", "age": 31}'),
    ],
    ids=range(11),
)
def test_what_is_no_thought_and_no_call_stays_as_it_was_written(name, text):
    assert read(name, [text]) == ("", text, [])


def test_the_text_around_a_call_keeps_its_words_apart():
    text = 'I look.\n<tool_call>{"name": "f"}</tool_call>\nDone.'
    assert read("qwen", [text]) == ("", "I look.\nDone.", [("f", {})])


def test_an_answer_keeps_its_indent_after_the_reasoning():
    assert read("qwen", ["<think>\nso\n</think>\n\n    return 1"]) == ("so", "    return 1", [])


def test_without_tools_a_call_is_text():
    assert read("qwen", [text := WRITTEN["qwen"].format("{}")], tools=()) == ("", text, [])
