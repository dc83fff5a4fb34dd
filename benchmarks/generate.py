"""Times `engine.generate` beside transformers, eager and compiled, on random weights of real shapes.

Prints the tables, and writes them with the JSON and the plot to a folder. docs/performance.md has the method.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

import ds_ops  # noqa: E402
from benchmarks import runs, timing, traces  # noqa: E402

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**18}
MODELS = {
    "llama8b": transformers.LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **_LLAMA),
    "llama1b": transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True, **_LLAMA
    ),
    "smollm360m": transformers.LlamaConfig(
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        tie_word_embeddings=True,
        **_LLAMA | {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152},
    ),
    "gpt2": transformers.GPT2Config(),
}
FEW, MANY = 16, 144  # a step's time is the slope between these numbers of new tokens
PROMPT, FIRST_TOKEN_PROMPT, LONG_PROMPT = 512, 4096, 131072
OURS, EAGER, COMPILED = "ds_ops", "transformers", "transformers, compiled"


class Workload(NamedTuple):
    model: str
    batch: int = 1
    prompt: int = PROMPT
    top_p: float | None = None
    output_scores: bool = False

    @property
    def label(self) -> str:
        extras = [self.prompt != PROMPT and f"a prompt of {self.prompt:,}", self.top_p and f"top-p {self.top_p}"]
        extras.append(self.output_scores and "output_scores")
        return ", ".join(filter(None, [self.model, f"B={self.batch}", *extras]))


WORKLOADS = [
    Workload("llama8b"),
    Workload("llama8b", 4),
    Workload("llama8b", 32),
    Workload("llama8b", prompt=32768),
    Workload("llama8b", output_scores=True),
    Workload("llama1b"),
    Workload("llama1b", top_p=0.9),
    Workload("llama1b", 8),
    Workload("gpt2"),
]
build = functools.partial(traces.random_model, shapes=MODELS)


def seconds(model: Any, workload: Workload, tokens: int, **options: Any) -> float:
    ids = torch.randint(5, 49000, (workload.batch, workload.prompt), device="cuda")
    options |= {"do_sample": True, "top_p": workload.top_p, "top_k": 0} if workload.top_p else {"do_sample": False}
    if workload.output_scores:
        options |= {"output_scores": True, "return_dict_in_generate": True}
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths, **options)
    torch.cuda.synchronize()
    sequences = output.sequences if workload.output_scores else output
    assert sequences.shape == (workload.batch, workload.prompt + tokens)
    return time.perf_counter() - start


def time_steps(model: Any, workload: Workload, **options: Any) -> dict[str, float]:
    first = seconds(model, workload, MANY, **options)
    many = min(seconds(model, workload, MANY, **options) for _ in range(2))
    few = min(seconds(model, workload, FEW, **options) for _ in range(3))
    return {"ms": 1e3 * (many - few) / (MANY - FEW), "first_call_extra_s": first - many}


def first_token_ms(model: Any, tries: int = 6) -> float:
    return 1e3 * min(seconds(model, Workload("llama8b", prompt=FIRST_TOKEN_PROMPT), 1) for _ in range(tries))


def cache_bytes(name: str, tokens: int) -> int:
    config = MODELS[name]
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return 4 * config.num_hidden_layers * kv_heads * (config.hidden_size // config.num_attention_heads) * tokens


def step_bytes(model: Any, workload: Workload) -> int:
    """The weights that a step reads, which are no embedding table unless the head shares it, and the mean cache."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    weights = {*model.parameters(), *model.buffers()} - tables | {model.get_output_embeddings().weight}
    cached = workload.batch * (workload.prompt + (FEW + MANY) // 2)
    return sum(weight.nbytes for weight in weights) + cache_bytes(workload.model, cached)


def step_row(
    engine: Any,
    workload: Workload,
    label: str,
    limits: dict[str, float],
    bytes_of: Callable[[Any, Workload], float] = step_bytes,
) -> dict[str, Any]:
    """An engine's step beside the memory's limit, printed as it is measured."""
    times = time_steps(engine, workload)
    assert "one CUDA graph" in (ds_ops.report(engine).loop or ""), f"{times['ms']:.3f} ms\n{ds_ops.report(engine)}"
    limit = bytes_of(engine.module, workload) / limits["read_tb_per_s"] / 1e9
    print(f"{label}: {times['ms']:.3f} ms, {limit / times['ms']:.0%} of the limit", flush=True)
    return {"label": label, "limit_ms": limit, "contenders": {OURS: times}}


def extra_gigabytes(engine: Any, prompt: int, tokens: int) -> float:
    """The peak of torch's allocations, less the weights and the cache of the tokens themselves."""
    torch.cuda.reset_peak_memory_stats()
    seconds(engine, Workload("llama8b", prompt=prompt), tokens)
    needed = sum(weight.nbytes for weight in engine.parameters()) + cache_bytes("llama8b", prompt + tokens)
    return (torch.cuda.max_memory_allocated() - needed) / 1e9


def measure_ours(name: str, steps: dict[Workload, Any], costs: dict[str, Any]) -> None:
    engine = deepspeed.init_inference(build(name), dtype=torch.bfloat16, replace_with_kernel_inject=True)
    for workload in (workload for workload in WORKLOADS if workload.model == name):
        steps[workload] = {"label": workload.label, "bytes": step_bytes(engine.module, workload)}
        steps[workload]["contenders"] = {OURS: time_steps(engine, workload)}
        assert "CUDA graph" in (ds_ops.report(engine).loop or "")
        if workload == Workload("llama8b"):
            costs["Peak memory beyond weights and cache, GB"] = {OURS: extra_gigabytes(engine, PROMPT, MANY)}
    if name == "llama8b":
        costs[f"The same for a prompt of {LONG_PROMPT:,}, GB"] = {OURS: extra_gigabytes(engine, LONG_PROMPT, 2)}
        costs[f"First token after {FIRST_TOKEN_PROMPT:,}, ms"] = {OURS: first_token_ms(engine)}


def measure_transformers(name: str, steps: dict[Workload, Any], costs: dict[str, Any]) -> None:
    model = build(name)
    for workload in (workload for workload in WORKLOADS if workload.model == name):
        steps[workload]["contenders"][EAGER] = time_steps(model, workload)
    if name == "llama8b":
        costs[f"First token after {FIRST_TOKEN_PROMPT:,}, ms"][EAGER] = first_token_ms(model)
    steps[Workload(name)]["contenders"][COMPILED] = time_steps(model, Workload(name), cache_implementation="static")
    torch._dynamo.reset()


def measure(names: list[str], with_peers: bool) -> dict[str, Any]:
    steps: dict[Workload, Any] = {}
    costs: dict[str, Any] = {}
    ds_ops.install()
    # Ours go first, so that the first call also pays for what CUDA and cuBLAS set up once in a process.
    for part in (measure_ours, measure_transformers)[: 1 + with_peers]:
        for name in names:
            print(f"{part.__name__.removeprefix('measure_')}: {name}", file=sys.stderr)
            part(name, steps, costs)
            timing.free_memory()
    first = steps[Workload(names[0])]["contenders"]
    costs[f"The first call's extra time, {names[0]}, s"] = {name: first[name]["first_call_extra_s"] for name in first}
    limits = timing.hardware_limits()
    for row in steps.values():
        row["limit_ms"] = row["bytes"] / limits["read_tb_per_s"] / 1e9
    cost_rows = [{"label": label, "contenders": figures} for label, figures in costs.items()]
    return {"limits": limits, "parts": {"generation": list(steps.values()), "generation costs": cost_rows}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-generate", description=__doc__)
    timed = list(dict.fromkeys(workload.model for workload in WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=timed, default=timed, help="the models (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="time ds_ops alone, which is much quicker")
    arguments = runs.begin(parser)
    runs.end("generate", measure(arguments.only, not arguments.no_peers), arguments, "transformers")


if __name__ == "__main__":
    main()
