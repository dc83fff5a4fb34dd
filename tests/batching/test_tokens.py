"""Each request gets the untouched model's tokens for its prompt alone, whatever else the Batcher does."""

import copy
import random
from unittest import mock

import pytest
import torch

from ds_ops import Batcher, Sampling
from ds_ops.batching.scheduler import Scheduler
from ds_ops.loading.families.latent import WITH_LATENTS
from ds_ops.ops import kernels
from tests.batching.oracle import alone, assert_greedy, assert_pool_is_idle, logits_of, random_prompt
from tests.models.twins import FAMILIES, inject, random_model, twins, with_weights_in


def with_shared_prefixes(draw, count, longest=70):
    prefixes = [random_prompt(draw.randint(16, longest - 10), seed) for seed in range(3)]
    tails = (random_prompt(draw.randint(1, 10), draw.random()) for _ in range(count))
    return [draw.choice([[], *prefixes])[: draw.choice([32, longest])] + tail for tail in tails]


def arriving_at_random(batcher, draw, count, longest, cancelled_share=1):
    """(prompt, most tokens, request) for each. Now and then it waits for an earlier one's token, and may cancel it."""
    requests = []
    for prompt in with_shared_prefixes(draw, count):
        most = draw.randint(1, longest)
        requests.append((prompt, most, batcher.submit(prompt, Sampling(max_new_tokens=most))))
        if draw.random() < 0.3:
            _, _, earlier = draw.choice(requests)
            next(iter(earlier), None)
            if cancelled_share == 1 or draw.random() < cancelled_share:
                earlier.cancel()
    return requests


def counting_set_backs():
    return mock.patch.object(Scheduler, "_set_back_newest", autospec=True, side_effect=Scheduler._set_back_newest)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_arrivals_cancels_and_shared_prefixes_in_a_pool_that_is_far_too_small(device, family):
    # Where all layers have a window, only a wide one lets the sequences outgrow a pool.
    engine, untouched = twins(family, device, **{"sliding_window": 50} if family in ("mistral", "phi3") else {})
    draw, before = random.Random(family), kernels.launches.copy()
    with counting_set_backs() as set_backs, Batcher(engine, cache_tokens=112, step_tokens=24) as batcher:
        requests = arriving_at_random(batcher, draw, 24, longest=40, cancelled_share=0.5)
        results = [request.result(600) for _, _, request in requests]
        growing = [random_prompt(length) for length in (3, 5, 8, 13)]  # all begin, and cannot all go on
        results += batcher.generate(growing, Sampling(max_new_tokens=70))
        requests += [(prompt, 70, None) for prompt in growing]
        assert_pool_is_idle(batcher)
    for (prompt, most, _), result in zip(requests, results, strict=True):
        assert_greedy(untouched, prompt, result.tokens)
        assert result.finish_reason == "cancelled" or (len(result.tokens), result.finish_reason) == (most, "length")
    assert set_backs.call_count
    has_kernels = device.type == "cuda" and family not in WITH_LATENTS  # which take half precision only
    assert (kernels.launches["partition"] > before["partition"]) == has_kernels


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
def test_dummy_rows_and_tokens_change_nothing_and_both_kinds_of_step_are_graphs(device, replays, family):
    engine, untouched = twins(family, device)
    draw = random.Random(0)
    prompts = with_shared_prefixes(draw, 40)
    settings = [Sampling(max_new_tokens=draw.randint(5, 30)) for _ in prompts]
    with Batcher(engine, cache_tokens=2048, step_tokens=44, max_running=21) as batcher:
        results = batcher.generate(prompts, settings)
    for prompt, own, result in zip(prompts, settings, results, strict=True):
        assert len(result.tokens) == own.max_new_tokens
        assert_greedy(untouched, prompt, result.tokens)
    assert {shape.is_decode for shape in replays} == {True, False}
    assert any(result.cached_tokens for result in results)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_in_half_precision_the_logprobs_err_at_most_twice_as_much_as_transformers_own(device, replays, family):
    halved = with_weights_in(torch.bfloat16, random_model(family)).to(device)
    exact, before = copy.deepcopy(halved).float(), kernels.launches.copy()
    prompts = with_shared_prefixes(random.Random(1), 30)
    engine = inject(copy.deepcopy(halved), device, torch.bfloat16)
    with Batcher(engine, cache_tokens=800, step_tokens=60) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=30, temperature=1, logprobs=0, seed=0))

    def logprobs(model, prompt, tokens):
        return logits_of(model, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens]

    right, theirs = (
        torch.cat([logprobs(model, prompt, result.tokens) for prompt, result in zip(prompts, results, strict=True)])
        for model in (exact, halved)
    )
    ours = torch.tensor([logprob for result in results for logprob in result.logprobs])
    for measure in (torch.max, torch.mean):
        assert measure((ours - right).abs()) <= 2 * measure((theirs - right).abs())
    assert replays and (kernels.launches["decode"] > before["decode"]) == (device.type == "cuda")


def test_end_tokens_and_limits_are_those_of_generate(device):
    engine, untouched = twins("llama", device, eos_token_id=list(range(3, 97, 8)))
    prompts = [random_prompt(length) for length in range(1, 30, 3)]
    with Batcher(engine, cache_tokens=512) as batcher:
        for options in ({}, {"min_new_tokens": 9}):
            results = batcher.generate(prompts, Sampling(max_new_tokens=30, **options))
            assert [each.tokens for each in results] == [alone(untouched, each, 30, **options) for each in prompts]
            assert all((each.finish_reason == "stop") == (each.tokens[-1] % 8 == 3) for each in results)
            assert any(len(each.tokens) < 9 for each in results) != bool(options)
        results = batcher.generate(prompts, Sampling(max_new_tokens=30, ignore_eos=True, stop_token_ids=[7, 8, 9]))
        assert [each.tokens for each in results] == [alone(untouched, x, 30, eos_token_id=[7, 8, 9]) for x in prompts]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_request_ends_at_the_models_context_however_high_its_limit(device, family):
    engine, untouched = twins(family, device)
    prompt = random_prompt(120)
    with Batcher(engine, cache_tokens=128) as batcher:
        for result in batcher.generate([prompt] * 2, [Sampling(max_new_tokens=10**9), Sampling()]):
            assert (result.tokens, result.finish_reason) == (alone(untouched, prompt, 8), "length")


def test_with_no_limit_a_request_ends_when_it_fills_the_pool(device):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=32) as batcher:
        assert batcher.submit([5, 6]).result(600).tokens == alone(untouched, [5, 6], 31)


@pytest.mark.parametrize(("family", "cache_tokens"), [("mistral", 32), ("gemma3_text", 80)])
def test_a_window_layer_keeps_only_its_window(device, family, cache_tokens):
    engine, untouched = twins(family, device)
    prompt = random_prompt(70)
    with Batcher(engine, cache_tokens=cache_tokens) as batcher:
        assert batcher.submit(prompt, Sampling(max_new_tokens=55)).result(600).tokens == alone(untouched, prompt, 55)


def long_rope(pairs):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.0 + pair for pair in range(pairs)]}
    return {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40, **factors}


def test_phi3_is_computed_again_where_its_rope_changes(device):
    options = {"rope_parameters": long_rope(32), "original_max_position_embeddings": 40, "sliding_window": None}
    engine, untouched = twins("phi3", device, **options)
    prompts = [random_prompt(60)[:length] for length in (5, 30, 39, 40, 41, 60, 34)]
    with Batcher(engine, cache_tokens=160, step_tokens=24) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=14))
    assert [each.tokens for each in results] == [alone(untouched, each, 14, use_cache=False) for each in prompts]


def test_another_family_ends_where_its_rope_would_change(device):
    engine, untouched = twins("llama", device, rope_parameters=long_rope(32))
    prompt = random_prompt(30)
    with Batcher(engine, cache_tokens=128) as batcher:
        assert batcher.submit(prompt, Sampling(max_new_tokens=50)).result(600).tokens == alone(untouched, prompt, 10)
        with pytest.raises(ValueError, match="the model takes 40"):
            batcher.submit(random_prompt(40))
