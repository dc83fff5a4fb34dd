"""Small models for each format of tool calls. They are taught a few answers by heart, which takes seconds."""

import json
from functools import cache
from typing import NamedTuple

import torch
from tokenizers import AddedToken

from tests.batching.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer
from tests.models.twins import random_model

CONTEXT = 2**15
_CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
PLACE = {"type": "object", "properties": {"city": _CITY}, "required": ["city"], "additionalProperties": False}
FUNCTIONS = [{"name": "weather", "description": "the sky", "parameters": PLACE}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

_TOOL_LIST = "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}; {% endfor %}"
_EACH_CALL = "{% for call in message.tool_calls or [] %}CALL{% endfor %}"
_ARGUMENTS = "{{ call.function.arguments | tojson }}"
_OBJECT = '{"name": "{{ call.function.name }}", "arguments": ' + _ARGUMENTS + "}"
_CHECK_ID = "{% if (call.id | length) != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"


def _template(turn, call, generation_prompt=""):
    turn = turn.replace("TEXT", "{{ message.content }}" + _EACH_CALL.replace("CALL", call))
    turns = "{% for message in messages %}" + turn + "{% endfor %}"
    return _TOOL_LIST + turns + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"


def qwen_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = _template(
        "<|im_start|>{{ message.role }} {{ message.reasoning_content }}TEXT<|im_end|>",
        f"<tool_call>{_OBJECT}</tool_call>",
        "<|im_start|>assistant {{ note }}{% if enable_thinking is false %}<think></think>\n{% endif %}"
        "{% if begins_thinking %}<think>\n{% endif %}",
    )
    return tokenizer


def llama_tokenizer():
    tokenizer = _with_special(byte_level_tokenizer(), "<|start_header_id|>", "<|python_tag|>")
    turn = "<|start_header_id|>{{ 'ipython' if message.role == 'tool' else message.role }} TEXT<|im_end|>"
    tokenizer.chat_template = _template(turn, _OBJECT, "<|start_header_id|>assistant ")
    return tokenizer


def mistral_tokenizer(is_named=False):
    """Its markers are special tokens, which the text would drop, and it puts a BOS before any text."""
    tokenizer = _with_special(byte_fallback_tokenizer(), "[INST]", "[TOOL_CALLS]", "[ARGS]")
    call = "{{ call.function.name }}[ARGS]" + _ARGUMENTS if is_named else f"[{_OBJECT}]"
    template = _template("[INST]{{ message.role }} TEXT</s>", _CHECK_ID + "[TOOL_CALLS]" + call, "[INST]")
    tokenizer.chat_template = "{{ bos_token }}" + template
    return tokenizer


def _with_special(tokenizer, *names):
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in names], special_tokens=True)
    return tokenizer


class Format(NamedTuple):
    tokenizer: object
    calling: str  # its answer to ASKING
    calls: list


def _call(city, key="arguments"):
    return json.dumps({"name": "weather", key: {"city": city}})


_TWO = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
FORMATS = {
    "qwen": Format(
        qwen_tokenizer,
        "<think>\nthe sky\n</think>\n\nI look.\n"
        f"<tool_call>\n{_call('Oslo')}\n</tool_call>\n<tool_call>\n{_call('Lima')}\n</tool_call>",
        _TWO,
    ),
    "llama": Format(llama_tokenizer, _call("Oslo", "parameters"), _TWO[:1]),
    "mistral": Format(mistral_tokenizer, f"[TOOL_CALLS][{_call('Oslo')}, {_call('Lima')}]", _TWO),
    "mistral, named": Format(
        lambda: mistral_tokenizer(True),
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]{"city": "Lima"}',
        _TWO,
    ),
}
ASKING, GREETING = [{"role": "user", "content": "Rain?"}], [{"role": "user", "content": "Hello"}]
GREETED = "Hello 🙂 日本 world"


def untaught_model(tokenizer, **options):
    settings = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": CONTEXT,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return random_model("llama", **settings | options)


def prompt_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@cache
def taught(name):
    """A model and its tokenizer. With TOOLS, it calls for ASKING, and only talks for GREETING."""
    tokenizer = FORMATS[name].tokenizer()
    model, lessons = untaught_model(tokenizer), []
    for messages, answer in ((ASKING, FORMATS[name].calling), (GREETING, GREETED)):
        prompt = prompt_of(tokenizer, messages, tools=TOOLS)
        tokens = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        lessons.append((torch.tensor([prompt + tokens]), torch.tensor([[-100] * len(prompt) + tokens])))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(300):
        losses = [model(ids, labels=labels).loss * (labels >= 0).sum() for ids, labels in lessons]
        if max(losses) < 0.5:  # so each answer is likelier than all others together
            return model, tokenizer
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    raise AssertionError("the model has not learned its answers")


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
