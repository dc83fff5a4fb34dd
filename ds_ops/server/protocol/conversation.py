"""From messages and tools to a prompt and a grammar, for both chat and responses."""

import inspect
import json
from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from ds_ops.batching.sampling import Sampling
from ds_ops.server.chat.answer import Answer, Thinking
from ds_ops.server.chat.calls import NAME
from ds_ops.server.chat.formats import Call, ChatFormat
from ds_ops.server.chat.grammar import Calling, turn_grammar
from ds_ops.server.engine.messages import Order
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.fields import Body, Fields
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.structure import ANY_OBJECT, check_size, rule_of

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TAIL_TOKENS = 8  # enough to hold a marker and the line breaks after it
_RENDERERS_NAMES = {"self", "messages", "conversations"}


class Function(Fields):
    name: Annotated[str, Field(pattern=f"^{NAME}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Turn(NamedTuple):
    role: str
    content: str
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call that a tool answers


class Tools(NamedTuple):
    functions: Sequence[Function]
    mode: Literal["none", "auto", "required"]
    allowed: list[str] | None  # None for all of them
    is_parallel: bool


class Conversation:
    def __init__(self, model: Model, turns: list[Turn], tools: Tools, variables: dict[str, Any], param: str) -> None:
        """`variables` are for the template, and `param` is the field that the turns came from."""
        self._model, self._chat, self._tools = model, model.chat, tools
        if not model.chat.template:
            raise ApiError(f"{model.name} has no chat template: use /v1/completions, or serve a chat model", param)
        self._functions = _callable_functions(model, tools)
        if self._functions:
            shown = [
                each.model_dump(include={*Function.model_fields} - {"strict"}, exclude_none=True)
                for each in tools.functions
            ]
            variables = variables | {"tools": [{"type": "function", "function": each} for each in shown]}
        self.prompt = model.read_prompt([_message(model.chat, turn, param) for turn in turns], param, variables)
        continued = turns[-1] if variables.get("continue_final_message") else None
        self._thinking = _thinking(model, self.prompt, continued)

    def order(self, body: Body, choices: int, sampling: Sampling, answer_rule: str | None) -> Order:
        calling, grammar = self._calling(answer_rule is not None), None
        if calling or answer_rule:
            grammar = turn_grammar(self._chat, self._thinking, answer_rule, calling)
        markers = self._chat.marker_tokens(bool(self._functions))
        return self._model.order(body, [self.prompt], choices, sampling, grammar, markers)

    def new_answer(self) -> Answer:
        return Answer(self._chat, self._thinking, self._functions.keys())

    def _calling(self, has_grammar: bool) -> Calling | None:
        """None if the model may write its calls freely."""
        tools, functions = self._tools, self._functions
        is_required = tools.mode == "required"
        is_bound = is_required or has_grammar or not tools.is_parallel or tools.allowed is not None
        if not functions or not (is_bound or any(each.strict for each in functions.values())):
            return None
        rules = {}
        for name, function in functions.items():
            schema = ANY_OBJECT | function.parameters if function.parameters else _NO_PARAMETERS
            rules[name] = rule_of(schema if is_required or function.strict else ANY_OBJECT, "tools")
        return Calling(rules, is_required, tools.is_parallel)


def template_variables(model: Model, given: dict[str, Any], effort: str | None, effort_param: str) -> dict[str, Any]:
    """A request may set the template's own variables, and nothing of how it is run, least of all its source."""
    reserved = {*inspect.signature(model.tokenizer.apply_chat_template).parameters, *_RENDERERS_NAMES} - {"documents"}
    template = model.chat.template
    can_skip_thinking = "enable_thinking" in template or not model.chat.reasoning
    for name, value in given.items():
        param = f"chat_template_kwargs.{name}"
        if name in reserved or name.endswith("_token"):
            raise ApiError(f"chat_template_kwargs may not set {name}: leave it out", param)
        if name not in template and not (name == "enable_thinking" and value is False and can_skip_thinking):
            raise ApiError(f"{param} would have no effect, since the chat template lacks it: leave it out", param)
    implied: dict[str, Any] = {"enable_thinking": False} if effort == "none" and can_skip_thinking else {}
    if effort is not None and "reasoning_effort" in template:
        implied["reasoning_effort"] = effort
    if effort is not None and not implied:
        raise ApiError(f"{effort_param} is {effort!r}, and the model has no such setting: leave it out", effort_param)
    return implied | given


def _callable_functions(model: Model, tools: Tools) -> dict[str, Function]:
    functions = {each.name: each for each in tools.functions}
    if len(functions) < len(tools.functions):
        raise ApiError("two tools have the same name: give each its own", "tools")
    for function in tools.functions:
        check_size(function.parameters, "tools")
    if unknown := [name for name in tools.allowed or () if name not in functions]:
        raise ApiError(f"tool_choice names {unknown[0]!r}, which is not among the tools: add it", "tool_choice")
    if tools.mode == "required" and not functions:
        raise ApiError("tool_choice requires a call, and there are no tools: give some", "tool_choice")
    if tools.mode == "none" or not functions:
        return {}
    if model.chat.calls is None:
        formats = "the format of Qwen, Llama 3 or Mistral"
        raise ApiError(f"the chat template of {model.name} has no tool calls in {formats}: leave out tools", "tools")
    return {name: functions[name] for name in tools.allowed or functions}


def _message(chat: ChatFormat, turn: Turn, param: str) -> dict[str, Any]:
    """In transformers' form. Templates ask whether a key is there, so an empty one is left out."""
    if (turn.calls or turn.role == "tool") and "tool" not in chat.template:
        raise ApiError("the model's chat template would drop tool calls and their results: leave them out", param)
    optional = {
        "name": turn.name,
        "reasoning_content": turn.reasoning,
        "tool_calls": [_template_call(chat, call, param) for call in turn.calls],
        "tool_call_id": turn.call_id and chat.template_call_id(turn.call_id),
    }
    role = "system" if turn.role == "developer" else turn.role
    return {"role": role, "content": turn.content} | {key: value for key, value in optional.items() if value}


def _template_call(chat: ChatFormat, call: Call, param: str) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the arguments of the call {call.id!r} are no JSON ({error}): correct them", param) from None
    function = {"name": call.name, "arguments": arguments}
    return {"id": chat.template_call_id(call.id), "type": "function", "function": function}


def _thinking(model: Model, prompt: "array[int]", continued: Turn | None) -> Thinking:
    if model.chat.reasoning is None:
        return Thinking.IS_OVER
    begin, end = model.chat.reasoning
    if continued and continued.content:
        is_open = continued.content.lstrip().startswith(begin) and end not in continued.content
        return Thinking.HAS_BEGUN if is_open else Thinking.IS_OVER
    last = next((token for token in reversed(prompt[-_TAIL_TOKENS:]) if model.bytes_of(token).strip()), None)
    states = {model.chat.token_ids[begin]: Thinking.HAS_BEGUN, model.chat.token_ids[end]: Thinking.IS_OVER}
    return Thinking.MAY_BEGIN if last is None else states.get(last, Thinking.MAY_BEGIN)
