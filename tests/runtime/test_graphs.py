"""Graphs are captured once, outlive each other, and are done without if a capture fails."""

import gc

import pytest
import torch

import ds_ops
from ds_ops.ops import choice
from ds_ops.runtime import graphs
from ds_ops.runtime.step import Step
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
            for batch in range(1, graphs.KEPT_GRAPHS + 4):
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
    launch, attempts = Step._launch, []

    def disturbed(step):
        attempts.append(launch(step))
        if len(attempts) <= failures:
            disturb()
        return attempts[-1]

    monkeypatch.setattr(Step, "_launch", disturbed)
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
