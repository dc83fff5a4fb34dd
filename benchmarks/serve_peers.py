"""Times other engines on the serving traces, each in a process of its own.

The pip build of FlashAttention-3 cannot read pages. So nano-vllm keeps each sequence in one block, and transformers
runs without its block table. Both may be faster with a full build.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.traces import MODELS, TEMPERATURE, TRACES, Trace, byte_level_tokenizer, check_lengths, random_model

NANO_VLLM, TRANSFORMERS = PEERS = "nano-vllm", "transformers"
_FLASH_3 = "fa3_fwd_interface"
_WARM_UP = Trace(40, (100, 200), 4)
_WARM_UP_SHIFT = 100
_MARK = "timed trace:"  # of a line that the parent reads


def missing_packages(peer: str) -> list[str]:
    needed = ("nanovllm", "xxhash", _FLASH_3) if peer == NANO_VLLM else ()
    return [name for name in needed if importlib.util.find_spec(name) is None]


def time_traces(peer: str, model: str, traces: list[str]) -> Iterator[tuple[str, float]]:
    """Each trace's seconds, as they come. A trace on which the peer fails is left out, and its error is shown."""
    groups: dict[int, list[str]] = {}
    for trace in traces:  # nano-vllm's block size is fixed when it starts
        groups.setdefault(_block_size(trace) if peer == NANO_VLLM else 0, []).append(trace)
    with tempfile.TemporaryDirectory() as folder:
        if peer == TRANSFORMERS and importlib.util.find_spec(_FLASH_3):
            _alias_flash_3(Path(folder))
        paths = filter(None, (str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH"), folder))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        for group in groups.values():
            command = [sys.executable, "-m", __name__, peer, model, *group]
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
                for line in child.stdout or ():
                    if line.startswith(_MARK):
                        trace, seconds = line.removeprefix(_MARK).split()
                        yield trace, float(seconds)


def _alias_flash_3(folder: Path) -> None:
    """transformers looks for the module and the distribution that a build from source has."""
    module, record = "flash_attn_interface", folder / "flash_attn_3-3.0.0.dist-info"
    record.mkdir()
    for path, lines in {
        folder / f"{module}.py": [f"from {_FLASH_3} import *"],
        record / "top_level.txt": [module],
        record / "METADATA": ["Metadata-Version: 2.1", "Name: flash_attn_3", "Version: 3.0.0"],
    }.items():
        path.write_text("\n".join([*lines, ""]))


def _block_size(trace: str) -> int:
    """The least multiple of 256 that holds any one request."""
    return -(-max(len(prompt) + output for prompt, output in TRACES[trace].requests()) // 256) * 256


def _stand_in_for_flash_2() -> None:
    """nano-vllm imports FlashAttention-2. With one block for a sequence, its block table is an index of cache rows."""
    flash_3 = importlib.import_module(_FLASH_3)

    def prefill(*tensors: Any, block_table: Any = None, **options: Any) -> Any:
        if block_table is not None:
            raise RuntimeError("this build of FlashAttention-3 cannot prefill after a cached prefix")
        return flash_3.flash_attn_varlen_func(*tensors, **options)

    def decode(*tensors: Any, block_table: Any, **options: Any) -> Any:
        rows = block_table.select(1, 0).contiguous()
        return flash_3.flash_attn_with_kvcache(*tensors, cache_batch_idx=rows, **options)

    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flash_attn", None))
    vars(module).update(flash_attn_varlen_func=prefill, flash_attn_with_kvcache=decode)
    sys.modules[module.__name__] = module


@torch.no_grad()
def _fill_weights(model: torch.nn.Module, folder: str) -> None:
    """As transformers initialises them."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.ones_(weight)
        else:
            torch.nn.init.normal_(weight, std=0.02)


def _nano_vllm(model: str, traces: list[str]) -> Iterator[float]:
    _stand_in_for_flash_2()
    nanovllm = importlib.import_module("nanovllm")
    vars(importlib.import_module("nanovllm.engine.model_runner")).update(load_model=_fill_weights)
    block = _block_size(traces[0])
    with tempfile.TemporaryDirectory() as folder:
        MODELS[model].dtype = torch.bfloat16
        MODELS[model].save_pretrained(folder)
        byte_level_tokenizer(257).save_pretrained(folder)  # it knows next to no token, so decoding takes no time
        engine = nanovllm.LLM(folder, kvcache_block_size=block, max_model_len=block, gpu_memory_utilization=0.95)

    def seconds(trace: Trace, shift: int) -> float:
        requests, options = trace.requests(shift), {"temperature": TEMPERATURE, "ignore_eos": True}
        settings = [nanovllm.SamplingParams(max_tokens=each.output, **options) for each in requests]
        start = time.perf_counter()
        results = engine.generate([each.prompt for each in requests], settings, use_tqdm=False)
        end = time.perf_counter()
        check_lengths(requests, [result["token_ids"] for result in results])
        return end - start

    seconds(_WARM_UP, _WARM_UP_SHIFT)
    yield from (seconds(TRACES[trace], shift) for shift, trace in enumerate(traces))


def _transformers(model: str, traces: list[str]) -> Iterator[float]:
    attention = "flash_attention_3" if importlib.util.find_spec(_FLASH_3) else "sdpa"
    built = random_model(model, "cuda", attn_implementation=attention)
    config = transformers.GenerationConfig(do_sample=True, temperature=TEMPERATURE, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(max_blocks_per_request=0)

    def seconds(trace: Trace, shift: int) -> float:
        requests, outputs = trace.requests(shift), {}
        start = time.perf_counter()
        keys = [manager.add_request(each.prompt, max_new_tokens=each.output) for each in requests]
        for _ in keys:
            if (result := manager.get_result(timeout=120)) is None or result.error:
                raise RuntimeError(f"transformers gave no tokens: {result and result.error}")
            outputs[result.request_id] = result.generated_tokens
        end = time.perf_counter()
        check_lengths(requests, [outputs[key] for key in keys])
        return end - start

    with built.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        seconds(_WARM_UP, _WARM_UP_SHIFT)
        yield from (seconds(TRACES[trace], shift) for shift, trace in enumerate(traces))


def main() -> None:
    peer, model, *traces = sys.argv[1:]
    timed = {NANO_VLLM: _nano_vllm, TRANSFORMERS: _transformers}[peer](model, traces)
    for trace, seconds in zip(traces, timed, strict=True):
        print(f"\n{_MARK} {trace} {seconds}", flush=True)


if __name__ == "__main__":
    main()
