"""The serving benchmark's measurements of ds_ops."""

import asyncio
import gc
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import psutil
import torch

import ds_ops
from benchmarks import timing
from benchmarks.traces import TEMPERATURE, TRACES, Request, Trace, byte_level_tokenizer, check_lengths
from ds_ops.batching.speculation.pace import LONGEST_REST
from ds_ops.runtime.paged.runner import Outcome

FIRST = Trace(1, 64, 16)
ALONE = Trace(1, 512, 256)
STREAMS, ARRIVAL = Trace(32, 512, 4096), Trace(1, 32768, 1)
CROWD, WAITING = Trace(1000, 32, 160), 100_000
SOAK, SOAK_ROUNDS = Trace(2000, (16, 256), (1, 128), prefix=32), 10
WARM_UP_REQUESTS = 1024
DRAFT_VOCABULARY = 32000

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "maximum": 120, "minimum": 0},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 1024}  # no output of a trace is long enough to close it
_SHORT_GAP_NS = 20_000  # a longer gap between two kernels is a wait for the host


class Figure(NamedTuple):
    label: str
    value: float
    unit: str
    target: str = ""


def sampling(request: Request, **options: Any) -> Any:
    return ds_ops.Sampling(max_new_tokens=request.output, temperature=TEMPERATURE, top_k=0, ignore_eos=True, **options)


class Bench:
    """One engine with one Batcher at a time, since a pool takes most of the memory."""

    def __init__(self, model: Any) -> None:
        self._shifts = itertools.count()
        self._batcher: Any = None
        self._options: dict[str, Any] | None = None
        torch.cuda.synchronize()
        start = time.perf_counter()
        ds_ops.install()
        self.engine = deepspeed.init_inference(model, dtype=torch.bfloat16, replace_with_kernel_inject=True)
        self.injection_seconds = time.perf_counter() - start

    def requests(self, trace: Trace) -> list[Request]:
        """With ids that no earlier run has left in the prefix cache."""
        return trace.requests(next(self._shifts))

    def batcher(self, **options: Any) -> Any:
        """One that has decoded at every batch size, as the peers capture their graphs before they are timed."""
        if options != self._options:
            self.close()
            self._batcher, self._options = ds_ops.Batcher(self.engine, **options), options
            steps = [2 + int(6 * (WARM_UP_REQUESTS**0.5 - rank**0.5)) for rank in range(WARM_UP_REQUESTS)]
            prompts = [request.prompt for request in self.requests(Trace(WARM_UP_REQUESTS, 4, 1))]
            run(self._batcher, list(map(Request, prompts, steps)))
        return self._batcher

    def seconds(self, trace: Trace, **options: Any) -> float:
        return run(self.batcher(**options), self.requests(trace))

    def close(self) -> None:
        if self._batcher is not None:
            self._batcher.close()
        self._batcher = self._options = None
        timing.free_memory()


def run(batcher: Any, requests: list[Request], **options: Any) -> float:
    """The seconds that `generate` takes."""
    prompts, settings = [each.prompt for each in requests], [sampling(each, **options) for each in requests]
    start = time.perf_counter()
    results = batcher.generate(prompts, settings)
    seconds = time.perf_counter() - start
    check_lengths(requests, [result.tokens for result in results])
    if results[0].cached_tokens:
        raise RuntimeError("the trace found its first prompt in the prefix cache")
    return seconds


def first_result(bench: Bench) -> Iterator[Figure]:
    """It includes compiling unless the build cache is warm."""
    requests, start = bench.requests(FIRST), time.perf_counter()
    with ds_ops.Batcher(bench.engine) as batcher:
        run(batcher, requests)
        seconds = bench.injection_seconds + time.perf_counter() - start
    yield Figure("from the loaded weights to the first result", seconds, "s", "at most 10")


def shared_prefix(bench: Bench) -> Iterator[Figure]:
    trace = TRACES["shared"]
    cached = bench.seconds(trace)
    yield Figure("shared", sum(each.output for each in trace.requests()) / cached, "tokens/s")
    yield Figure(
        "shared, against no prefix cache", bench.seconds(trace, prefix_cache=False) / cached, "x", "at least 4"
    )


def one_request(bench: Bench) -> Iterator[Figure]:
    def plain_seconds() -> float:
        [request] = bench.requests(ALONE)
        options = {"max_new_tokens": request.output, "do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
        start = time.perf_counter()
        ids = torch.tensor([request.prompt], device=bench.engine.device)
        output = bench.engine.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options).tolist()
        seconds = time.perf_counter() - start
        check_lengths([request], [output[0][len(request.prompt) :]])
        return seconds

    turns = [(bench.seconds(ALONE), plain_seconds()) for _ in range(5)]
    ours, plain = map(statistics.median, zip(*turns[2:], strict=True))  # the first turns capture graphs
    yield Figure("one request, against plain generate", plain / ours, "x", "at least 0.95")


def features(bench: Bench) -> Iterator[Figure]:
    """All three runs make text. The plain one comes last, so that any warming up counts against the others."""
    trace, batcher = TRACES["mixed"], bench.batcher(tokenizer=byte_level_tokenizer(bench.engine.config.vocab_size))
    kinds: list[tuple[str, dict[str, Any], str]] = [
        ("log-probabilities and a stop string", {"logprobs": 1, "stop": "the end.\n\nQuestion:"}, "at least 0.95"),
        ("a JSON schema", {"json_schema": SCHEMA}, "at least 0.85"),
    ]
    times = []
    for _, options, _ in kinds:
        run(batcher, bench.requests(FIRST), **options)
        times.append(run(batcher, bench.requests(trace), **options))
    plain = run(batcher, bench.requests(trace))
    for (label, _, target), seconds in zip(kinds, times, strict=True):
        yield Figure(f"mixed with {label}, against none", plain / seconds, "x", target)


def useless_drafts(bench: Bench) -> Iterator[Figure]:
    """The weights and the prompts are random, so neither source of drafts agrees. The plain run comes last."""
    runs = {
        "a drafter": _run_with_drafts(bench, drafter=_random_drafter(bench.engine.module)),
        "prompt lookup": _run_with_drafts(bench, prompt_lookup_num_tokens=7),
    }
    plain = bench.seconds(TRACES["mixed"])
    for name, (seconds, drafted, accepted) in runs.items():
        yield Figure(f"mixed with {name} that never agrees, against none", plain / seconds, "x", "at least 0.95")
        yield Figure(f"mixed with {name}, drafted", drafted, "tokens")
        yield Figure(f"mixed with {name}, accepted", accepted, "tokens")


def _run_with_drafts(bench: Bench, **options: Any) -> tuple[float, int, int]:
    """The seconds, and the tokens that were drafted and accepted."""
    batcher = bench.batcher(**options)
    time.sleep(LONGEST_REST)  # or a try in the warm-up would spare the trace its own
    before, seconds = batcher.draft_counts, run(batcher, bench.requests(TRACES["mixed"]))
    return seconds, batcher.draft_counts.drafted - before.drafted, batcher.draft_counts.accepted - before.accepted


def _random_drafter(target: Any) -> Any:
    """A GLIDE drafter of one layer as wide as the target's, with a small head."""
    names = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = {name: getattr(target.config, name) for name in names}
    large = {f"large_{name}": sizes[name] for name in ("hidden_size", "num_attention_heads", "head_dim")}
    head = min(DRAFT_VOCABULARY, sizes["vocab_size"] // 2)
    config = ds_ops.GlideLlamaConfig(num_hidden_layers=1, draft_vocab_size=head, **sizes, **large)
    with target.device:
        drafter = ds_ops.GlideLlamaForCausalLM(config).to(target.dtype).eval()
    drafter.lm_head.weight.data *= 100  # flat scores would leave the choice to the noise, which the target shares
    return drafter


def longest_gap(bench: Bench) -> Iterator[Figure]:
    label = f"the longest gap in {STREAMS.count} streams while a prompt of {ARRIVAL.prompt:,} arrives"
    for turn in ("the first time", "again"):
        gap = asyncio.run(_longest_gap(bench.batcher(), bench.requests(STREAMS), bench.requests(ARRIVAL)))
        yield Figure(f"{label}, {turn}", 1e3 * gap, "ms", "at most 150")


async def _longest_gap(batcher: Any, streams: list[Request], arrivals: list[Request]) -> float:
    running = [batcher.submit(each.prompt, sampling(each)) for each in streams]
    times: list[list[float]] = [[] for _ in running]

    async def read(request: Any, own: list[float]) -> None:
        async for _ in request:
            own.append(time.perf_counter())

    async def let_each_stream(tokens: int) -> None:
        wanted = [len(own) + tokens for own in times]
        while any(len(own) < count for own, count in zip(times, wanted, strict=True)):
            if ended := next((reader for reader in readers if reader.done()), None):
                raise RuntimeError("a stream ended before the prompt was through") from ended.exception()
            await asyncio.sleep(0.01)

    readers = [asyncio.create_task(read(*pair)) for pair in zip(running, times, strict=True)]
    try:
        await let_each_stream(8)
        start = time.perf_counter()
        await asyncio.to_thread(run, batcher, arrivals)
        await let_each_stream(2)
    finally:
        for request in running:
            request.cancel()
    return max(later - earlier for own in times for earlier, later in itertools.pairwise(own) if later > start)


def idle_share(bench: Bench) -> Iterator[Figure]:
    """Of a run of its own, since the profiler slows the host's launches. So the share errs on the high side."""
    batcher, requests = bench.batcher(), bench.requests(TRACES["mixed"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        whole = 1e9 * run(batcher, requests)
    events = profile.profiler.kineto_results.events()  # `profile.events()` would take minutes for so many
    spans = sorted((each.start_ns(), each.end_ns()) for each in events if each.device_type().name == "CUDA")
    ends = list(itertools.accumulate((end for _, end in spans), max))
    if not spans or ends[-1] - spans[0][0] < 0.8 * whole:
        raise RuntimeError("the profiler has not recorded the GPU's work for the whole run")
    gaps = [max(start - end, 0) for (start, _), end in zip(spans[1:], ends, strict=False)]
    idle = whole - (ends[-1] - spans[0][0]) + sum(gaps)
    yield Figure("mixed, the GPU's idle share", 100 * idle / whole, "%", "under 3")
    long_waits = idle - sum(gap for gap in gaps if gap < _SHORT_GAP_NS)
    yield Figure(f"the same, without gaps of under {_SHORT_GAP_NS // 1000} µs", 100 * long_waits / whole, "%")


def host_time(bench: Bench) -> Iterator[Figure]:
    for waiting in (0, WAITING):
        host, step = _step_seconds(bench, waiting)
        label = f"a step of {CROWD.count:,} requests with {waiting:,} waiting"
        yield Figure(label, 1e3 * step, "ms")
        yield Figure(f"the host's time in {label}", 1e3 * host, "ms", "under the step's")
    bench.close()  # which cancels those that wait


def _step_seconds(bench: Bench, waiting: int) -> tuple[float, float]:
    """The host's time lies between two waits for the device. No public call shows those, so they are wrapped."""
    batcher, wait = bench.batcher(max_running=CROWD.count), Outcome.wait
    waves = 2 if waiting else 1  # the first is part of the way through by the time that all are submitted
    arrivals = itertools.chain.from_iterable(bench.requests(CROWD) for _ in itertools.count())
    submitted: deque[tuple[Request, Any]] = deque()
    waits: list[tuple[float, float, int]] = []

    def timed_wait(outcome: Outcome) -> None:
        start = time.perf_counter()
        wait(outcome)
        waits.append((start, time.perf_counter(), 0 if outcome.tokens is None else len(outcome.tokens)))

    def take_oldest(timeout: float | None) -> bool:
        request, handle = submitted[0]
        try:
            check_lengths([request], [handle.result(timeout).tokens])
        except TimeoutError:
            return False
        submitted.popleft()
        return True

    while len(submitted) < waves * CROWD.count + waiting:
        request = next(arrivals)
        submitted.append((request, batcher.submit(request.prompt, sampling(request))))
        while waiting and submitted and take_oldest(0):
            pass
    with mock.patch.object(Outcome, "wait", timed_wait):
        for _ in range(waves * CROWD.count):
            take_oldest(None)
    pairs = itertools.pairwise(waits)
    steps = [(start - last, end - last) for (_, last, _), (start, end, rows) in pairs if rows == CROWD.count]
    if not steps:
        raise RuntimeError(f"the pool is too small for {CROWD.count} requests to run at once")
    host, step = map(statistics.mean, zip(*steps, strict=True))
    return host, step


def soak(bench: Bench) -> Iterator[Figure]:
    """It begins once the graphs are captured and the prefix cache is full, since both take memory up to a bound."""
    batcher = bench.batcher()
    kinds: list[dict[str, Any]] = [{}, {"logprobs": 2, "repetition_penalty": 1.1, "top_p": 0.9}]

    def memory_after(rounds: int) -> dict[str, int]:
        for options in itertools.islice(itertools.cycle(kinds), rounds):
            run(batcher, bench.requests(SOAK), **options)
        gc.collect()
        gpu = {"allocated GPU": torch.cuda.memory_allocated(), "reserved GPU": torch.cuda.memory_reserved()}
        return gpu | {"resident host": psutil.Process().memory_info().rss}

    tokens = sum(len(prompt) - SOAK.prefix + output for prompt, output in SOAK.requests())
    before = memory_after(max(math.ceil(batcher.cache_tokens / tokens), len(kinds)))
    after = memory_after(SOAK_ROUNDS)
    for kind in before:
        yield Figure(f"{kind} memory before the soak", before[kind] / 1e6, "MB")
        yield Figure(f"{kind} memory after {SOAK_ROUNDS * SOAK.count:,} requests", after[kind] / 1e6, "MB", "flat")
