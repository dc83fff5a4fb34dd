"""transformers' continuous batching gives the untouched model's tokens, and leaves the model on ds_ops."""

import copy
from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import ds_ops
from tests.inject.both_tiers import both_originals, model_of, on_each, twins_of
from tests.inject.test_attention import pair_with_sinks
from tests.models.twins import assert_same_logits, inject, token_ids

PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]
on_both_tiers = pytest.mark.parametrize("family", ["llama", "jais2"])


@pytest.fixture(autouse=True)
def no_flash_attention_and_no_collection():
    """transformers would switch to flash attention if it is installed, even in float32. A collection takes long."""
    api = "transformers.generation.continuous_batching.continuous_api"
    absent = {f"is_flash_attn_{version}_available": lambda **_: False for version in (2, 3)}
    with mock.patch.multiple(api, gc=mock.Mock(), **absent):
        yield


def settings():
    return {
        "generation_config": GenerationConfig(max_new_tokens=4, eos_token_id=0, do_sample=False),
        "continuous_batching_config": ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
    }


def batch_tokens(model, **options):
    tokens = [each.generated_tokens for each in model.generate_batch(PROMPTS, **settings(), **options).values()]
    assert len(tokens) == len(PROMPTS) and all(tokens)
    return tokens


def ask(manager):
    manager.add_request(PROMPTS[0], max_new_tokens=4)
    return manager.get_result(timeout=60).generated_tokens


@torch.no_grad()
def assert_back_on_ds_ops(engine, untouched):
    before, ids = ds_ops.report(engine), token_ids(2, 6, engine.device)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    assert engine.config._attn_implementation.startswith("ds_ops")
    assert (before.layers, ds_ops.report(engine).unserved) == (2, before.unserved)
    assert "continuous batching" not in before.reason


@on_both_tiers
@both_originals
def test_a_manager_gives_the_untouched_tokens_and_is_reported(device, family, original):
    engine, untouched = twins_of(family, device, attn_implementation=original)
    with engine.continuous_batching_context_manager(**settings()) as manager:
        assert ask(manager) == batch_tokens(untouched)[0]
    [reason] = ds_ops.report(engine).unserved
    assert "continuous batching" in reason
    assert ds_ops.report(engine).tier == ("fused" if family == "llama" else "attention")
    assert_back_on_ds_ops(engine, untouched)


def test_a_model_with_sinks_gives_the_untouched_tokens(device):
    engine, untouched = pair_with_sinks(device, num_hidden_layers=2)
    assert batch_tokens(engine) == batch_tokens(untouched)
    assert_back_on_ds_ops(engine, untouched)


@on_both_tiers
def test_generate_with_a_paged_cache_gives_the_untouched_tokens(device, family, caplog):
    engine, untouched = twins_of(family, device)
    ids = token_ids(2, 4, device)
    request = {"input_ids": ids, "attention_mask": ids > 0, "cache_implementation": "paged", "max_new_tokens": 4}
    small = settings()["continuous_batching_config"]
    api = "transformers.generation.continuous_batching.continuous_api.ContinuousBatchingConfig.__post_init__"
    with mock.patch(api, lambda config: vars(config).update(vars(small))):  # the default takes all free memory
        ours, theirs = on_each(engine, untouched, lambda model: model.generate(**request, do_sample=False))
    assert ours.tolist() == theirs.tolist()
    assert ds_ops.report(engine).loop == ("ds_ops, on a Batcher" if family == "llama" else None)
    assert "generate_batch ignores" not in caplog.text
    assert_back_on_ds_ops(engine, untouched)


@on_both_tiers
def test_a_manager_that_is_kept_serves_a_second_call(device, family):
    engine, untouched = twins_of(family, device)
    expected = batch_tokens(untouched)
    for _ in range(2):
        assert batch_tokens(engine, persistent_manager=True) == expected
        assert_back_on_ds_ops(engine, untouched)
    engine.destroy_cached_continuous_batching_manager()


def test_the_model_is_off_ds_ops_only_while_some_manager_runs(device):
    engine, untouched = twins_of("jais2", device)
    expected = batch_tokens(untouched)[0]
    manager = engine.init_continuous_batching(**settings())
    assert_back_on_ds_ops(engine, untouched)
    try:
        with engine.continuous_batching_context_manager(**settings()) as first:
            assert ask(first) == expected
            manager.start()
            assert ask(manager) == expected
        assert ask(manager) == expected
        report = ds_ops.report(engine)
        assert report.layers == 0 and "continuous batching" in report.reason and "init_inference" not in report.reason
    finally:
        manager.stop()
    assert_back_on_ds_ops(engine, untouched)


@pytest.mark.parametrize("method", ["_get_logits_processor", "forward"], ids=["set-up", "loop"])
def test_a_failure_leaves_the_model_on_ds_ops(device, method):
    engine, untouched = twins_of("jais2", device)
    failure = mock.patch.object(engine.module, method, autospec=True, side_effect=RuntimeError("no memory"))
    with failure, pytest.raises((RuntimeError, AssertionError)):
        batch_tokens(engine)
    assert_back_on_ds_ops(engine, untouched)


def test_the_model_of_a_destroyed_engine_still_batches(device):
    engine, untouched = twins_of("llama", device)
    engine.destroy()
    assert batch_tokens(engine.module) == batch_tokens(untouched)


def test_a_fused_family_that_was_loaded_for_paged_attention_is_injected(device):
    model = model_of("llama", attn_implementation="paged|eager")
    engine = inject(copy.deepcopy(model), device)
    expected = batch_tokens(model.to(device))
    assert batch_tokens(engine) == expected
    with engine.continuous_batching_context_manager(**settings()) as manager:
        assert ask(manager) == expected[0]
    assert ds_ops.report(engine).tier == "fused"
