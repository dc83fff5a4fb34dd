"""`/v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ds_ops.server import limits
from ds_ops.server.chat.answer import Parts
from ds_ops.server.chat.formats import Call
from ds_ops.server.engine.generation import Update
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol import logprobs
from ds_ops.server.protocol.conversation import Conversation, Function, Tools, Turn, template_variables
from ds_ops.server.protocol.fields import Fields, Items, TopCount
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.reply import ChoicesBody, ChoicesReply, Json
from ds_ops.server.protocol.structure import answer_rule


class _TextPart(Fields):
    type: Literal["text"]
    text: str
    cache_control: Any = None  # hints for a cache that needs none
    prompt_cache_breakpoint: Any = None


class _CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds this, `index` and `parsed` to a message that it has read


class _ToolCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: int = 0


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str | None = None
    refusal: str | None = None
    annotations: list[Any] = []
    parsed: Any = None

    def turn(self, number: int) -> Turn:
        if self.content is None and self.role != "assistant":
            raise ApiError(f"messages[{number}].content is missing: give it", f"messages[{number}].content")
        content = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        reasoning = self.reasoning or self.reasoning_content
        return Turn(self.role, content or self.refusal or "", self.name, reasoning, calls, self.tool_call_id)


class _Tool(Fields):
    type: Literal["function"]
    function: Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_Tool], Field(min_length=1)]


class _SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _Body(ChoicesBody):
    messages: Annotated[Items[_Message], Field(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[Items[_Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[_Tool | _SomeTools, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Any = None  # it could only make the same answer come sooner
    # vLLM's.
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def length_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def offered_tools(self) -> Tools:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, _Tool):
            return Tools(functions, "required", [choice.function.name], False)
        if isinstance(choice, _SomeTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return Tools(functions, choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return Tools(functions, choice, None, self.parallel_tool_calls)

    def variables(self, model: Model) -> dict[str, Any]:
        variables = template_variables(model, self.chat_template_kwargs, self.reasoning_effort, "reasoning_effort")
        if not self.continue_final_message:
            return variables | {"add_generation_prompt": self.add_generation_prompt is not False}
        if self.add_generation_prompt:
            raise ApiError(
                "continue_final_message and add_generation_prompt are both set: set one", "add_generation_prompt"
            )
        return variables | {"add_generation_prompt": False, "continue_final_message": True}


class ChatCompletion(ChoicesReply):
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, data: bytes) -> None:
        body = self._body = _Body.read(data)
        model.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ: give one of them", "max_tokens")
        top = body.top_logprobs if body.logprobs else None
        sampling = body.sampling(body.max_tokens or body.max_completion_tokens, top, body.prompt_logprobs)
        rule = answer_rule(body.response_format, body.structured_outputs)
        turns = [message.turn(number) for number, message in enumerate(body.messages)]
        conversation = Conversation(model, turns, body.offered_tools(), body.variables(model), "messages")
        super().__init__(model, body, conversation.order(body, body.n, sampling, rule))
        self._answers = [conversation.new_answer() for _ in range(body.n)]

    def opening(self) -> bytes:
        delta, prompt = {"role": "assistant", "content": ""}, self._prompt_ids()
        return b"".join(self.chunk(_choice(place, delta=delta), **prompt) for place in range(self._body.n))

    def events(self, update: Update) -> bytes:
        parts, events = self._read(update), b""
        delta = _delta(parts)
        if (details := self._details(update)) or delta:
            events = self.chunk(_choice(update.place, delta=delta, **details))
        if update.end:  # in a chunk of its own, since some clients read no further text once they see it
            events += self.chunk(_choice(update.place, delta={}, finish_reason=_finish_reason(update, parts)))
        return events

    def whole(self, updates: list[Update]) -> Json:
        whole = self.with_choices([self._whole_choice(update) for update in updates]) | self._prompt_ids()
        if self._body.prompt_logprobs is not None and (beginning := updates[0].beginning):
            whole["prompt_logprobs"] = logprobs.for_prompt(self.model, self.order.prompts[0], beginning.scores)
        return whole

    def usage(self) -> Json:
        reasoning_tokens = sum(answer.reasoning_tokens for answer in self._answers)
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def _whole_choice(self, update: Update) -> Json:
        parts = self._read(update)
        message: Json = {"role": "assistant", "content": None if parts.calls else "", "refusal": None} | _delta(parts)
        for call in message.get("tool_calls", ()):
            del call["index"]
        finish_reason = _finish_reason(update, parts)
        return _choice(update.place, message=message, finish_reason=finish_reason, **self._details(update))

    def _read(self, update: Update) -> Parts:
        self.count(update)
        return self._answers[update.place].read(update.tokens, update.text, update.end is not None)

    def _details(self, update: Update) -> Json:
        details: Json = {"token_ids": update.tokens} if self._body.return_token_ids else {}
        if self._body.logprobs:
            details["logprobs"] = {
                "content": logprobs.for_chat(self.model, update.tokens, update.scores),
                "refusal": None,
            }
        return details

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.order.prompts[0].tolist()} if self._body.return_token_ids else {}


def _choice(place: int, **fields: Any) -> Json:
    return {"index": place, "logprobs": None, "finish_reason": None, **fields}


def _delta(parts: Parts) -> Json:
    delta: Json = {"content": parts.content} if parts.content else {}
    if parts.reasoning:  # clients know it by either name
        delta["reasoning"] = delta["reasoning_content"] = parts.reasoning
    if parts.calls:
        delta["tool_calls"] = [
            {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (call_id, name, arguments) in enumerate(parts.calls)
        ]
    return delta


def _finish_reason(update: Update, parts: Parts) -> str | None:
    return "tool_calls" if parts.calls and update.end == "stop" else update.end
