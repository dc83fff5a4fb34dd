"""The rows of the attention benchmark."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Heads(NamedTuple):
    name: str
    queries: int
    kv: int
    size: int


LLAMA_8B = Heads("llama8b", 32, 8, 128)
LLAMA_7B = Heads("llama7b", 32, 32, 128)
LLAMA_1B = Heads("llama1b", 32, 8, 64)
GPT2 = Heads("gpt2", 12, 12, 64)
GROUPS_OF_7 = Heads("28/4/128", 28, 4, 128)
WHISPER_LARGE = Heads("whisper-large", 20, 20, 64)
ONE_KV_HEAD = Heads("32/1/128", 32, 1, 128)
SIZE_80 = Heads("32/32/80", 32, 32, 80)
SIZE_96 = Heads("32/32/96", 32, 32, 96)
SIZE_256 = Heads("16/8/256", 16, 8, 256)


@dataclass(frozen=True)
class Workload:
    """A decode step over `keys` keys, the new ones among them, or with `new_tokens` 0 a prefill of `keys` tokens."""

    heads: Heads
    batch: int
    keys: int
    new_tokens: int = 0
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    window: int | None = None
    softcap: float | None = None
    alibi: bool = False
    padding: float | None = None  # a mask hides (i + 1) / B of this share of sequence i's keys, on the left
    other_keys: int | None = None  # the length of every sequence but the first
    capacity: int | None = None  # of the cache, where that is more than `keys`
    appends: bool = True  # else a decode step only reads the keys, as cross-attention does
    page_size: int | None = None  # of a paged cache, whose pages are shuffled
    fp8_cache: bool = False
    spaced: bool = False  # a torch kernel runs between the calls, so that none can start while the last one ends

    @property
    def label(self) -> str:
        mode = "" if self.new_tokens else ", causal" if self.causal else ", not causal"
        return f"{self.heads.name} {self.batch} x {self.keys}{mode}"

    @property
    def lengths(self) -> list[int]:
        return [self.keys] + [self.other_keys or self.keys] * (self.batch - 1)

    @property
    def kv_bytes(self) -> int:
        """What a decode step has to read."""
        keys = sum(min(length, self.window or length) for length in self.lengths)
        return 2 * keys * self.heads.kv * self.heads.size * (1 if self.fp8_cache else self.dtype.itemsize)

    @property
    def flops(self) -> float:
        """Of a prefill without a window."""
        return 4 * self.batch * self.heads.queries * self.keys**2 * self.heads.size / (2 if self.causal else 1)


def _decode(*rows: tuple[Heads, int, int]) -> list[Workload]:
    return [Workload(*row, new_tokens=1) for row in rows]


def _prefill(*rows: tuple[Heads, int, int]) -> list[Workload]:
    return [Workload(*row, causal=causal) for causal in (True, False) for row in rows]


# fmt: off
GRIDS = {
    "decode": _decode(
        (LLAMA_8B, 1, 512), (LLAMA_8B, 1, 4096), (LLAMA_8B, 1, 32768), (LLAMA_8B, 1, 131072), (LLAMA_8B, 8, 2048),
        (LLAMA_8B, 32, 4096), (LLAMA_8B, 128, 1024), (LLAMA_7B, 1, 2048), (LLAMA_7B, 16, 2048), (LLAMA_1B, 1, 1024),
        (LLAMA_1B, 64, 2048), (GPT2, 1, 512), (GPT2, 64, 1024),
    ),
    "prefill": _prefill(
        (LLAMA_8B, 1, 512), (LLAMA_8B, 1, 2048), (LLAMA_8B, 4, 4096), (LLAMA_8B, 1, 16384), (LLAMA_7B, 4, 2048),
        (LLAMA_1B, 4, 4096), (GPT2, 16, 1024),
    ),
    "decode-off-grid": _decode(
        (LLAMA_8B, 3, 1777), (LLAMA_8B, 24, 3001), (LLAMA_1B, 24, 333), (GROUPS_OF_7, 3, 5000), (GROUPS_OF_7, 24, 1500),
        (ONE_KV_HEAD, 1, 20000), (ONE_KV_HEAD, 24, 3000), (SIZE_80, 3, 1900), (SIZE_96, 24, 1100), (SIZE_256, 3, 6000),
    ),
    "prefill-off-grid": _prefill(
        (LLAMA_8B, 3, 1777), (LLAMA_1B, 24, 333), (GROUPS_OF_7, 3, 3000), (ONE_KV_HEAD, 1, 5000), (SIZE_80, 3, 1900),
        (SIZE_96, 3, 2500), (SIZE_256, 3, 3000),
    ),
}
# fmt: on
GRIDS["whisper-encoder"] = [Workload(WHISPER_LARGE, 8, 1500, causal=False)]
GRIDS["whisper-cross"] = [Workload(WHISPER_LARGE, batch, 1500, 1, causal=False, appends=False) for batch in (1, 32)]
GRIDS["whisper-cross-spaced"] = [replace(row, spaced=True) for row in GRIDS["whisper-cross"]]
GRIDS["decode-spaced"] = [replace(row, spaced=True) for row in GRIDS["decode"]]
GRIDS["decode-off-grid-spaced"] = [replace(row, spaced=True) for row in GRIDS["decode-off-grid"]]


class Comparison(NamedTuple):
    """Two calls of ours: one with a feature, and the plain one that it is held against."""

    label: str
    workload: Workload
    baseline: Workload


def _comparisons() -> list[Comparison]:
    decode, prefill = Workload(LLAMA_8B, 8, 4096, new_tokens=1), Workload(LLAMA_8B, 4, 4096)
    long_decode, long_prefill = Workload(LLAMA_8B, 16, 16384, new_tokens=1), Workload(LLAMA_8B, 1, 16384)
    ragged = Workload(LLAMA_8B, 32, 32768, new_tokens=1, other_keys=512)
    even = Workload(LLAMA_8B, 32, sum(ragged.lengths) // 32, new_tokens=1)
    short = Workload(LLAMA_8B, 1, 512, new_tokens=1)
    rows = [
        Comparison("decode: one sequence of 32,768 and 31 of 512, against an even batch", ragged, even),
        Comparison("decode: 8 new tokens, against 1", replace(decode, new_tokens=8), decode),
        Comparison("decode: a cache of 32,768, against a full one", replace(short, capacity=32768), short),
        Comparison("decode: a window of 1,024", replace(long_decode, window=1024), long_decode),
        Comparison("prefill: a window of 1,024", replace(long_prefill, window=1024), long_prefill),
    ]
    for phase, plain in (("decode", decode), ("prefill", prefill)):
        rows += [
            Comparison(f"{phase}: left padding", replace(plain, padding=1 / 8), plain),
            Comparison(f"{phase}: a mask that hides nothing", replace(plain, padding=0), plain),
            Comparison(f"{phase}: ALiBi", replace(plain, alibi=True), plain),
            Comparison(f"{phase}: softcap", replace(plain, softcap=50.0), plain),
            Comparison(f"{phase}: float16", replace(plain, dtype=torch.float16), plain),
        ]
    return rows


def _on_fp8_cache() -> list[Comparison]:
    """The decode rows of 500 MB or more, and two prefills of stored keys and of new ones, contiguous and paged."""
    prefills = GRIDS["prefill"][1:3]
    rows = [row for row in GRIDS["decode"] if row.kv_bytes >= 500e6] + _decode((LLAMA_8B, 1024, 192)) + prefills
    rows += [replace(row, new_tokens=row.keys) for row in prefills]
    rows += [replace(row, page_size=16 if row.new_tokens else 128) for row in rows]
    labels = (row.label + ", appended" * (row.new_tokens > 1) + ", paged" * bool(row.page_size) for row in rows)
    return [Comparison(label, replace(row, fp8_cache=True), row) for label, row in zip(labels, rows, strict=True)]


COMPARISONS = {
    "features": _comparisons(),
    "paged-decode": [Comparison(row.label, replace(row, page_size=16), row) for row in GRIDS["decode"]],
    "paged-prefill": [
        Comparison(row.label, replace(row, page_size=128), row) for row in GRIDS["prefill"] if row.causal
    ],
    "fp8-cache": _on_fp8_cache(),
}
