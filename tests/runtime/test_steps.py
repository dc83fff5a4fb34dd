"""A step's dummy rows and limit, and the loop's running ahead. On a CPU a stand-in graph calls the step again."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import capturing, graphs, step
from ds_ops.runtime.speculation import round as rounds
from tests.inject.whispers import whispers
from tests.models.twins import assert_same_logits, left_padded, stepwise_logits, token_ids, twins
from tests.runtime.test_endurance import Interrupt, held_bytes
from tests.runtime.test_speculation import akin, glide

GPU = torch.device("cuda")
MODES = {
    "plain": lambda model: {},
    "beams": lambda model: {"num_beams": 2},
    "lookup": lambda model: {"prompt_lookup_num_tokens": 3},
    "tree": lambda model: {"assistant_model": akin(model), "cape": 4},
    "branches": lambda model: {"assistant_model": akin(model), "num_tree_tokens": 20},
    "glide": lambda model: {"assistant_model": glide()},
}


class Replayer:
    is_alive = True

    def __init__(self, body, *_):
        self.replay = body


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    if device.type != "cuda":
        graph_rows = capturing.graph_rows
        monkeypatch.setattr(capturing, "graph_rows", lambda sequences, _: graph_rows(sequences, GPU))
        monkeypatch.setattr(graphs, "capture", Replayer)
        for module in (capturing, rounds):
            monkeypatch.setattr(module, "graph_obstacle", lambda _: None)


def assert_same_tokens(engine, untouched, mode, inputs, **options):
    own = MODES[mode](untouched)
    expected = untouched.generate(**inputs, **options, **own if mode == "beams" else {})
    assert engine.generate(**inputs, **options, **own).tolist() == expected.tolist()
    assert mode == "beams" or "one CUDA graph" in ds_ops.report(engine).loop


@given(st.integers(1, 5000))
def test_a_graph_has_few_dummy_rows(sequences):
    rows = capturing.graph_rows(sequences, GPU)
    assert sequences <= rows <= max(sequences + 7, sequences * 9 / 8) and capturing.graph_rows(rows, GPU) == rows


def test_there_are_few_graph_sizes():
    assert len({capturing.graph_rows(sequences, GPU) for sequences in range(1, 257)}) == 31


@pytest.mark.parametrize("mode", MODES)
def test_dummy_rows_change_no_token_as_batches_of_several_sizes_take_turns(device, as_on_a_gpu, mode):
    engine, untouched = twins("mistral", device, {"max_out_tokens": 8})
    for batch in (11, 16, 9):
        inputs = left_padded([1 + row * 5 % 7 for row in range(batch)], device)
        options = {"max_new_tokens": 12, "eos_token_id": [3, 11, 40], "repetition_penalty": 1.2}
        assert_same_tokens(engine, untouched, mode, inputs, **options)


def test_whispers_steps_take_dummy_rows(device, as_on_a_gpu):
    engine, untouched = whispers(device)
    torch.manual_seed(0)
    config = untouched.config
    features = torch.randn(10, config.num_mel_bins, 2 * config.max_source_positions, device=device)
    assert torch.equal(*(model.generate(features, max_new_tokens=8) for model in (engine, untouched)))
    assert "decode steps run on ds_ops' decoder" in ds_ops.report(engine).reason


@pytest.mark.parametrize("mode", MODES)
def test_sequences_that_outgrow_a_graphs_limit_go_on_unchanged(device, as_on_a_gpu, monkeypatch, mode):
    monkeypatch.setattr(step.Step, "least_limit", 1)
    monkeypatch.setattr(rounds.Round, "least_limit", 1)
    engine, untouched = twins("mistral", device, {"max_out_tokens": 1})
    for _ in range(2):
        assert_same_tokens(engine, untouched, mode, left_padded([2, 4], device), max_new_tokens=40)


@torch.no_grad()
def test_a_steps_result_is_the_callers_own(device, as_on_a_gpu):
    engine, untouched = twins("llama", device)
    ids = token_ids(10, 8, device)
    cache = engine(ids[:, :4])[CACHE_NAME]
    states = [engine.module.model(ids[:, [place]], **{CACHE_NAME: cache}).last_hidden_state for place in range(4, 8)]
    assert_same_logits(untouched.lm_head(torch.cat(states, 1)), stepwise_logits(untouched, ids, [8])[:, 4:])


@pytest.mark.parametrize("mode", ["plain", "lookup"])
@pytest.mark.parametrize("most", [5, 10**9])
def test_memory_follows_the_tokens_that_are_made_and_not_the_limit(device, mode, most):
    engine, untouched = twins("llama", device, max_position_embeddings=2**20)
    inputs, during = left_padded([6] + [5] * 299, device), []
    options = {
        "min_new_tokens": 4,
        "eos_token_id": list(range(1, 97)),
        **MODES[mode](untouched),
    }
    engine.lm_head.weight.data[0] = 0  # so that the fifth token ends each row
    engine.generate(token_ids(9, 2, device), max_new_tokens=3)
    before = held_bytes(device)
    streamer = Interrupt(3, lambda: during.append(held_bytes(device)))
    assert engine.generate(**inputs, max_new_tokens=most, **options, streamer=streamer).shape == (300, 11)
    cache_bytes = 300 * 11 * 2 * 2 * 2 * 64 * 4
    assert during[0] - before < 3 * cache_bytes
    assert held_bytes(device) - before < cache_bytes


@pytest.fixture
def captures(as_on_a_gpu, monkeypatch):
    capture, calls = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *arguments: calls.append(1) or capture(*arguments))
    return calls


@torch.no_grad()
def test_two_batches_that_take_turns_in_a_callers_loop_are_captured_once_each(device, captures):
    engine, _ = twins("llama", device)
    batches = [token_ids(sequences, 1, device) for sequences in (200, 1)]
    caches = [engine(ids)[CACHE_NAME] for ids in batches]
    for _ in range(3):
        for ids, cache in zip(batches, caches, strict=True):
            engine(ids, **{CACHE_NAME: cache})
    assert len(captures) == 2


def test_a_call_in_which_another_rank_cannot_capture_says_so_and_the_next_has_a_graph(device, captures, monkeypatch):
    engine, untouched = twins("llama", device)
    inputs = left_padded([2, 4], device)
    with monkeypatch.context() as patch:
        patch.setattr(capturing, "least_among_replayers", lambda _, *values: [0] * len(values))
        engine.generate(**inputs, max_new_tokens=4)
    assert "with no graph, because another rank cannot capture" in ds_ops.report(engine).loop
    assert_same_tokens(engine, untouched, "plain", inputs, max_new_tokens=4)
    assert len(captures) == 1
