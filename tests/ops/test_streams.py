"""The same bits on every run, on any stream, and from a CUDA graph."""

import pytest
import torch

import ds_ops
from tests import oracle
from tests.ops.harness import (
    BF16,
    FP32,
    assert_appended,
    both_phases,
    cached_attention,
    check_attend,
    check_cached,
    same_bits,
)


@pytest.fixture
def gpu_target(target):
    if target.device.type != "cuda":
        pytest.skip("needs a GPU")
    return target


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("tokens", "keys"), [(1, 9000), (4, 1300), (300, 700)])
def test_the_same_input_gives_the_same_bits(target, dtype, tokens, keys):
    q, k, v = target.qkv(tokens, keys, dtype=dtype)
    first = check_attend(target, q, k, v, causal=True)
    repeats = [ds_ops.attention(q, k, v, causal=True) for _ in range(2 if target.device.type == "cpu" else 50)]
    assert all(same_bits(first, repeat) for repeat in repeats)


@both_phases
def test_a_call_is_ordered_within_a_side_stream(gpu_target, tokens):
    q, k, v = gpu_target.qkv(tokens, 3000)
    expected = check_attend(gpu_target, q, k, v, causal=True)
    late_k = torch.full_like(k, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would overtake the copy
        context = ds_ops.attention(q, late_k.copy_(k), v, causal=True)
    torch.cuda.synchronize()
    assert same_bits(context, expected)


@both_phases
def test_calls_on_two_streams_at_once_do_not_meet(gpu_target, tokens):
    inputs = [gpu_target.qkv(tokens, keys, batch=1) for keys in (3000, 2100)]
    expected = [check_attend(gpu_target, *qkv, causal=True) for qkv in inputs]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # both queues fill up meanwhile, and then run side by side
    contexts = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            contexts.append(ds_ops.attention(*inputs[turn % 2], causal=True))
    torch.cuda.synchronize()
    assert all(same_bits(context, expected[turn % 2]) for turn, context in enumerate(contexts))


@both_phases
def test_a_call_reads_what_the_call_just_before_it_wrote(target, tokens):
    """Nothing waits between these calls, so a kernel that starts early would see old lengths, queries or keys."""
    start, steps = [500, 20], 6
    q, *caches, k, v = target.step(tokens, start, spare=steps * tokens)
    rotary = ds_ops.Rotary(target.rotation(64).inv_freq)

    def run(wait):
        context, lengths, own_caches = q, target.ints(start), [cache.clone() for cache in caches]
        for _ in range(steps):
            for _ in range(2):
                context = ds_ops.attention_with_cache(context, *own_caches, k, v, cache_lengths=lengths, rotary=rotary)
                wait()
            lengths += tokens
            wait()
        return context

    patient = run(torch.get_device_module(target.device).synchronize)
    if target.device.type == "cuda":
        torch.cuda._sleep(20_000_000)
    assert patient.isfinite().all()
    assert same_bits(run(lambda: None), patient)


def test_a_decode_step_sees_lengths_that_the_kernel_before_it_writes(gpu_target):
    """Decode plans while that kernel runs. Only ours let it start so early, so the lengths are a V that one appends."""
    target, lengths, slot = gpu_target, [2900, 7, 640], 200_000
    q, *caches, k, v = target.step(1, lengths)
    expected = check_cached(target, q, *caches, k, v, lengths, causal=True)
    *writer, writer_v = target.step(1, [slot], kv_heads=1, spare=0)
    writer_v.view(torch.int32)[0, 0, 0, :3] = target.ints(lengths)
    writer_length = target.ints([slot])
    late_lengths = writer[2][0, 0, slot].view(torch.int32)[:3]
    for early in ([1, 2000, 0], [-5, 2**31 - 1, 640]):
        late_lengths.copy_(target.ints(early))
        torch.cuda._sleep(20_000_000)
        ds_ops.attention_with_cache(*writer, writer_v, cache_lengths=writer_length)
        assert same_bits(ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=late_lengths), expected)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (40, BF16), (1, FP32)], ids=str)
def test_one_graph_serves_every_length(gpu_target, tokens, dtype):
    target, capacity = gpu_target, 3000
    q, k, v = target.qkv(tokens, tokens, dtype=dtype)
    caches = target.caches([0, 0], capacity, dtype=dtype)
    cache_lengths, rotation = target.ints([0, 0]), target.rotation(64)
    rotary = ds_ops.Rotary(rotation.inv_freq.cpu())

    def step():
        return ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=cache_lengths, rotary=rotary)

    step()
    graph = torch.cuda.CUDAGraph()
    with target.launching(target.kernels_for(q)), torch.cuda.graph(graph):
        context = step()

    for lengths in ([0, 5], [capacity - tokens, 700], [64, 0], [1500, 1500]):
        old_caches = target.caches(lengths, capacity, dtype=dtype)
        fresh = (*target.qkv(tokens, tokens, dtype=dtype), *old_caches, target.ints(lengths))
        for captured, values in zip((q, k, v, *caches, cache_lengths), fresh, strict=True):
            captured.copy_(values)
        graph.replay()
        call = *old_caches, k, v, lengths, rotation
        assert_appended(*caches, *call)
        oracle.assert_accurate(context, lambda dtype, call=call: cached_attention(q.to(dtype), *call, causal=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@both_phases
def test_a_call_runs_on_its_tensors_device_and_leaves_the_current_one(gpu_target, tokens):
    current = torch.cuda.current_device()
    target = gpu_target._replace(device=torch.device("cuda", (current + 1) % torch.cuda.device_count()))
    check_attend(target, *target.qkv(tokens, 3000), causal=True)
    assert torch.cuda.current_device() == current
