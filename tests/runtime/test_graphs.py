"""Graphs are captured once, outlive each other, and are done without if a capture fails."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import ds_ops
from ds_ops.ops import choice
from ds_ops.runtime import graphs
from ds_ops.runtime.graph_cache import KEPT_GRAPHS
from ds_ops.runtime.token_step import TokenStep
from tests.models.twins import inject, left_padded, random_model, token_ids
from tests.runtime.test_loop import assert_ran_our_loop, assert_same_tokens, twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def device(monkeypatch, default_backend):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.mark.parametrize("request_options", [{}, {"num_beams": 2}], ids=["our loop", "transformers' loop"])
def test_one_graph_survives_new_prompts_padding_and_a_workspace_that_grew(device, monkeypatch, request_options):
    capture, captures = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    engine, untouched = twins("gemma3_text", device, {"max_out_tokens": 8})
    for lengths in ([3, 5], [30, 2], [7, 19]):
        assert_same_tokens(engine, untouched, **left_padded(lengths, device), max_new_tokens=40, **request_options)
    assert len(captures) == 1


def test_many_batch_sizes_on_a_side_stream_are_right_and_leave_memory_flat(device):
    used = []
    engine, untouched = twins("llama", device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            for batch in (*range(1, KEPT_GRAPHS + 1), 9, 20, 30):
                assert_same_tokens(engine, untouched, input_ids=token_ids(batch, 4, device), max_new_tokens=5)
            used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert all(later <= earlier for earlier, later in zip(used[1], used[2], strict=True))


def test_a_graph_that_uses_cublas_outlives_the_one_that_was_captured_before_it(device):
    with torch.cuda.stream(torch.cuda.Stream()):
        first, second = (
            inject(random_model("llama", intermediate_size=16384), device, torch.bfloat16) for _ in range(2)
        )
        ids = token_ids(32, 4, device)
        first.generate(ids[:16], max_new_tokens=4)
        expected = second.generate(ids, max_new_tokens=8)
        del first
        gc.collect()
        torch.cuda.empty_cache()
        bystander = torch.ones(2**26, device=device)
        assert torch.equal(second.generate(ids, max_new_tokens=8), expected)
        assert bystander.min() == 1


def run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("disturb", [run_out_of_memory, torch.cuda.synchronize])
@pytest.mark.parametrize("failures", [1, 100])
def test_a_capture_that_fails_costs_no_token_and_is_reported(device, monkeypatch, caplog, disturb, failures):
    engine, untouched = twins("llama", device)
    launch, attempts = TokenStep.forward, []

    def disturbed(step):
        result = launch(step)
        if torch.cuda.is_current_stream_capturing():
            attempts.append(1)
            if len(attempts) <= failures:
                disturb()
        return result

    monkeypatch.setattr(TokenStep, "forward", disturbed)
    assert_same_tokens(engine, untouched, input_ids=token_ids(2, 4, device), max_new_tokens=9)
    assert "because the capture failed" in caplog.text
    if failures == 1:
        assert_ran_our_loop(engine)
    else:
        assert "with no graph, because the capture failed" in ds_ops.report(engine).loop
    assert torch.rand(1, device=device) < 1
    spare, reserved = torch.empty(2**28, device=device), torch.cuda.memory_reserved()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


def test_sampling_follows_the_seed_after_another_kernel_was_missed(device, monkeypatch):
    engine, _ = twins("llama", device)
    monkeypatch.setitem(choice._missing, (device, None, "a kernel of another dtype"), None)
    first, second = (engine.generate(token_ids(1, 4, device), do_sample=True, max_new_tokens=20) for _ in range(2))
    assert not torch.equal(first, second)


def test_batch_sizes_share_a_graph_and_its_dummy_rows_touch_no_memory(device, monkeypatch):
    capture, captures = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    engine, untouched = twins("gpt2", device, {"max_out_tokens": 8})
    for batch in (16, 9, 13, 16):
        assert_same_tokens(engine, untouched, **left_padded([*range(1, batch + 1)], device), max_new_tokens=12)
    assert len(captures) == 1


@contextmanager
def beside(work):
    """Repeats `work` in another thread, and gives the list of its results."""
    done, results = threading.Event(), []

    def repeat():
        while not done.wait(0.0002):
            results.append(work())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
        running.result()


def capture_many(engine):
    for batch in [*range(1, 9), 16, 24] * 2:
        engine.generate(token_ids(batch, 5, engine.device), max_new_tokens=4)
        assert_ran_our_loop(engine)


def test_a_capture_records_nothing_of_another_threads_streams(device):
    engine = inject(random_model("llama"), device, torch.bfloat16)
    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]  # all of torch's pools
    counters = torch.zeros(len(streams), device=device)
    torch.cuda.synchronize()

    def count():
        for stream, counter in zip(streams, counters, strict=True):
            with torch.cuda.stream(stream):
                counter.add_(1)

    with beside(count) as rounds:
        capture_many(engine)
    torch.cuda.synchronize()
    assert set(counters.tolist()) == {len(rounds)} != {0}


def test_another_thread_samples_in_transformers_loop_and_draws_for_itself_during_captures(device):
    engine, ids = inject(random_model("llama"), device, torch.bfloat16), token_ids(1, 4, device)
    other = inject(random_model("llama"), device, torch.bfloat16)

    def sample():
        torch.rand(4, device=device)
        return other.generate(ids, do_sample=True, no_repeat_ngram_size=2, max_new_tokens=8).shape[1]

    with beside(sample) as lengths:
        capture_many(engine)
    assert set(lengths) == {12}


def test_the_memory_of_a_large_batchs_graph_is_gone_after_the_next_call(device):
    engine = inject(random_model("llama", vocab_size=100_000), device, torch.bfloat16)

    def reserved_after(batch):
        engine.generate(token_ids(batch, 4, device), max_new_tokens=4)
        assert_ran_our_loop(engine)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved_after(1)
    assert reserved_after(2000) > before + 2000 * 100_000 * 2
    assert reserved_after(1) < before + 2**26


PLUGGED = """
import sys, torch
torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "take", "give"))
import ds_ops
from tests.models.twins import token_ids, twins
engine, untouched = twins("llama", torch.device("cuda", 0), {"max_out_tokens": 4})
ids = token_ids(2, 5, "cuda")
assert torch.equal(engine.generate(ids, max_new_tokens=20), untouched.generate(ids, max_new_tokens=20))
print(ds_ops.report(engine).loop)
"""
ALLOCATOR = """
extern "C" void* take(size_t size, int, cudaStream_t) { void* p = nullptr; cudaMalloc(&p, size); return p; }
extern "C" void give(void* p, size_t, int, cudaStream_t) { cudaFree(p); }
"""


@pytest.mark.slow
def test_generation_works_under_a_pluggable_allocator(device, tmp_path):
    source, library = tmp_path / "allocator.cu", tmp_path / "allocator.so"
    source.write_text(ALLOCATOR)
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", source, "-o", library], check=True)
    run = subprocess.run([sys.executable, "-c", PLUGGED, library], capture_output=True, text=True)
    assert "ds_ops, with no graph, because a pluggable allocator" in run.stdout, run.stderr
