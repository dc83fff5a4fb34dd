"""Times experts, newer architectures, small models and adapters beside transformers, on random weights of real shapes.

Prints each row as it is measured, and writes the tables with the JSON to a folder. docs/performance.md has the method.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

import ds_ops  # noqa: E402
from benchmarks import family_models, generate, runs, timing  # noqa: E402
from benchmarks.generate import COMPILED, OURS, Workload  # noqa: E402
from benchmarks.serve_rows import Bench, Figure, sampling  # noqa: E402
from benchmarks.traces import TRACES, Trace  # noqa: E402

BATCHES = {"qwen3-30b-a3b": (1, 64), "gpt-oss-20b": (1,), "smollm3-3b": (1,), "qwen3-0.6b": (1,)}
# transformers takes minutes to compile a model, so it runs these as they are, before they are injected.
EAGER_BATCHES = {
    "qwen3.5-9b": (1, 64),
    "qwen3.5-35b-a3b": (1,),
    "deepseek-v2-lite": (1,),
    "glm-4.7-flash": (1,),
    "gemma-4-31b": (1,),
    "gemma-4-26b-a4b": (1,),
}
EAGER, EAGER_TOKENS = "transformers, eager", 8
FIRST_TOKENS = "qwen3.5-9b", "deepseek-v2-lite", "gemma-4-31b"
MIXED, MIXED_MODELS = "qwen3.5-9b-mixed", ("qwen3.5-9b", "qwen3-8b")
# With the output tokens a second that TensorRT-LLM publishes for gpt-oss-20b.
TRACE, PUBLISHED = Trace(768, 1000, 1000), 11_557
ADAPTED, ADAPTERS, ADAPTED_BATCH = "llama8b", 8, 32


@contextmanager
def injected(model: Any) -> Iterator[Bench]:
    """It lets go of the memory after a failure too, since the next model needs most of it."""
    bench = Bench(model)
    try:
        yield bench
    finally:
        bench.close()
        bench.engine.destroy()


def measure_model(name: str, limits: dict[str, float], steps: list[Any]) -> Iterator[Figure]:
    """Adds its rows to `steps`."""
    model, first_token = family_models.build(name), None
    if name == "qwen3-30b-a3b":
        model.set_experts_implementation("grouped_mm")
        first_token = generate.first_token_ms(model)
    with injected(family_models.with_mxfp4_experts(model) if name == "gpt-oss-20b" else model) as bench:
        for workload in (Workload(name, batch) for batch in BATCHES[name]):
            steps.append(generate.step_row(bench.engine, workload, workload.label, limits, family_models.step_bytes))
        if first_token is not None:
            ours = generate.first_token_ms(model)
            yield Figure(first_token_label(name), ours, "ms")
            yield Figure("the same, against transformers' grouped experts", first_token / ours, "x", "at least 1.5")
        if name == "gpt-oss-20b":
            timing.free_memory()
            rate = TRACE.count * TRACE.output / bench.seconds(TRACE)
            label = f"{name}, {TRACE.prompt} in, {TRACE.output} out"
            yield Figure(label, rate, "tokens/s", f"at least {0.8 * PUBLISHED:,.0f}")


def first_token_label(name: str) -> str:
    return f"{name}, the first token after {generate.FIRST_TOKEN_PROMPT:,}"


def measure_beside_eager(
    name: str, limits: dict[str, float], steps: list[Any], with_peers: bool, failures: runs.Failures
) -> Iterator[Figure]:
    """Adds its rows to `steps`."""
    model, workloads = family_models.build(name), [Workload(name, batch) for batch in EAGER_BATCHES[name]]
    eager_steps, eager_first_token = {}, None
    if with_peers:
        with failures.noting(f"{name}, {EAGER}"):
            for workload in workloads:
                eager_steps[workload] = eager_step_ms(model, workload)
                print(f"{workload.label}, {EAGER}: {eager_steps[workload]:.3f} ms", flush=True)
            if name in FIRST_TOKENS:
                eager_first_token = generate.first_token_ms(model, tries=2)
                yield Figure(f"{first_token_label(name)}, {EAGER}", eager_first_token, "ms")
        timing.free_memory()
    with injected(model) as bench:
        for workload in workloads:
            with failures.noting(workload.label):
                row = generate.step_row(bench.engine, workload, workload.label, limits, family_models.step_bytes)
                steps.append(row)
                if workload in eager_steps:
                    row["contenders"][EAGER] = {"ms": eager_steps[workload]}
        if name in FIRST_TOKENS:
            ours = generate.first_token_ms(bench.engine, tries=4)
            yield Figure(first_token_label(name), ours, "ms")
            if eager_first_token is not None:
                yield Figure(f"the same, against {EAGER}", eager_first_token / ours, "x")


def eager_step_ms(model: Any, workload: Workload) -> float:
    """The median time between two tokens, which needs far fewer of them than the slope between two calls does."""
    times: list[float] = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        return scores

    for _ in range(2):  # the first call sets up torch's kernels for each length
        times.clear()
        generate.seconds(model, workload, EAGER_TOKENS, logits_processor=transformers.LogitsProcessorList([note_time]))
    return 1e3 * statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def measure_mixed_trace() -> Iterator[Figure]:
    rates = []
    for name in MIXED_MODELS:
        timing.free_memory()
        rates.append(mixed_rate(name))
        yield Figure(f"{name}, the mixed trace", rates[-1], "tokens/s")
    yield Figure(" against ".join(MIXED_MODELS), rates[0] / rates[1], "x", "at least 0.9")


def mixed_rate(name: str) -> float:
    with injected(family_models.build(name)) as bench:
        return sum(request.output for request in TRACES["mixed"].requests()) / bench.seconds(TRACES["mixed"])


def compiled_step(name: str) -> dict[str, float]:
    """transformers has gpt-oss in bfloat16, since it must download its kernels for MXFP4."""
    model = family_models.build(name)
    if name == ADAPTED:
        with_adapter(model)
    times = generate.time_steps(model, Workload(name), cache_implementation="static")
    torch._dynamo.reset()
    return times


def with_adapter(engine: Any) -> Any:
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(engine, config, autocast_adapter_dtype=False).eval()


def batched_step_ms(bench: Bench, batcher: Any, adapters: list[Any]) -> float:
    """The requests take the adapters in turn."""

    def seconds(tokens: int) -> float:
        requests = bench.requests(Trace(ADAPTED_BATCH, 64, tokens))
        settings = [sampling(each, adapter=adapters[row % len(adapters)]) for row, each in enumerate(requests)]
        start = time.perf_counter()
        batcher.generate([each.prompt for each in requests], settings)
        return time.perf_counter() - start

    many, few = (min(seconds(tokens) for _ in range(3)) for tokens in (generate.MANY, generate.FEW))
    return 1e3 * (many - few) / (generate.MANY - generate.FEW)


def measure_adapters(limits: dict[str, float], steps: list[Any]) -> Iterator[Figure]:
    bench, workload = Bench(family_models.build(ADAPTED)), Workload(ADAPTED)
    plain, plain_prompt = generate.time_steps(bench.engine, workload)["ms"], generate.first_token_ms(bench.engine)
    with tempfile.TemporaryDirectory() as root:
        folders = {str(number): f"{root}/{number}" for number in range(ADAPTERS)}
        for name, folder in folders.items():
            adapted = with_adapter(bench.engine)
            if name == "0":
                label = f"{workload.label}, an adapter"
                steps.append(generate.step_row(bench.engine, workload, label, limits, family_models.step_bytes))
                share = plain / steps[-1]["contenders"][OURS]["ms"]
                yield Figure(f"{workload.label} with an adapter, against none", share, "x", "at least 0.88")
                yield Figure("the same for the first token", plain_prompt / generate.first_token_ms(adapted), "x")
            adapted.save_pretrained(folder)
            adapted.unload()
        with ds_ops.Batcher(bench.engine, adapters=folders) as batcher:
            share = batched_step_ms(bench, batcher, [None]) / batched_step_ms(bench, batcher, list(folders))
    yield Figure(f"{ADAPTED}, B={ADAPTED_BATCH} with {ADAPTERS} adapters, against none", share, "x", "at least 0.75")
    bench.engine.destroy()


def measure(names: list[str], with_peers: bool, failures: runs.Failures) -> dict[str, Any]:
    limits = timing.hardware_limits()
    parts: dict[str, list[Any]] = {"steps": [], "figures": []}
    for name in names:
        timing.free_memory()
        steps, first, start = parts["steps"], len(parts["steps"]), time.perf_counter()
        if name == MIXED:
            figures = measure_mixed_trace()
        elif name in EAGER_BATCHES:
            figures = measure_beside_eager(name, limits, steps, with_peers, failures)
        else:
            figures = measure_adapters(limits, steps) if name == ADAPTED else measure_model(name, limits, steps)
        with failures.noting(name):
            for figure in figures:
                parts["figures"].append(figure._asdict())
                print(f"{figure.label}: {figure.value:,.2f} {figure.unit}", flush=True)
            if with_peers and name in (*BATCHES, ADAPTED):
                timing.free_memory()
                steps[first]["contenders"][COMPILED] = compiled_step(name)
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)
    return {"limits": limits, "parts": {part: rows for part, rows in parts.items() if rows}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-families", description=__doc__)
    names = [*BATCHES, ADAPTED, *EAGER_BATCHES, MIXED]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the models (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="leave out transformers, which takes minutes")
    arguments, failures = runs.begin(parser), runs.Failures()
    # Hidden, or transformers would spend minutes on tuning its kernels, which bench-mixers times.
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    runs.end("families", measure(arguments.only, not arguments.no_peers, failures), arguments, "transformers")
    failures.exit_if_any()


if __name__ == "__main__":
    main()
