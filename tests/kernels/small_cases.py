"""Launches each kernel on small inputs, for compute-sanitizer to watch: `python -m tests.kernels.small_cases`."""

import torch

import ds_ops
from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import Options
from tests.ops.harness import BF16, FP32, Target, frequencies

target = Target(torch.device("cuda"), None)


def step(tokens, lengths, masked=False, dtype=BF16, **shape):
    tensors = target.step(tokens, lengths, dtype=dtype, **shape)
    mask = target.keep(len(lengths), max(lengths) + tokens) if masked else None
    rotary = ds_ops.Rotary(frequencies(64))
    return ds_ops.attention_with_cache(*tensors, cache_lengths=target.ints(lengths), rotary=rotary, mask=mask)


def packed():
    q, k, v = (x[0] for x in target.qkv(260, 260, batch=1))
    bounds = target.ints([0, 30, 30, 260])
    return ds_ops.attention(q, k, v, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)


def results():
    yield step(1, [0, 1500, 70])  # whole items, and one that is merged from several blocks
    yield step(1, [12000], heads=2, kv_heads=1)  # a merge in two rounds
    yield step(2, [5, 300], masked=True)
    yield step(1, [200] * 40, heads=8, kv_heads=8)  # several items to a block
    yield step(250, [0, 500])
    yield step(250, [0, 40], masked=True)
    yield step(20, [0] * 40)  # more blocks of queries than SMs
    yield packed()
    with kernels.portable_only():
        yield step(150, [0, 40], masked=True)
        yield packed()
    yield step(40, [0, 9], dtype=FP32)
    yield ops.softmax(target.randn(1, 2, 3, 300), Options(1.0, causal=True))


if __name__ == "__main__":
    assert all(result.cpu().isfinite().all() for result in results())
    print("launched:", *sorted(kernels.launches))
