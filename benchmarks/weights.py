"""Times projections and a llama8b in 16, 8 and 4 bits, on random weights.

Prints each row as it is measured, and writes the tables with the JSON to a folder.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

import ds_ops  # noqa: E402
from benchmarks import generate, projections, runs, timing  # noqa: E402
from benchmarks.serve_rows import Bench, Figure  # noqa: E402
from benchmarks.traces import Trace  # noqa: E402

MODEL = "llama8b"
PARTS = ("projections", "steps", "prompt", "serving", "loading")
# Each size at which a kernel or a graph changes, and the one after it, which wastes the most.
BATCHES = {"bf16": (9, 16, 17, 25, 32, 33, 41, 48, 49, 57, 64, 128, 256), "fp8": (1, 16), "int8": (1,), "int4": (1, 16)}
# With the output tokens a second that TensorRT-LLM publishes for FP8.
TRACES = {Trace(4096, 128, 128): 28_312, Trace(768, 1000, 1000): 15_220, Trace(512, 2048, 128): 3_450}


def held_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def serving(bench: Bench) -> Iterator[Figure]:
    ds_ops.quantize(bench.engine, cache="fp8")
    for trace, published in TRACES.items():
        rate = trace.count * trace.output / bench.seconds(trace)
        label = f"fp8 with an FP8 cache, {trace.prompt} in, {trace.output} out"
        yield Figure(label, rate, "tokens/s", f"at least {0.9 * published:,.0f}")


def loading(formats: list[str]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        generate.build(MODEL).save_pretrained(folder)
        for name in formats:
            timing.free_memory()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            engine = ds_ops.load(folder, dtype=torch.bfloat16, weights=name)
            extra = torch.cuda.max_memory_allocated() - before - held_bytes(engine.module)
            yield Figure(f"{name}, the peak while loading beyond the weights", extra / 1e9, "GB", "at most 3")
            del engine


def measure_model(
    name: str, arguments: argparse.Namespace, limits: dict[str, float], steps: list[Any]
) -> Iterator[Figure]:
    """Adds its rows to `steps`."""
    model = generate.build(MODEL)
    model.generation_config.eos_token_id = None
    bench = Bench(model)
    if name != "bf16":
        ds_ops.quantize(bench.engine, weights=name)
    if "steps" in arguments.only:
        for batch in arguments.batches or BATCHES[name]:
            steps.append(generate.step_row(bench.engine, generate.Workload(MODEL, batch), f"{name}, B={batch}", limits))
    if "prompt" in arguments.only:
        label = f"{name}, the first token after {generate.FIRST_TOKEN_PROMPT:,}"
        yield Figure(label, generate.first_token_ms(bench.engine), "ms")
    if "serving" in arguments.only and name == "fp8":
        yield from serving(bench)
    bench.close()
    bench.engine.destroy()


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    limits = timing.hardware_limits()
    parts: dict[str, list[Any]] = {"projections": [], "steps": [], "figures": []}

    def note(figures: Iterator[Figure]) -> None:
        for figure in figures:
            parts["figures"].append(figure._asdict())
            print(f"{figure.label}: {figure.value:,.2f} {figure.unit}", flush=True)
        timing.free_memory()

    for name in projections.FORMATS if "projections" in arguments.only else ():
        if name.split()[0] in arguments.formats:
            parts["projections"] += projections.rows(name, limits)
    for name in arguments.formats if {"steps", "prompt", "serving"} & set(arguments.only) else ():
        note(measure_model(name, arguments, limits, parts["steps"]))
    if "loading" in arguments.only:
        note(loading([name for name in arguments.formats if name != "bf16"]))
    return {"limits": limits, "parts": {part: rows for part, rows in parts.items() if rows}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-weights", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    parser.add_argument("--formats", nargs="+", choices=BATCHES, default=list(BATCHES), help="(default: all)")
    parser.add_argument("--batches", nargs="+", type=int, help="the sizes of the steps (default: each format's own)")
    arguments = runs.begin(parser)
    runs.end("weights", measure(arguments), arguments, "transformers", "gemlite")


if __name__ == "__main__":
    main()
