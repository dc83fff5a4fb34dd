"""One call on a ragged batch, against a call for the sequences that decode and another for the chunk of a prompt."""

import functools
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import ds_ops
from benchmarks import timing
from benchmarks.contenders import OURS, TOLERANCE
from benchmarks.workloads import LLAMA_8B
from tests import oracle

LAYERS = 4  # each has caches of its own, so that none is still in L2 when its turn comes again
KEYS = 2048  # of a sequence that decodes, with its new one


def mixed_batch(decoding: int, chunk: int, page_size: int) -> dict[str, Any]:
    name, heads, kv_heads, size = LLAMA_8B
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    ints = functools.partial(torch.tensor, device="cuda", dtype=torch.int32)
    counts, pages = [1] * decoding + [chunk], KEYS // page_size
    lengths, bounds = ints([KEYS - 1] * decoding + [0]), ints([0, *accumulate(counts)])
    table = torch.randperm(len(counts) * pages, device="cuda", dtype=torch.int32).view(-1, pages)
    layers = [randn(2, table.numel(), kv_heads, page_size, size) for _ in range(LAYERS)]
    q, k, v = randn(sum(counts), heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
    rotary = ds_ops.Rotary(10000 ** -(torch.arange(0, size, 2) / size))
    attend = functools.partial(ds_ops.attention_with_cache, rotary=rotary)

    def together(caches: Tensor) -> list[Tensor]:
        return [attend(q, caches[0], caches[1], k, v, cache_lengths=lengths, block_table=table, cu_seqlens_q=bounds)]

    def apart(caches: Tensor) -> list[Tensor]:
        parts = [((slice(decoding), None), slice(-1)), ((None, slice(decoding, None)), slice(-1, None))]
        return [
            attend(
                q[new], caches[0], caches[1], k[new], v[new], cache_lengths=lengths[own], block_table=table[own]
            ).flatten(0, 1)
            for new, own in parts[: 1 + bool(chunk)]
        ]

    def exact(tokens: slice, sequence: int, key_count: int) -> Tensor:
        """From the first layer's caches, once they hold the new tokens."""
        keys, values = (cache[table[sequence]].transpose(1, 2).flatten(0, 1)[None, :key_count] for cache in layers[0])
        positions = torch.arange(key_count - len(q[tokens]), key_count)[None]
        queries = oracle.rotate(q[None, tokens].double(), positions, rotary.inv_freq)
        return oracle.attention(queries, keys, values, causal=True)[0]

    calls = {"workload": together, "baseline": apart}
    checked = [(slice(1), 0, KEYS), (slice(decoding, None), decoding, chunk)][: 1 + bool(chunk)]
    for call in calls.values():
        context = torch.cat(call(layers[0]))
        for tokens, sequence, key_count in checked:
            expected = exact(tokens, sequence, key_count)
            if not (error := (context[tokens] - expected).norm() / expected.norm()) < TOLERANCE:
                raise SystemExit(f"{OURS} is wrong on a mixed batch, {call.__name__}: its error is {error:.3g}")
    graphs = {
        part: timing.capture([functools.partial(call, caches) for caches in layers]) for part, call in calls.items()
    }
    times = timing.median_microseconds({part: graph.replay for part, graph in graphs.items()})
    label = f"{name} {decoding} x {KEYS} and a chunk of {chunk}, pages of {page_size}, against the calls apart"
    results = {part: {"us": microseconds / LAYERS} for part, microseconds in times.items()}
    return {"label": label, **results, "ratio": times["baseline"] / times["workload"]}


ROWS = [functools.partial(mixed_batch, *row) for row in ((64, 512, 16), (64, 512, 128), (8, 2048, 128), (64, 0, 16))]
