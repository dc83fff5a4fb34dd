"""The ways in which models write tool calls and reasoning, and which of them a tokenizer's template has."""

import json
import secrets
import string
from hashlib import sha256
from typing import Any, NamedTuple

_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates take no other


class CallFormat(NamedTuple):
    """A turn's calls are `opener`, then the calls with `separator` between them, then `closer`.

    Each of those, and a call's `head`, is a row of texts and markers. A call is its head, its arguments and its `tail`.
    """

    opener: tuple[str, ...]
    head: tuple[str, ...]  # NAME stands for the function's
    tail: tuple[str, ...]
    separator: tuple[str, ...] | None  # None if the template takes only one call in a turn
    closer: tuple[str, ...]
    markers: tuple[str, ...]  # the first begins the calls
    may_be_bare: bool = False  # the calls may be the whole answer, with no marker


QWEN = CallFormat(
    opener=("<tool_call>",),
    head=('\n{"name": "NAME", "arguments": ',),
    tail=("}\n", "</tool_call>"),
    separator=("\n", "<tool_call>"),
    closer=(),
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA_3 = CallFormat(
    opener=("<|python_tag|>",),
    head=('{"name": "NAME", "parameters": ',),
    tail=("}",),
    separator=None,
    closer=(),
    markers=("<|python_tag|>",),
    may_be_bare=True,
)
MISTRAL_LIST = CallFormat(
    opener=("[TOOL_CALLS]", "["),
    head=('{"name": "NAME", "arguments": ',),
    tail=("}",),
    separator=(", ",),
    closer=("]",),
    markers=("[TOOL_CALLS]",),
)
MISTRAL_NAMED = CallFormat(
    opener=("[TOOL_CALLS]",),
    head=("NAME", "[ARGS]"),
    tail=(),
    separator=("[TOOL_CALLS]",),
    closer=(),
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
)
_REASONING_MARKERS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class ChatFormat:
    """What one model writes."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, str(tokenizer.chat_template or "")
        self.token_ids = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        self.calls = _call_format(self.template)
        self.reasoning = next((pair for pair in _REASONING_MARKERS if set(pair) <= self.token_ids.keys()), None)

    def marker_tokens(self, with_calls: bool) -> set[int]:
        """Those that the output's text must show, even where they are special tokens."""
        markers = *(self.reasoning or ()), *(self.calls.markers if self.calls and with_calls else ())
        return {self.token_ids[marker] for marker in markers if marker in self.token_ids}

    def template_call_id(self, call_id: str) -> str:
        """A chat may have begun on another server, with ids that this template would refuse."""
        is_taken = len(call_id) == _ID_LENGTH and call_id.isalnum()
        if is_taken or self.calls not in (MISTRAL_LIST, MISTRAL_NAMED):
            return call_id
        return sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]


class Call(NamedTuple):
    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, name: str, arguments: dict[str, Any]) -> "Call":
        """Raises ValueError for arguments that a client could not read, such as NaN or half a character."""
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()
        return cls("".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH)), name, text)


def _call_format(template: str) -> CallFormat | None:
    if "tools" not in template or "<function=" in template:  # the latter has XML inside Qwen's markers
        return None
    if "<tool_call>" in template:
        return None if "<arg_key>" in template else QWEN
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL_LIST
    return LLAMA_3 if "<|start_header_id|>" in template and "ipython" in template else None
