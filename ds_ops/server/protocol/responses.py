"""`/v1/responses`: a response is a list of items, and its stream tells how each of them grows."""

import itertools
from typing import Any

from pydantic_core import to_json

from ds_ops.server.chat.formats import Call
from ds_ops.server.engine.generation import Update
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.conversation import Conversation, template_variables
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.reply import Json, Reply, new_id
from ds_ops.server.protocol.responses_body import ResponsesBody

_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "text", "tool_choice",
    "tools", "top_p", "truncation",
}  # fmt: skip


class Response(Reply):
    def __init__(self, model: Model, data: bytes) -> None:
        body = ResponsesBody.read(data)
        model.check_name(body.model)
        rule = body.answer_rule()
        variables = template_variables(model, body.chat_template_kwargs, body.reasoning.effort, "reasoning.effort")
        conversation = Conversation(model, body.turns(), body.offered_tools(), variables, "input")
        sampling = body.sampling(body.max_output_tokens, None, None)
        super().__init__(model, conversation.order(body, 1, sampling, rule))
        self._answer, self._numbers = conversation.new_answer(), itertools.count()
        self._items: list[Json] = []
        self._part: Json | None = None  # the text of the last item, while it grows
        self._response: Json = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def opening(self) -> bytes:
        return b"".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def events(self, update: Update) -> bytes:
        self.count(update)
        reasoning, content, calls = self._answer.read(update.tokens, update.text, update.end is not None)
        events = self._add_text("reasoning_text", reasoning) if reasoning else b""
        if content or (update.end == "stop" and not calls and not self._has_message()):
            events += self._add_text("output_text", content)
        if update.end:
            status = "completed" if update.end == "stop" else "incomplete"
            events += self._end_text(status) + b"".join(map(self._add_call, calls))
            details = None if update.end == "stop" else {"reason": "max_output_tokens"}
            self._response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
        return events

    def closing(self) -> bytes:
        return self._event(self._response["status"], response=self._response)

    def failure(self, error: ApiError) -> bytes:
        """OpenAI's client raises for the second event, since that has an `error`."""
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        fields = error.fields()
        failed = self._event("failed", response=self._response)
        return failed + _written(fields | {"type": "error", "sequence_number": next(self._numbers), "error": fields})

    def whole(self, updates: list[Update]) -> Json:
        self.events(updates[0])
        return self._response

    def _has_message(self) -> bool:
        return any(item["type"] == "message" for item in self._items)

    def _add_text(self, kind: str, text: str) -> bytes:
        events = b""
        if self._part is None or self._part["type"] != kind:
            events = self._end_text("completed") + self._begin_text(kind)
        assert self._part is not None
        self._part["text"] += text
        return events + self._text_event("delta", delta=text)

    def _begin_text(self, kind: str) -> bytes:
        part: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            part["annotations"], item = [], {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            events = self._begin_item(item | {"content": []})
        else:
            events = self._begin_item({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
        self._part, self._items[-1]["content"] = part, [part]
        return events + self._item_event("content_part.added", content_index=0, part=part)

    def _end_text(self, status: str) -> bytes:
        if (part := self._part) is None:
            return b""
        events = self._text_event("done", text=part["text"])
        self._part = None
        return events + self._item_event("content_part.done", content_index=0, part=part) + self._end_item(status)

    def _add_call(self, call: Call) -> bytes:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        events = self._begin_item(item) + self._item_event("function_call_arguments.delta", delta=call.arguments)
        self._items[-1]["arguments"] = call.arguments
        events += self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        return events + self._end_item("completed")

    def _begin_item(self, item: Json) -> bytes:
        self._items.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, status: str) -> bytes:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        assert self._part is not None
        kind = self._part["type"]
        more: Json = {"logprobs": []} if kind == "output_text" else {}
        return self._item_event(f"{kind}.{stage}", content_index=0, **fields, **more)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return _written({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.new_tokens,
        }


def _written(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event, inf_nan_mode="null"))
