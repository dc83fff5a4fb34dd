"""What a request may ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's settings. What is left out comes from the model's generation config. `submit` checks them."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 for all
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each one; 0 for none of them
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    adapter: str | None = None  # None for the model as it is, with any adapter that is active in it


def derived_seed(seed: int, index: int) -> int:
    """For one of several requests that were given one seed. A sum would make one seed's requests those of the next."""
    return int.from_bytes(sha256(f"{seed} {index}".encode()).digest()[:8])
