"""The fields that hold an answer to a form, as rules of a grammar."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from ds_ops.batching.text.grammar import regex_rule, schema_rule
from ds_ops.server import limits
from ds_ops.server.chat.grammar import escaped
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.fields import Fields, Items

ANY_OBJECT = {"type": "object"}


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def rule(self) -> str | None:
        return format_rule(self.type, self.json_schema.json_schema if self.json_schema else None, "response_format")


class StructuredOutputs(Fields):
    """vLLM's."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: Annotated[str, Field(max_length=limits.SCHEMA_CHARACTERS)] | None = None
    choice: Annotated[Items[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None

    def rule(self) -> str:
        param = "structured_outputs"
        if len(self.model_fields_set) != 1:
            raise ApiError(f"{param} needs exactly one of json, json_object, regex and choice: give one", param)
        if self.choice is not None:  # as one lexeme, since llguidance's parser takes only 2,000 alternatives
            return regex_rule("|".join(map(escaped, self.choice)))
        try:
            if self.regex is not None:
                return regex_rule(self.regex)
            schema = json.loads(self.json_schema) if isinstance(self.json_schema, str) else self.json_schema
        except (ValueError, RecursionError) as error:
            raise ApiError(f"{param} cannot be used: correct it. The cause: {error}", param) from None
        return rule_of(ANY_OBJECT if self.json_object else schema, f"{param}.json")


def answer_rule(response_format: ResponseFormat | None, structured: StructuredOutputs | None) -> str | None:
    rule = response_format.rule() if response_format else None
    if rule and structured:
        raise ApiError("response_format and structured_outputs are both given: leave out one", "structured_outputs")
    return structured.rule() if structured else rule


def format_rule(kind: str, schema: dict[str, Any] | None, param: str) -> str | None:
    if (kind == "json_schema") != (schema is not None):
        raise ApiError(f"{param} has the type {kind}: give a schema with the type json_schema, and only then", param)
    return None if kind == "text" else rule_of(ANY_OBJECT if schema is None else schema, param)


def rule_of(schema: Any, param: str) -> str:
    check_size(schema, param)
    try:
        return schema_rule(json.dumps(schema))
    except ValueError as error:
        raise ApiError(f"the schema in {param} cannot be used: correct it. The cause: {error}", param) from None


def check_size(schema: Any, param: str) -> None:
    level, depth = [schema], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        if (depth := depth + 1) > limits.SCHEMA_DEPTH:
            raise ApiError(f"the schema in {param} is nested over {limits.SCHEMA_DEPTH} deep: use $defs", param)
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    if (size := len(json.dumps(schema, ensure_ascii=False))) > limits.SCHEMA_CHARACTERS:
        limit = limits.SCHEMA_CHARACTERS
        raise ApiError(f"the schema in {param} has {size} characters, and the limit is {limit}: shorten it", param)
