"""Bad requests to a real server. Each gets OpenAI's error with the field's name, and harms nothing."""

import json
import socket
from functools import reduce

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops.server import limits
from ds_ops.server.protocol import chat, completions, responses_body
from tests.batching.tokenizers import byte_level_tokenizer
from tests.server import models, servers
from tests.server.conftest import KEY
from tests.server.models import CONTEXT, GREETING, TOOLS

COMPLETE, CHAT, RESPOND = "/v1/completions", "/v1/chat/completions", "/v1/responses"
SOUND = {
    COMPLETE: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": GREETING, "max_tokens": 2},
    RESPOND: {"input": "a", "max_output_tokens": 2},
}
DEEP = reduce(lambda inner, _: {"type": "array", "items": inner}, range(limits.SCHEMA_DEPTH), {})


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def error_of(reply, status=400):
    assert reply[0] == status, reply
    error = json.loads(reply[1])["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETE, {"prompt": None}, "prompt is missing"),
        (COMPLETE, {"prompt": ""}, "the prompt is empty"),
        (COMPLETE, {"prompt": [[1], []]}, "the prompt is empty"),
        (COMPLETE, {"prompt": [1, 10**6]}, "the token 1000000"),
        (COMPLETE, {"prompt": [1, True]}, "prompt is not text or token ids"),
        (COMPLETE, {"prompt": GREETING}, "prompt is not text or token ids"),
        (COMPLETE, {"prompt": [1] * CONTEXT}, f"maximum context length is {CONTEXT}"),
        (COMPLETE, {"prompt": "a" * (64 * CONTEXT + 1)}, "characters, and the limit is"),
        (COMPLETE, {"prompt": [[1]] * 9, "n": 128}, "1152 sequences"),
        (COMPLETE, {"prompt": [[1] * 30000] * 5, "n": 128}, "prompt tokens in all"),
        (COMPLETE, {"prompt": [1] * 30000, "n": 2, "echo": True, "logprobs": 20}, "log-probabilities of prompt tokens"),
        (COMPLETE, {"n": 129}, "n has a value"),
        (COMPLETE, {"max_tokens": 0}, "max_tokens is 0"),
        (COMPLETE, {"max_tokens": "2"}, "max_tokens has a value"),
        (COMPLETE, {"min_tokens": 3}, "min_tokens is 3, above max_tokens"),
        (COMPLETE, {"temperature": -1, "stream": True}, "temperature is -1"),
        (COMPLETE, {"temprature": 1}, "did you mean temperature?"),
        (COMPLETE, {"logit_bias": {"99999": 1}}, "logit_bias holds 99999"),
        (COMPLETE, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (COMPLETE, {"stop_token_ids": [-1]}, "stop_token_ids holds -1"),
        (COMPLETE, {"stop": ["a", ""]}, "stop[1]"),
        (COMPLETE, {"stop": ["a"] * 65}, "at most 64"),
        (COMPLETE, {"logprobs": 21}, "logprobs"),
        (COMPLETE, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"priority": 1}, "priority"),
        (COMPLETE, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETE, {"structured_outputs": {"regex": "("}, "stream": True}, "structured_outputs: the grammar"),
        (COMPLETE, {"n": 128, "max_tokens": 4000, "logprobs": 20}, "log-probabilities of new tokens"),
        (COMPLETE, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        (COMPLETE, {"structured_outputs": {"grammar": "root ::= 1"}}, "structured_outputs.grammar"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": GREETING * (limits.MESSAGES + 1)}, "at most 10000"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        (CHAT, {"messages": [{"role": "<|im_start|>", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [tool(arguments="{") | {"id": "a"}]}]}, "no JSON"),
        (CHAT, {"max_completion_tokens": 3}, "differ"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"chat_template": "{{ 7 * 7 }}"}, "chat_template is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "may not set chat_template"),
        (CHAT, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "documents would have no effect"),
        (CHAT, {"max_tokens": None, "max_completion_tokens": 2, "min_tokens": 3}, "above max_completion_tokens"),
        (RESPOND, {"min_tokens": 3}, "above max_output_tokens"),
        (RESPOND, {"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng would have no effect"),
        (CHAT, {"tools": [tool(name='f" "')]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool(), tool()]}, "the same name"),
        (CHAT, {"tools": [tool(parameters=DEEP)]}, "nested over"),
        (CHAT, {"tools": TOOLS, "tool_choice": tool()}, "not among the tools"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "give a schema"),
        (CHAT, with_schema(DEEP), "nested over"),
        (CHAT, with_schema({"enum": ["a" * limits.SCHEMA_CHARACTERS]}), "characters, and the limit is"),
        (CHAT, with_schema({"typ": "object"}), "'typ' is no keyword"),
        (CHAT, with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPOND, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        (RESPOND, {"truncation": "auto"}, "truncation"),
        (RESPOND, {"background": True}, "background"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, path, fields, named):
    assert named in error_of(server.fetch(path, SOUND[path] | fields))["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"\xff", b'{"prompt": "\\ud800"}', b'{"seed": NaN}', b"[" * 10**5], ids=range(7)
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "the body is no JSON" in error_of(server.fetch(COMPLETE, body))["message"]


@pytest.mark.parametrize("characters", [2 * CONTEXT, 64 * CONTEXT + 1])
def test_a_long_chat_has_openais_code_whether_or_not_it_is_tokenized(server, characters):
    reply = server.fetch(CHAT, {"messages": [{"role": "user", "content": "~" * characters}]})
    assert error_of(reply)["code"] == "context_length_exceeded"


def test_a_schema_that_proves_too_complex_midway_is_the_requests_fault(server):
    properties = {f"p{number}": {"type": "integer"} for number in range(1000)}
    schema = with_schema({"type": "object", "properties": properties, "additionalProperties": False})
    error = error_of(server.fetch(COMPLETE, SOUND[COMPLETE] | schema | {"max_tokens": 20, "min_tokens": 20}))
    assert error["param"] == "response_format" and "fewer optional properties" in error["message"]


def test_nulls_and_fields_that_change_nothing_are_taken(server):
    fields = {"suffix": None, "best_of": 1.0, "stop": [], "user": "a", "top_k": -1, "priority": 0, "unheard_of": None}
    assert server.fetch(COMPLETE, b"\xef\xbb\xbf" + json.dumps(SOUND[COMPLETE] | fields).encode())[0] == 200


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(server):
    error_of(server.fetch(COMPLETE, b"", Content_Length=str(limits.BODY_BYTES + 1)), 413)
    error_of(server.fetch(COMPLETE, iter([b" " * limits.BODY_BYTES, b" "])), 413)


def test_a_wrong_path_method_or_type_gets_openais_shape(server):
    assert CHAT in error_of(server.fetch("/chat/completions", SOUND[CHAT]), 404)["message"]
    error_of(server.fetch(CHAT), 405)
    assert "Content-Type" in error_of(server.fetch(CHAT, SOUND[CHAT], Content_Type="text/plain"))["message"]


def test_all_but_health_needs_the_key(server):
    for wrong in ("", "Bearer", f"Bearer {KEY}x", "Bearer \xe9", f"Basic {KEY}"):
        for path, body in (*SOUND.items(), ("/v1/models", None), ("/metrics", None)):
            assert error_of(server.fetch(path, body, Authorization=wrong), 401)["code"] == "invalid_api_key"
    assert server.fetch("/health", Authorization="")[0] == 200


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        for fields in ({"messages": image}, with_schema({"$ref": url})):
            error_of(server.fetch(CHAT, SOUND[CHAT] | fields))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_the_log_holds_no_prompt_and_no_key(server):
    for fields in ({}, {"n": 0}, {"temperature": -1}):
        server.fetch(COMPLETE, {"prompt": "a private matter"} | fields)
    log = server.log.read_text()
    assert "private" not in log and KEY not in log and "$DS_OPS_API_KEY" in log


def test_what_a_template_cannot_do_is_refused(device):
    tokenizer = byte_level_tokenizer()
    model, result = models.untaught_model(tokenizer), [{"role": "tool", "content": "a", "tool_call_id": "a"}]
    with servers.in_threads(model, tokenizer, device, cache_tokens=64) as server:
        assert "has no tool calls" in error_of(server.fetch(CHAT, SOUND[CHAT] | {"tools": TOOLS}))["message"]
        assert "would drop tool calls" in error_of(server.fetch(CHAT, {"messages": result}))["message"]
        for thinks, status in ((False, 200), (True, 400)):  # it never does
            assert server.fetch(CHAT, SOUND[CHAT] | {"chat_template_kwargs": {"enable_thinking": thinks}})[0] == status
        with pytest.raises(openai.BadRequestError, match="raise --cache-tokens, lower max_tokens"):
            server.complete("a", max_tokens=100)
    tokenizer.chat_template = None
    with servers.in_threads(model, tokenizer, device) as server:
        assert "use /v1/completions" in error_of(server.fetch(CHAT, SOUND[CHAT]))["message"]


_NUMBERS = st.sampled_from([-1, 0, 1, 2, 0.5, 1e-300, 1e300, 2**63, -(2**70)])
_WORDS = st.sampled_from(["", "a", "type", "function", "role", "user", "content", "name", "json", "regex", "1", "\0"])
_VALUES = st.recursive(
    st.booleans() | _NUMBERS | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=5,
)
_BODIES = {COMPLETE: completions._Body, CHAT: chat._Body, RESPOND: responses_body.ResponsesBody}


@pytest.mark.parametrize("path", SOUND)
@settings(max_examples=250)
@given(data=st.data())
def test_no_value_of_any_field_makes_the_server_fail(server, path, data):
    names = [name for name in _BODIES[path].model_fields if not name.startswith("max_")]
    fields = data.draw(st.dictionaries(st.sampled_from(names), _VALUES, min_size=1, max_size=2))
    status, text = server.fetch(path, SOUND[path] | fields)
    assert status in (200, 400, 404), text
