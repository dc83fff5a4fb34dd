"""What a call costs beside its kernel's time: the host's time, and memory."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import ds_ops
from benchmarks.workloads import LLAMA_8B

LAYERS, PROMPT, STEPS = 32, 512, 100


def host_time(padded: bool = False, static: bool = False) -> dict[str, Any]:
    """The median over decode steps. The GPU is idle when a step starts, so no launch waits for room in its queue."""
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig

    _, heads, kv_heads, size = LLAMA_8B
    config = DeepSpeedInferenceConfig(
        hidden_size=heads * size, heads=heads, dtype=torch.bfloat16, rotary_dim=size, rotate_half=True
    )
    context = ds_ops.InferenceContext()
    context.gen_workspace(LAYERS, heads, 1, PROMPT, heads * size, 1, False, config.dtype, 0, PROMPT + STEPS, 1)
    forward = ds_ops.SoftmaxContextOp(config, context=context).forward

    def step(tokens: int, total: int) -> float:
        qkv = torch.randn(1, tokens, (heads + 2 * kv_heads) * size, device="cuda", dtype=config.dtype)
        mask = torch.ones(1, total, device="cuda", dtype=torch.bool) if padded else None
        positions = torch.arange(total - tokens, total, device="cuda")[None] if padded else None
        index = torch.tensor([total], device="cuda") if static else None
        norm_factor, is_prompt = size**-0.25, tokens == total
        torch.cuda.synchronize()
        start = time.perf_counter()
        for layer in range(LAYERS):
            forward(qkv, mask, heads, kv_heads, norm_factor, False, layer, LAYERS, None, is_prompt, index, positions)
        return (time.perf_counter() - start) / LAYERS

    with torch.no_grad():
        step(PROMPT, PROMPT)
        seconds = statistics.median(step(1, PROMPT + 1 + done) for done in range(STEPS))
    label = "host time of a decode call of `SoftmaxContextOp.forward`"
    label += ", with a mask and positions" * padded + ", with `token_idx`" * static
    return {"label": label, "value": 1e6 * seconds, "unit": "µs"}


def extra_memory(tokens: int, keys: int) -> dict[str, Any]:
    _, heads, kv_heads, size = LLAMA_8B
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    q, k, v = (random(1, tokens, count, size) for count in (heads, kv_heads, kv_heads))
    caches = [random(1, kv_heads, keys, size) for _ in range(2)]
    lengths = torch.tensor([keys - tokens], device="cuda", dtype=torch.int32)
    rotary = ds_ops.Rotary(500000.0 ** -(torch.arange(0, size, 2, device="cuda") / size))
    gc.collect()  # or earlier rows could free memory during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=lengths, rotary=rotary)
    extra = torch.cuda.max_memory_allocated() - before - out.nbytes
    return {"label": f"memory beyond the output, S = {tokens:,} and T = {keys:,}", "value": extra / 1e6, "unit": "MB"}


ROWS: list[Callable[[], dict[str, Any]]] = [
    host_time,
    functools.partial(host_time, padded=True),
    functools.partial(host_time, static=True),
    functools.partial(extra_memory, 1, 131072),
    functools.partial(extra_memory, 16, 131072),
    functools.partial(extra_memory, 131072, 131072),
]
