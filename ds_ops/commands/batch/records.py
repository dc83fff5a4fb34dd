"""What a line of the output holds, and how it is written."""

import json
import math
import re
from typing import Any

from ds_ops.batching.request import Result
from ds_ops.commands.batch.prompt import Prompt

_LOG_OF_ZERO = -9999.0  # JSON has no infinity. OpenAI's protocol writes this too
_LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")
_TO_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # line ends to some readers, and what UTF-8 cannot hold
_LINE_NUMBER = re.compile(rb'^\{"line": \d+')


def result_fields(result: Result) -> dict[str, Any]:
    fields: dict[str, Any] = {"text": result.text, "finish_reason": result.finish_reason}
    fields |= {"prompt_tokens": result.prompt_tokens, "completion_tokens": len(result.tokens)}
    if result.logprobs is not None:
        fields["tokens"] = result.tokens
    return fields | {name: _finite(value) for name in _LOGPROBS if (value := getattr(result, name)) is not None}


def failure_fields(error: Exception) -> dict[str, Any]:
    return {"text": None, "finish_reason": "error", "error": str(error)}


def encode(prompt: Prompt, checksum: str, fields: dict[str, Any]) -> bytes:
    record = {"line": prompt.line, "checksum": checksum} | ({} if prompt.id is None else {"id": prompt.id}) | fields
    text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    return _TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def decode(data: bytes) -> dict[str, Any] | None:
    """None if `encode` did not write it."""
    try:
        record = json.loads(data) if _LINE_NUMBER.match(data) else {}
    except (ValueError, RecursionError):
        return None
    return record if re.fullmatch(r"\w+-\w+-\w+", str(record.get("checksum"))) else None


def renumbered(data: bytes, line: int) -> bytes:
    return _LINE_NUMBER.sub(b'{"line": %d' % line, data)


def is_start_of_record(data: bytes, prompt: Prompt, checksum: str) -> bool:
    """Whether a kill may have left these bytes of the prompt's record."""
    known, data = encode(prompt, checksum, {}).removesuffix(b"}\n"), renumbered(data, prompt.line)
    return known.startswith(data) or data.startswith(known)


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {token: _finite(item) for token, item in value.items()}
    if value is None or math.isfinite(value):
        return value
    return _LOG_OF_ZERO if value < 0 else None
