"""Tool calls in each format, from a model that has learned to make them."""

import json

import pytest

from tests.server import models, servers
from tests.server.models import ASKING, FORMATS, GREETED, GREETING, TOOLS, prompt_of
from tests.server.servers import NAME

STRICT = [{"type": "function", "function": function | {"strict": True}} for function in models.FUNCTIONS]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def streamed(server, messages, **fields):
    with server.client.chat.completions.stream(model=NAME, messages=messages, temperature=0, **fields) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format(name, device):
    """One server does for all of these, since each takes a second to start."""
    model, tokenizer = models.taught(name)
    with servers.in_threads(model, tokenizer, device) as server:
        for tools in (TOOLS, STRICT):
            check_calls_are_read(server, tools, FORMATS[name].calls)
        check_results_go_back(server, tokenizer)
        check_tool_choice_is_followed(server, FORMATS[name].calls)


def check_calls_are_read(server, tools, expected):
    for reply in (server.chat(ASKING, tools=tools), streamed(server, ASKING, tools=tools)):
        [choice] = reply.choices
        assert (calls_of(choice), choice.finish_reason) == (expected, "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == len(expected)
        assert choice.message.content in (None, "", "I look.")
    [talking] = server.chat(GREETING, tools=tools).choices
    assert (talking.message.content.strip(), talking.message.tool_calls, talking.finish_reason) == (
        GREETED,
        None,
        "stop",
    )


def check_results_go_back(server, tokenizer):
    message = streamed(server, ASKING, tools=STRICT).choices[0].message
    message.tool_calls[0].id = "call_from_another_server"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sun"} for call in message.tool_calls]
    reply = server.chat([*ASKING, message, *results], {"return_token_ids": True}, tools=TOOLS, max_tokens=1)
    calls = [
        {"id": "123456789", "function": {"name": call.function.name, "arguments": json.loads(call.function.arguments)}}
        for call in message.tool_calls
    ]
    turn = {"role": "assistant", "content": message.content or "", "tool_calls": calls}
    turn["reasoning_content"] = getattr(message, "reasoning", "")
    assert reply.prompt_token_ids == prompt_of(tokenizer, [*ASKING, turn, *results], tools=TOOLS)


def check_tool_choice_is_followed(server, expected):
    def chosen(messages, **fields):
        return calls_of(server.chat(messages, tools=TOOLS, **fields).choices[0])

    one = {"parallel_tool_calls": False, "reasoning_effort": "none"}
    time = {"type": "function", "function": {"name": "time"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [time]}}
    assert chosen(GREETING, tool_choice="required", **one) in [
        [call] for call in [*FORMATS["qwen"].calls, ("time", {})]
    ]
    assert chosen(ASKING, tool_choice=time) == chosen(GREETING, tool_choice=allowed, **one) == [("time", {})]
    assert chosen(ASKING, tool_choice="required") == expected
    assert chosen(ASKING, parallel_tool_calls=False) == expected[:1]
    assert chosen(ASKING, tool_choice="none") == []


def test_reasoning_text_and_calls_come_apart_streamed_or_not(server, tokenizer):
    whole = server.chat(ASKING, tools=TOOLS)
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("the sky", "the sky", "I look.")
    assert calls_of(whole.choices[0]) == FORMATS["qwen"].calls
    thought = tokenizer.encode("<think>\nthe sky\n</think>")
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(thought)
    deltas = [chunk.choices[0].delta for chunk in server.chat(ASKING, tools=TOOLS, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "the sky"
    assert "".join(delta.content or "" for delta in deltas) == "I look."
    assert [call.index for delta in deltas for call in delta.tool_calls or ()] == [0, 1]


def test_a_call_that_is_cut_short_comes_as_text(server, tokenizer):
    cut = FORMATS["qwen"].calling.partition("Lima")[0]
    [choice] = server.chat(ASKING, tools=TOOLS, max_tokens=len(tokenizer.encode(cut))).choices
    assert (calls_of(choice), choice.finish_reason) == (FORMATS["qwen"].calls[:1], "length")
    assert choice.message.content == "I look.\n" + cut[cut.rindex("<tool_call>") :]


def test_a_strict_tools_arguments_follow_its_schema_where_the_model_would_not(server):
    city = {"$defs": {"city": {"const": "Rome"}}, "properties": {"city": {"$ref": "#/$defs/city"}}}
    tools = [
        {"type": "function", "function": models.FUNCTIONS[0] | {"parameters": models.PLACE | city, "strict": True}}
    ]
    [choice] = server.chat(ASKING, tools=[*tools, TOOLS[1]], parallel_tool_calls=False).choices
    assert calls_of(choice) == [("weather", {"city": "Rome"})]
