"""A fused family's `generate_batch` runs on a Batcher, with the arguments and results of the untouched model's."""

import copy
import dataclasses
import gc
import pickle
import time
import weakref
from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

import ds_ops
from ds_ops.batching import sizing
from ds_ops.batching.worker import Worker
from ds_ops.inject.batching import generate_batch
from ds_ops.runtime.paged.runner import PoolSize
from tests.batching.oracle import alone, logits_of, random_prompt
from tests.inject.both_tiers import twins_of
from tests.inject.test_continuous_batching import no_flash_attention_and_no_collection  # noqa: F401
from tests.models.twins import VOCABULARY, inject

PROMPTS = [random_prompt(length) for length in (5, 2, 21)]
SAMPLED = {"do_sample": True, "temperature": 1.5}


def batch(model, prompts=PROMPTS, config=None, batching=None, **arguments):
    """transformers' default pool would take all free memory."""
    batching = ContinuousBatchingConfig(**{"num_blocks": 16, "max_batch_tokens": 64} | (batching or {}))
    config = GenerationConfig(**{"max_new_tokens": 6} | (config or {}))
    return model.generate_batch(
        prompts, **{"generation_config": config, "continuous_batching_config": batching} | arguments
    )


def tokens_of(outputs):
    return [output.generated_tokens for output in outputs.values()]


def without_times(outputs):
    times = {"created_time": 0, "lifespan": ()}
    return [(key, dataclasses.replace(output, **times)) for key, output in outputs.items()]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "ds_ops"]


def assert_ran_on_a_batcher(engine):
    report = ds_ops.report(engine)
    assert (report.loop, report.unserved) == ("ds_ops, on a Batcher", {})


@pytest.fixture
def batchers(monkeypatch):
    """Notes the arguments of each Batcher."""
    monkeypatch.setattr(generate_batch, "Batcher", spy := mock.Mock(wraps=ds_ops.Batcher))
    return spy


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_outputs_are_the_untouched_models(device, family, caplog):
    engine, untouched = twins_of(family, device)
    prompts = [[number, 7] for number in (*range(1, 12), 1)]  # transformers runs them in another order
    config = {"eos_token_id": [alone(untouched, prompts[0], 3)[-1], -1, VOCABULARY]}
    ours, theirs = (batch(model, prompts, config) for model in (engine, untouched))
    assert without_times(ours) == without_times(theirs)
    assert type(ours["req_0"]) is GenerationOutput and len({*map(len, tokens_of(ours))}) > 1
    assert_ran_on_a_batcher(engine)
    assert engine.generate_batch([]) == {} and not warnings_in(caplog)


def test_a_config_that_is_passed_takes_nothing_from_the_models_own(device):
    engine, untouched = twins_of("llama", device)
    first = alone(untouched, PROMPTS[0], 1)[0]
    own = {"repetition_penalty": 9.0, "min_new_tokens": 3, "max_new_tokens": 4, "stop_strings": ["a"], "top_k": 50}
    for model in (engine, untouched):
        model.generation_config.update(**SAMPLED, **own, eos_token_id=first)
        model.config.eos_token_id = first
    for config in ({}, {"eos_token_id": first}):
        assert without_times(batch(engine, config=config)) == without_times(batch(untouched, config=config))
    assert_ran_on_a_batcher(engine)


@pytest.mark.parametrize(("arguments", "length"), [({}, 3), ({"max_new_tokens": 5}, 5)])
def test_with_no_config_the_models_own_counts(device, arguments, length):
    engine, untouched = twins_of("llama", device)
    engine.generation_config.max_new_tokens = 3
    assert tokens_of(engine.generate_batch(PROMPTS, **arguments)) == [alone(untouched, x, length) for x in PROMPTS]


def test_with_no_limit_a_request_runs_to_its_end_token_or_the_context(device):
    engine, untouched = twins_of("llama", device, max_position_embeddings=48)
    engine.generation_config.max_new_tokens = 3
    config = {"max_new_tokens": None, "max_length": 8}
    [tokens] = tokens_of(batch(engine, PROMPTS[:1], config))
    assert tokens == alone(untouched, PROMPTS[0], 48 - 5)
    config["eos_token_id"] = max(tokens, key=tokens.index)
    assert tokens_of(batch(engine, PROMPTS[:1], config)) == tokens_of(batch(untouched, PROMPTS[:1], config))


def test_several_sequences_for_a_prompt_have_transformers_keys_and_draws_of_their_own(device):
    engine, untouched = twins_of("llama", device)
    ours, theirs = (batch(model, config=SAMPLED | {"num_return_sequences": 3}) for model in (engine, untouched))
    assert [(key, x.request_id, x.prompt_ids) for key, x in ours.items()] == [
        (key, x.request_id, x.prompt_ids) for key, x in theirs.items()
    ]
    assert len({*map(tuple, tokens_of(ours))}) == len(ours)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}, {"temperature": 1e-5}])
def test_each_sampling_setting_is_applied(device, narrowing):
    engine, untouched = twins_of("llama", device)
    assert tokens_of(batch(engine, config=SAMPLED | narrowing)) == [alone(untouched, x, 6) for x in PROMPTS]
    assert_ran_on_a_batcher(engine)


def test_the_configs_seed_or_else_torchs_decides_the_draws(device):
    engine, _ = twins_of("llama", device)

    def drawn(torch_seed, seed):
        torch.manual_seed(torch_seed)
        return tokens_of(batch(engine, config=SAMPLED, batching={"seed": seed}))

    assert drawn(1, 0) == drawn(2, 0) != drawn(1, 5)
    assert drawn(1, None) == drawn(1, None) != drawn(2, None)


def test_log_probabilities_are_the_untouched_models(device):
    engine, untouched = twins_of("llama", device)
    ours, theirs = (batch(model, batching={"return_logprobs": True}) for model in (engine, untouched))
    for key, output in theirs.items():
        assert len(output.logprobs) == 6 and ours[key].logprobs == pytest.approx(output.logprobs, abs=2e-4)
    drawn = batch(engine, config={"do_sample": True}, batching={"return_logprobs": True})["req_0"]
    rows = logits_of(untouched, drawn.prompt_ids + drawn.generated_tokens).log_softmax(1)[4:-1]
    assert drawn.logprobs == pytest.approx(rows[range(6), drawn.generated_tokens].tolist(), abs=2e-4)
    assert_ran_on_a_batcher(engine)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_times_are_each_requests_own(device, is_recorded):
    engine, _ = twins_of("llama", device)
    start = time.perf_counter()
    outputs = batch(engine, batching={"max_requests_per_batch": 1}, record_timestamps=is_recorded).values()
    times = [moment for output in outputs for moment in output.lifespan]
    assert sorted({start, *times, end := time.perf_counter()}) == [start, *times, end]
    for output in outputs:
        assert start < output.created_time < output.lifespan[0]
        if is_recorded:
            assert len(set(output.timestamps)) == 6 and output.timestamps == sorted(output.timestamps)
            assert output.lifespan[0] <= output.timestamps[0] and output.timestamps[-1] <= output.lifespan[1]
        else:
            assert output.timestamps is None


@pytest.mark.parametrize("is_shown", [False, True])
def test_the_progress_bar_shows_only_when_asked_for(device, capsys, is_shown):
    batch(twins_of("llama", device)[0], progress_bar=is_shown)
    assert ("Solving 3 requests: 100%" in capsys.readouterr().err) == is_shown


def test_a_bad_prompt_fails_alone_and_is_logged(device, caplog):
    engine, untouched = twins_of("llama", device)
    outputs = batch(engine, [[], PROMPTS[0], [VOCABULARY]])
    assert tokens_of(outputs) == [[], alone(untouched, PROMPTS[0], 6), []]
    assert [each.status for each in outputs.values()] == [
        RequestStatus.FAILED,
        RequestStatus.FINISHED,
        RequestStatus.FAILED,
    ]
    assert "empty" in outputs["req_0"].error and f"the token {VOCABULARY}" in outputs["req_2"].error
    [message] = warnings_in(caplog)
    assert "['req_0', 'req_2']" in message


def test_an_error_in_the_loop_is_logged_and_keeps_the_tokens_so_far(device, monkeypatch, caplog):
    engine, untouched = twins_of("llama", device)
    stock, passes = Worker.forward, iter(range(3))

    def forward(*arguments):
        if next(passes, None) is None:
            raise MemoryError("no room")
        stock(*arguments)

    monkeypatch.setattr(Worker, "forward", forward)
    [output] = batch(engine, PROMPTS[:1]).values()
    assert (output.status, output.generated_tokens) == (RequestStatus.FAILED, alone(untouched, PROMPTS[0], 2))
    assert "no room" in output.error and "no room" in caplog.text


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ({"persistent_manager": True}, "persistent_manager"),
        ({"config": {"suppress_tokens": list(range(60))}}, "suppress_tokens"),
        ({"config": SAMPLED | {"typical_p": 0.5}, "batching": {"seed": 1}}, "typical_p"),
        ({"config": SAMPLED | {"top_p": 0.0}}, "top_p"),
        ({"config": {"remove_invalid_values": True}}, "InfNanRemove"),
        ({"config": SAMPLED, "batching": {"return_logprobs": True, "seed": 1}}, "return_logprobs"),
        ({"batching": {"drop_unsupported_processors": False}}, "drop_unsupported_processors"),
        ({"prompts": [random_prompt(125)]}, "context of 128"),
    ],
)
def test_what_the_batcher_cannot_honour_is_named_once_and_left_to_transformers(device, call, named, caplog):
    engine, untouched = twins_of("llama", device)
    for _ in range(2):
        assert tokens_of(batch(engine, **call)) == tokens_of(batch(untouched, **call))
    [message], report = warnings_in(caplog), ds_ops.report(engine)
    assert named in message and named in report.loop and report.loop.startswith("transformers")
    assert [calls for reason, calls in report.unserved.items() if named in reason] == [2]


def test_a_manager_that_is_kept_takes_later_calls_until_it_is_destroyed(device):
    engine, untouched = twins_of("llama", device)
    for model in (engine, untouched):
        batch(model, persistent_manager=True)
    assert without_times(batch(engine)) == without_times(batch(untouched))
    engine.destroy_cached_continuous_batching_manager()
    assert next(iter(batch(engine))) == "req_0" and "Batcher" in ds_ops.report(engine).loop


@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp"])
def test_a_model_that_the_batcher_cannot_run_is_named_and_left_to_transformers(device, name, caplog):
    engine, untouched = twins_of("llama", device)
    for model in (engine.module, untouched):
        model.get_submodule(name).register_forward_hook(lambda _, inputs, output: -output)
    assert tokens_of(batch(engine)) == tokens_of(batch(untouched))
    [message] = warnings_in(caplog)
    assert "hook" in message and any("hook" in reason for reason in ds_ops.report(engine).unserved)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ({"do_sample": True}, "do_sample"),
        ({"attention_mask": torch.tensor([[0, 1]])}, "attention_mask"),
        ({"config": {"repetition_penalty": 9.0}}, "repetition_penalty"),
        ({"config": {"min_new_tokens": 6, "eos_token_id": list(range(50))}}, "min_new_tokens"),
    ],
)
def test_what_transformers_drops_is_dropped_and_named_once(device, call, named, caplog):
    engine, untouched = twins_of("llama", device)
    assert tokens_of(batch(engine, **call)) == tokens_of(batch(engine, **call)) == tokens_of(batch(untouched, **call))
    [message] = warnings_in(caplog)
    assert named in message
    assert_ran_on_a_batcher(engine)


def test_the_pool_fits_the_call_within_the_batchers_default(device, batchers, monkeypatch):
    engine, untouched = twins_of("gemma3_text", device)

    def pool_of(prompts, **batching):
        outputs = batch(engine, prompts, batching={"num_blocks": None} | batching)
        assert tokens_of(outputs)[-1] == alone(untouched, prompts[-1], 6)
        return batchers.call_args.kwargs["cache_tokens"]

    assert pool_of(PROMPTS[:2]) == 64
    assert pool_of(PROMPTS * 8) > 600 and pool_of(PROMPTS * 8, num_blocks=1) == 256
    assert pool_of(PROMPTS, max_memory_percent=1e-9) == 21 + 6
    monkeypatch.setattr(sizing, "pool_size", lambda *_: PoolSize(10))
    assert pool_of(PROMPTS * 8) == 80  # its two groups of layers share the pages
    assert_ran_on_a_batcher(engine)


def test_fields_that_tune_transformers_change_nothing_or_tune_the_batcher(device, batchers, caplog):
    engine, untouched = twins_of("llama", device)
    tuned = {"allow_block_sharing": False, "use_async_batching": True, "scheduler_type": "prefill_first"}
    assert tokens_of(batch(engine, batching=tuned, warmup=False)) == tokens_of(batch(untouched))
    assert batchers.call_args.kwargs["prefix_cache"] is False and not warnings_in(caplog)


def test_it_runs_in_inference_mode_and_ends_training_mode(device):
    engine, untouched = twins_of("gpt2", device)
    engine.module.train()
    with torch.inference_mode():
        assert tokens_of(batch(engine)) == [alone(untouched, x, 6) for x in PROMPTS]
    assert_ran_on_a_batcher(engine)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: inject(copy.copy(x.module), x.device),
    ],
    ids=["copy", "deepcopy", "pickle", "second injection"],
)
def test_a_duplicate_batches_with_its_own_generation_config(device, duplicate):
    engine, untouched = twins_of("llama", device)
    batch(engine)
    twin = duplicate(engine)
    twin.generate(torch.tensor(PROMPTS[:1], device=device), max_new_tokens=1)
    assert ds_ops.report(twin).loop.startswith("ds_ops") and "Batcher" not in ds_ops.report(twin).loop
    engine.generation_config, twin.generation_config = (GenerationConfig(max_new_tokens=most) for most in (2, 4))
    assert tokens_of(twin.generate_batch(PROMPTS)) == [alone(untouched, x, 4) for x in PROMPTS]
    assert_ran_on_a_batcher(twin)


def test_after_destroy_the_weights_go_without_the_collector(device):
    engine, _ = twins_of("llama", device)
    weight = weakref.ref(engine.module.lm_head.weight)
    gc.disable()
    try:
        batch(engine, [*PROMPTS, []], record_timestamps=True)
        engine.destroy()
        del engine
        assert weight() is None
    finally:
        gc.enable()
