"""The server's measurements."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import server_clients
from benchmarks.serve_rows import Figure, run, sampling
from benchmarks.server_rig import Rig
from benchmarks.traces import TRACES, Request, Trace

MIXED = TRACES["mixed"]
LONERS, PAUSE = Trace(25, 512, 2), 0.02
ARRIVAL, ARRIVING_SECONDS = Trace(1, (100, 1024), (64, 192)), 5
SOAK, SOAK_CLIENTS = Trace(5000, (16, 256), (1, 64), prefix=32), 256
_RATE_TARGETS = {"qwen3-8b": "at least 0.9", "qwen3-0.6b": "at least 0.75"}


def own_figures(rig: Rig, rows: list[str]) -> dict[str, float]:
    """The Batcher's seconds, by row."""
    own, batcher = {}, rig.batcher
    if "rate" in rows:
        run(batcher, _warm_up(rig))
        own["rate"] = run(batcher, rig.bench.requests(MIXED))
    if "first" in rows:
        own["first"] = statistics.median(_own_first_token(batcher, each) for each in rig.bench.requests(LONERS))
    return own


def _warm_up(rig: Rig) -> list[Request]:
    """The trace's prompts with short outputs, which capture the graphs of its mixed steps. Streams have their own."""
    return [Request(prompt, max(output // 16, 2)) for prompt, output in rig.bench.requests(MIXED)]


def _own_first_token(batcher: Any, request: Request) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    handle = batcher.submit(request.prompt, sampling(request))
    next(iter(handle))
    seconds = time.perf_counter() - start
    handle.result()
    return seconds


def rate(rig: Rig, own_seconds: float) -> Iterator[Figure]:
    rig.clients(server_clients.all_at_once, _warm_up(rig))
    requests, process = rig.bench.requests(MIXED), psutil.Process(rig.http.pid)
    tokens, busy = sum(request.output for request in requests), sum(process.cpu_times()[:2])
    seconds, chunks = rig.clients(server_clients.all_at_once, requests)
    busy = sum(process.cpu_times()[:2]) - busy
    yield Figure("mixed, the Batcher alone", tokens / own_seconds, "tokens/s")
    yield Figure(f"mixed, streamed to {len(requests)} clients", tokens / seconds, "tokens/s")
    yield Figure("mixed, against the Batcher alone", own_seconds / seconds, "x", _RATE_TARGETS.get(rig.model, ""))
    yield Figure("mixed, the HTTP process' CPU time for a token", 1e6 * busy / tokens, "µs")
    yield Figure("mixed, tokens in a chunk", tokens / chunks, "tokens")


def first_token(rig: Rig, own_seconds: float) -> Iterator[Figure]:
    seconds = statistics.median(rig.clients(server_clients.first_tokens, rig.bench.requests(LONERS), PAUSE))
    yield Figure(f"the first token after {LONERS.prompt}, from an idle Batcher", 1e3 * own_seconds, "ms")
    yield Figure("what an idle server adds to that", 1e3 * (seconds - own_seconds), "ms", "under 10")


def latency(rig: Rig, rates: list[float]) -> Iterator[dict[str, Any]]:
    """A short untimed run comes first, since a step's graph is captured when its size first comes up."""

    def arrivals(rate: float, seconds: float) -> list[list[float]]:
        requests = rig.bench.requests(ARRIVAL._replace(count=max(round(rate * seconds), 1)))
        return rig.clients(server_clients.at_rate, requests, rate)

    arrivals(statistics.median(rates), ARRIVING_SECONDS / 3)
    for rate in rates:
        times = arrivals(rate, ARRIVING_SECONDS)
        firsts = [first - start for start, first, *_ in times]
        gaps = [later - earlier for own in times for earlier, later in itertools.pairwise(own[1:])]
        first_ms, between_ms = ((1e3 * np.percentile(each, [50, 99])).tolist() for each in (firsts, gaps))
        yield {"label": rig.model, "rate": rate, "requests": len(times), "first_ms": first_ms, "between_ms": between_ms}


def soak(rig: Rig, _: float) -> Iterator[Figure]:
    """An equal run comes first, since the graphs and the prefix cache take memory up to a bound."""

    def memory_after_a_run() -> dict[str, int]:
        rig.clients(server_clients.soak, rig.bench.requests(SOAK), SOAK_CLIENTS)
        deadline = time.monotonic() + 2  # for the last cancels to arrive; too short for those requests to end
        while rig.metric("kv_cache_usage_perc") and time.monotonic() < deadline:
            time.sleep(0.02)
        gpu = {"allocated GPU": torch.cuda.memory_allocated(), "reserved GPU": torch.cuda.memory_reserved()}
        processes = {"the engine's host": psutil.Process(), "the HTTP process'": psutil.Process(rig.http.pid)}
        return gpu | {name: process.memory_info().rss for name, process in processes.items()}

    before, cancelled = memory_after_a_run(), rig.metric("request_cancelled_total")
    after, pool = memory_after_a_run(), rig.batcher._loop.scheduler.tables.pool
    yield Figure(f"pages in use after {SOAK.count:,} requests", pool.size - pool.available, "pages", "0")
    yield Figure("of those, cancelled", rig.metric("request_cancelled_total") - cancelled, "", f"{SOAK.count // 6}")
    for kind in before:
        yield Figure(f"{kind} memory before them", before[kind] / 1e6, "MB")
        yield Figure(f"{kind} memory after them", after[kind] / 1e6, "MB", "flat")


FIGURES = {"rate": rate, "first": first_token, "soak": soak}
