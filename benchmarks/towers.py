"""Whisper and vision towers: the rows that the grids' workloads cannot describe."""

import copy
import importlib
import random
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import ds_ops
from benchmarks import timing
from benchmarks.contenders import OURS, TOLERANCE, missing_peers
from tests import oracle

IMAGES, FEWEST_PATCHES, MOST_PATCHES, HEADS, HEAD_SIZE = 32, 64, 4096, 16, 80
WHISPER_TOKENS, WHISPER_ROUNDS = 100, 7  # about what 30 s of speech gives


def packed_images() -> dict[str, Any]:
    draw = random.Random(0)
    lengths = [
        FEWEST_PATCHES,
        MOST_PATCHES,
        *(draw.randrange(FEWEST_PATCHES, MOST_PATCHES, 8) for _ in range(IMAGES - 2)),
    ]
    starts = [0, *accumulate(lengths)]
    bounds = torch.tensor(starts, dtype=torch.int32, device="cuda")
    q, k, v = torch.randn(starts[-1], 3, HEADS, HEAD_SIZE, device="cuda", dtype=torch.bfloat16).unbind(1)
    image = torch.arange(IMAGES, device="cuda").repeat_interleave(bounds.diff())
    mask = q.new_zeros(len(q), len(q)).masked_fill_(image[:, None] != image, -torch.inf)

    def masked() -> Tensor:
        heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask[None, None])[0].transpose(0, 1)

    calls: dict[str, Callable[[], Tensor]] = {
        OURS: lambda: ds_ops.attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds),
        "SDPA with a block-diagonal mask": masked,
    }
    if not missing_peers():
        varlen = importlib.import_module("fa3_fwd_interface").flash_attn_varlen_func
        calls["FlashAttention-3 varlen"] = lambda: varlen(q, k, v, bounds, bounds, MOST_PATCHES, MOST_PATCHES)
    last = slice(*starts[-2:])
    exact = oracle.attention(*(x[None, last].double() for x in (q, k, v)))[0]
    for name, call in calls.items():
        if not (error := (call()[last] - exact).norm() / exact.norm()) < TOLERANCE:
            raise SystemExit(f"{name} is wrong on packed images: its error is {error:.3g}")
    times = timing.median_microseconds(calls)
    label = f"{IMAGES} packed images, {len(q):,} patches, {HEADS} heads of {HEAD_SIZE}"
    return {"label": label, "ms": {name: microseconds / 1e3 for name, microseconds in times.items()}}


def whisper_generate() -> dict[str, Any]:
    import deepspeed  # these take seconds, and no other row needs them
    import transformers

    stacks = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in stacks.items()}
    with torch.device("cuda"):
        config = transformers.WhisperConfig(d_model=768, **sizes)
        untouched = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=torch.bfloat16).eval()
    transformers.logging.set_verbosity_error()  # Whisper's `generate` warns of its own defaults at each call
    ds_ops.install()
    engine = deepspeed.init_inference(copy.deepcopy(untouched), dtype=torch.bfloat16, replace_with_kernel_inject=True)
    features = torch.randn(1, config.num_mel_bins, 3000, device="cuda", dtype=torch.bfloat16)

    def milliseconds(model: Any) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        tokens = model.generate(features, max_new_tokens=WHISPER_TOKENS, min_new_tokens=WHISPER_TOKENS).tolist()
        assert len(tokens[0]) >= WHISPER_TOKENS
        return 1e3 * (time.perf_counter() - start)

    # In turns, because the host sets the pace, and its speed drifts. The first round warms up.
    rounds = [(milliseconds(engine), milliseconds(untouched)) for _ in range(1 + WHISPER_ROUNDS)][1:]
    assert not ds_ops.report(engine).unserved and "steps run on ds_ops' decoder" in ds_ops.report(engine).reason
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    label = f"Whisper-small, `generate`, 30 s of audio to {WHISPER_TOKENS} tokens"
    return {"label": label, "ms": {OURS: ours, "the untouched model": theirs}}


ROWS = [packed_images, whisper_generate]
