"""/v1/responses, through OpenAI's client and its own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.models import FORMATS, FUNCTIONS, GREETED, TOOLS, prompt_of
from tests.server.servers import NAME
from tests.server.test_chat import Place

COMMON = {"model": NAME, "temperature": 0, "tools": [{"type": "function", **function} for function in FUNCTIONS]}


def summary(response):
    def of(item):
        return (item.name, json.loads(item.arguments)) if item.type == "function_call" else item.content[0].text

    return [of(item) for item in response.output]


@pytest.mark.parametrize(
    ("text", "expected"), [("Hello", [GREETED]), ("Rain?", ["the sky", "I look.", *FORMATS["qwen"].calls])]
)
def test_a_response_has_the_same_items_streamed_or_not(server, text, expected):
    whole = server.client.responses.create(input=text, **COMMON)
    with server.client.responses.stream(input=text, **COMMON) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert summary(whole) == summary(stream.get_final_response()) == expected
    assert "".join(deltas) == whole.output_text and whole.status == "completed"


def test_every_event_fits_openais_types_and_has_the_next_number(server):
    stream = server.fetch("/v1/responses", COMMON | {"input": "Rain?", "stream": True})[1]
    events = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: ")]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    Response.model_validate_json(server.fetch("/v1/responses", COMMON | {"input": "Rain?"})[1])


def test_an_output_and_its_results_go_back_as_one_turn_each(server, tokenizer):
    with server.client.responses.stream(input="Rain?", **COMMON) as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sun"} for call in output[2:]]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}, *output, *results]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in FORMATS["qwen"].calls]
    chat = [
        {"role": "system", "content": "Be short."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "I look.", "reasoning_content": "the sky", "tool_calls": calls},
        *[{"role": "tool", "content": "sun"}] * 2,
    ]
    prompt = prompt_of(tokenizer, chat, tools=TOOLS)
    server.complete(prompt, max_tokens=1)  # so that the prefix cache shows whether the tokens are the same
    usage = server.client.responses.create(input=items, instructions="Be short.", max_output_tokens=1, **COMMON).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(prompt), (len(prompt) - 1) // 16 * 16)


def test_a_format_and_a_tool_choice_are_followed(server):
    fields = {"model": NAME, "input": "Hello", "reasoning": {"effort": "none"}}
    assert isinstance(server.client.responses.parse(text_format=Place, **fields).output_parsed, Place)
    forced = server.client.responses.create(tool_choice={"type": "function", "name": "time"}, **COMMON | fields)
    assert summary(forced) == [("time", {})]


def test_a_response_that_reaches_its_length_is_incomplete(server):
    response = server.client.responses.create(input="Hello", max_output_tokens=1, **COMMON)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text and GREETED.startswith(response.output_text)


def test_state_is_refused_with_the_cure(server):
    with pytest.raises(openai.BadRequestError, match="send the earlier items as input"):
        server.client.responses.create(input="Hello", previous_response_id="resp_1", **COMMON)
