"""The fields that the endpoints share, and how a body is checked. An unknown field is refused, never dropped."""

import difflib
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ds_ops.batching.sampling import Sampling
from ds_ops.server import limits
from ds_ops.server.errors import ApiError

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # a long list of faults costs no more than one
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
_TokenKey = Annotated[str, Field(pattern="^[0-9]{1,10}$")]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _as_json_means_it(cls, given: Any) -> Any:
        """A null is a field that is left out, and 2.0 is a whole number."""
        if not isinstance(given, dict):
            return given
        whole = {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
        return {key: value for key, value in given.items() if value is not None} | whole

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is no JSON ({error}): send a JSON object, in UTF-8") from None
        if not isinstance(given, dict):
            raise ApiError("the body is no JSON object: put the fields between { and }")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _first_fault(error, given, list(cls.model_fields)) from None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which is no part of a result


class Body(Fields):
    """What every endpoint takes."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[Items[_Stop], Field(max_length=limits.STOPS)] | None = None
    logit_bias: Annotated[dict[_TokenKey, float], Field(max_length=limits.LISTED_TOKENS)] = {}
    # vLLM's.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.LISTED_TOKENS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    priority: Literal[0] = 0
    # These cannot change a result.
    user: str | None = None
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] = {}

    def length_field(self) -> str:
        """The one that an error should tell this request to set."""
        return "max_tokens"

    def sampling(self, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None) -> Sampling:
        """The engine checks the rest, as it does for any caller."""
        return Sampling(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            temperature=0 if self.top_p == 0 else self.temperature,
            top_k=self.top_k and max(self.top_k, 0),
            top_p=self.top_p or None,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): amount for token, amount in self.logit_bias.items()},
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )


def _first_fault(error: ValidationError, given: dict[str, Any], known: list[str]) -> ApiError:
    """A union fails once for each of its kinds. The kind that got furthest is the one that was meant."""
    faults = [(_path(given, fault), fault) for fault in error.errors(include_url=False, include_input=False)]
    field = faults[0][0][:1]
    path, fault = max(
        ((path, fault) for path, fault in faults if path[:1] == field),
        key=lambda each: (len(each[0]), each[1]["type"] == "literal_error", not each[1]["type"].endswith("_type")),
    )
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    if fault["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, known, n=1, cutoff=0.85) if len(name) < 100 else []
        cure = f"did you mean {near[0]}?" if near else "leave it out"
        return ApiError(f"{name} is not supported: {cure}", name, code="unsupported_parameter")
    if fault["type"] == "missing":
        return ApiError(f"{name} is missing: give it", name, code="missing_required_parameter")
    return ApiError(f"{name} has a value that is not supported. {fault['msg']}", name, code="invalid_value")


def _path(value: Any, fault: pydantic_core.ErrorDetails) -> list[str | int]:
    """The keys that lead to the fault, without the names that pydantic gives to a union's kinds."""
    path: list[str | int] = []
    for part in fault["loc"]:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]  # type: ignore[index]
    return [*path, fault["loc"][-1]] if fault["type"] == "missing" and path[-1:] != [fault["loc"][-1]] else path
