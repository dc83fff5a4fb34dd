"""What the one who starts a server may set."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from ds_ops.batching.adapters import read_adapter_flags
from ds_ops.batching.speculation.settings import read_drafting_flags
from ds_ops.jit.variants import DTYPES
from ds_ops.options import CacheFormat, WeightFormat

KEY_VARIABLE = "DS_OPS_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    served_name: str | None = None
    api_key: str | None = field(default_factory=lambda: os.environ.get(KEY_VARIABLE), repr=False)
    dtype: str | None = None
    weights: WeightFormat | None = None
    cache: CacheFormat | None = None
    adapter: Sequence[str] = ()  # each as NAME=FOLDER
    drafter: str | None = None
    num_assistant_tokens: int | None = None
    prompt_lookup_num_tokens: int | None = None
    cache_tokens: int | None = None
    max_running: int = 1024
    max_queue: int = 1024  # the sequences that may be open beyond `max_running`
    client_timeout: float = 30  # seconds to send a body, or to take the next part of an answer
    cache_states: int | None = None

    def __post_init__(self) -> None:
        read_drafting_flags(self)
        key = self.api_key
        if key is not None and not (isinstance(key, str) and key and all("!" <= each <= "~" for each in key)):
            raise ValueError(f"the API key is empty or not printable ASCII: correct --api-key or {KEY_VARIABLE}")
        if self.served_name == "" or not isinstance(self.name, str) or not self.name.isprintable():
            raise ValueError(f"the served name is {self.served_name or self.model!r}: give --served-name some text")
        if self.name in self.adapters:
            raise ValueError(f"--adapter names {self.name!r}, which is the model's name: give the adapter another")
        if self.dtype not in (None, *DTYPES):
            raise ValueError(f"dtype is {self.dtype!r}: give one of {', '.join(DTYPES)}")
        if self.weights not in (None, *get_args(WeightFormat)):
            raise ValueError(f"weights is {self.weights!r}: give one of {', '.join(get_args(WeightFormat))}")
        if self.cache not in (None, *get_args(CacheFormat)):
            raise ValueError(f"cache is {self.cache!r}: give one of {', '.join(get_args(CacheFormat))}")
        if not isinstance(self.max_queue, int) or self.max_queue < 0:
            raise ValueError(f"max_queue is {self.max_queue!r}: give a whole number from 0")
        if not isinstance(self.client_timeout, int | float) or not 0 < self.client_timeout < math.inf:
            raise ValueError(f"client_timeout is {self.client_timeout!r}: give a number of seconds above 0")

    @property
    def adapters(self) -> dict[str, str]:
        """Their folders, by what requests call them."""
        return read_adapter_flags(self.adapter)

    @property
    def capacity(self) -> int:
        """The sequences that may be open at once."""
        return self.max_running + self.max_queue

    @property
    def name(self) -> str:
        """What requests call the model."""
        return self.served_name or self.model
