"""What an endpoint must do, and what chat and completions have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from ds_ops.server import limits
from ds_ops.server.engine.generation import Update
from ds_ops.server.engine.messages import Order
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.fields import Body, TopCount
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.structure import ResponseFormat, StructuredOutputs

Json = dict[str, Any]


class Reply(ABC):
    """Its constructor takes the model and a request's body, and raises ApiError. A stream's parts are whole events."""

    def __init__(self, model: Model, order: Order) -> None:
        self.model, self.order = model, order
        self.model_name = order.sampling.adapter or model.name
        self.created = int(time.time())
        self.prompt_tokens = sum(map(len, order.prompts))
        self.new_tokens = self.cached_tokens = 0

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def events(self, update: Update) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """In place of the closing."""

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json:
        """For a request that does not stream, from the only update of each sequence."""

    def count(self, update: Update) -> None:
        self.new_tokens += len(update.tokens)
        if update.beginning and update.place % self.order.choices == 0:  # a prompt counts once, whatever `n` is
            self.cached_tokens += update.beginning.cached_tokens


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    response_format: ResponseFormat | None = None
    # vLLM's.
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    use_beam_search: Literal[False] = False


class ChoicesReply(Reply):
    """A reply with a list of choices, whose stream is chunks of one choice each."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: Model, body: ChoicesBody, order: Order) -> None:
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError("prompt_logprobs cannot be streamed: leave out one of the two", "prompt_logprobs")
        super().__init__(model, order)
        self._stream_options = body.stream_options
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_kind if body.stream else self.kind,
            "created": self.created,
            "model": self.model_name,
        }

    def opening(self) -> bytes:
        return b""

    def closing(self) -> bytes:
        last = self._head | {"choices": [], "usage": self.usage()}
        return (_event(last) if self._stream_options.include_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return _event({"error": error.fields()})

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def chunk(self, choice: Json, **more: Any) -> bytes:
        chunk = {**self._head, "choices": [choice], **more}
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self.usage()
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        return _event(chunk)

    def with_choices(self, choices: Iterable[Json]) -> Json:
        return self._head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": self.usage()}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data, inf_nan_mode="null")
