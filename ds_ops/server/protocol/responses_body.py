"""The body of a request to `/v1/responses`. Nothing is stored, so it must hold the whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ds_ops.server import limits
from ds_ops.server.chat.formats import Call
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.conversation import Function, Tools, Turn
from ds_ops.server.protocol.fields import Body, Fields, Items
from ds_ops.server.protocol.structure import NamedSchema, format_rule


class _Text(Fields):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str
    # An earlier response's, or what OpenAI's client has added to that.
    annotations: list[Any] = []
    logprobs: list[Any] = []
    parsed: Any = None
    prompt_cache_breakpoint: Any = None


class _Item(Fields):
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_Text]
    phase: str | None = None


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Items[_Text] = []
    summary: list[Any] = []


class _FunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _FunctionOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[_Text]


_AnyItem = Annotated[
    _Message | _Reasoning | _FunctionCall | _FunctionOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item),
]


class _Tool(Function):
    type: Literal["function"]


class _SomeTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_Tool], Field(min_length=1)]


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(Fields):
    format: _Format = _Format(type="text", schema=None)
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Fields):
    effort: str | None = None
    summary: Literal["auto"] | None = None  # the reasoning comes whole


class ResponsesBody(Body):
    input: str | Annotated[Items[_AnyItem], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[Items[_Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[_Tool | _SomeTools, Field(discriminator="type")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[Literal["reasoning.encrypted_content"]] = []  # the reasoning's own text can be sent back
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    previous_response_id: Any = None
    conversation: Any = None
    chat_template_kwargs: dict[str, Any] = {}

    def length_field(self) -> str:
        return "max_output_tokens"

    def turns(self) -> list[Turn]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                raise ApiError(
                    f"{name} is not supported, since nothing is stored: send the earlier items as input", name
                )
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*turns, Turn("user", self.input)]
        for item in self.input:
            if isinstance(item, _FunctionOutput):
                turns.append(Turn("tool", _joined(item.output), call_id=item.call_id))
            elif isinstance(item, _Reasoning):
                turns.append(Turn("assistant", "", reasoning=_joined(item.content)))
            elif isinstance(item, _Message) and item.role != "assistant":
                turns.append(Turn(item.role, _joined(item.content)))
            else:  # an assistant's reasoning, text and calls are items of their own, and one turn of a template
                turn = turns.pop() if turns and turns[-1].role == "assistant" else Turn("assistant", "")
                if isinstance(item, _Message):
                    turns.append(turn._replace(content=turn.content + _joined(item.content)))
                else:
                    turns.append(turn._replace(calls=[*turn.calls, Call(item.call_id, item.name, item.arguments)]))
        return turns

    def offered_tools(self) -> Tools:
        choice = self.tool_choice
        if isinstance(choice, _Tool):
            return Tools(self.tools, "required", [choice.name], False)
        if isinstance(choice, _SomeTools):
            return Tools(self.tools, choice.mode, [tool.name for tool in choice.tools], self.parallel_tool_calls)
        return Tools(self.tools, choice, None, self.parallel_tool_calls)

    def answer_rule(self) -> str | None:
        return format_rule(self.text.format.type, self.text.format.json_schema, "text.format")


def _joined(content: str | list[_Text]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
