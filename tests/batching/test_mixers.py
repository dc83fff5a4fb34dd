"""A Batcher with recurrent states, latents or layers of different widths gives each request the untouched tokens."""

import random

import pytest
import torch

from ds_ops import Batcher, Sampling
from tests.batching.drafters import assert_some_are_accepted, paced
from tests.batching.oracle import alone, assert_greedy, assert_pool_is_idle, logits_of, random_prompt
from tests.batching.test_tokens import arriving_at_random, with_shared_prefixes
from tests.loading.eagle_checkpoints import eagle_for
from tests.models.twins import GEMMA4_EXPERTS, ONE_OF_EACH_MIXER, random_model, twins

each_mixer = pytest.mark.parametrize("family", ONE_OF_EACH_MIXER)
FEW = Sampling(max_new_tokens=4)


def long_twins(device, family="qwen3_5_text", **options):
    return twins(family, device, max_position_embeddings=512, **options)


def served(batcher, untouched, prompt, most=4):
    result = batcher.submit(prompt, Sampling(max_new_tokens=most)).result(600)
    assert len(result.tokens) == most
    assert_greedy(untouched, prompt, result.tokens)
    return result


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", {}),
        ("glm4_moe_lite", {}),
        ("gemma4_text", GEMMA4_EXPERTS | {"num_kv_shared_layers": 0}),  # two narrow layers share a place
        ("gemma4_text", {"global_head_dim": 512, "attention_k_eq_v": False}),
    ],
    ids=["states", "latents", "narrow global layers", "wide global layers"],
)
def test_chunks_of_prompts_beside_decodes_and_dummy_rows(device, replays, family, options):
    engine, untouched = twins(family, device, **options)
    prompts = with_shared_prefixes(random.Random(0), 11)
    with Batcher(engine, cache_tokens=1024, step_tokens=11) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=12))
        assert_pool_is_idle(batcher)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(untouched, prompt, result.tokens)
    assert replays or device.type == "cuda"  # where experts and latents in float32 have no graph


def test_a_system_prompt_and_a_chats_earlier_turns_are_found_where_states_were_kept(device):
    (engine, untouched), system = long_twins(device), random_prompt(100)
    with Batcher(engine, cache_tokens=2048) as batcher:
        prompts = [system + random_prompt(40, seed) for seed in range(3)]
        results = [served(batcher, untouched, prompt, 24) for prompt in prompts]
        assert [each.cached_tokens for each in results] == [0, 0, 96]
        assert served(batcher, untouched, prompts[0] + results[0].tokens + [5, 6]).cached_tokens == 160
        assert served(batcher, untouched, prompts[0][:-3] + random_prompt(9)).cached_tokens == 128
        together = batcher.generate([[*prompts[0], number] for number in range(1, 6)], FEW)  # all read one slot
        assert_pool_is_idle(batcher)
    for number, result in enumerate(together, 1):
        assert result.cached_tokens == 128
        assert_greedy(untouched, [*prompts[0], number], result.tokens)


@pytest.mark.parametrize(("cache_states", "prefix_cache"), [(2, True), (4, True), (3, False)])
def test_arrivals_and_cancels_with_few_states(device, cache_states, prefix_cache):
    engine, untouched = twins("qwen3_5_text", device)
    with Batcher(
        engine, cache_tokens=192, step_tokens=16, cache_states=cache_states, prefix_cache=prefix_cache
    ) as batcher:
        requests = arriving_at_random(batcher, random.Random(cache_states), 14, longest=20)
        results = [request.result(600) for _, _, request in requests]
        assert_pool_is_idle(batcher)
    for (prompt, most, _), result in zip(requests, results, strict=True):
        assert_greedy(untouched, prompt, result.tokens)
        assert result.finish_reason == "cancelled" or len(result.tokens) == most


def test_a_slot_that_held_nan_spoils_no_later_request(device):
    (engine, untouched), prompt = long_twins(device), [token % 90 + 2 for token in random_prompt(100)]
    engine.module.model.embed_tokens.weight.data[1] = torch.nan
    with Batcher(engine, cache_tokens=512, cache_states=3) as batcher:
        for doomed in ([*prompt, 1], [1, *prompt]):
            with pytest.raises(RuntimeError, match="NaN"):
                batcher.submit(doomed, Sampling(max_new_tokens=4)).result(600)
            sampling = Sampling(max_new_tokens=4, logit_bias={1: -100.0})
            for result in batcher.generate([prompt] * 3, sampling):
                assert result.tokens == alone(untouched, prompt, 4, suppress_tokens=[1])


@each_mixer
def test_new_weights_drop_all_that_was_kept(device, family):
    (engine, untouched), prompt = twins(family, device), random_prompt(90)
    with Batcher(engine, cache_tokens=512) as batcher:
        for model in (untouched, random_model(family, seed=1).to(device)):
            engine.module.load_state_dict(model.state_dict())
            assert [served(batcher, model, prompt).cached_tokens for _ in range(2)] == [0, 80]


@each_mixer
def test_a_prompts_logprobs_come_whole_though_it_is_cached_and_goes_in_chunks(device, family):
    (engine, untouched), prompt = twins(family, device), random_prompt(90)
    with Batcher(engine, cache_tokens=512, step_tokens=9) as batcher:
        served(batcher, untouched, prompt)
        [result] = batcher.generate([prompt], Sampling(max_new_tokens=1, prompt_logprobs=0))
    expected = logits_of(untouched, prompt).log_softmax(1)[range(89), prompt[1:]]
    assert result.prompt_logprobs[-89:] == pytest.approx(expected.tolist(), abs=2e-4)


@each_mixer
@pytest.mark.parametrize("source", ["lookup", "model", "eagle"])
def test_rounds_give_the_tokens_and_logprobs_of_plain_steps(device, replays, tmp_path, family, source):
    """The drafters share the target's noise, so even a random one is right now and then."""
    engine, untouched = twins(family, device)
    drafting = {
        "lookup": lambda: {"prompt_lookup_num_tokens": 5},
        "model": lambda: {"drafter": random_model("llama")},
        "eagle": lambda: {
            "drafter": eagle_for(untouched, taps=(0, 1, untouched.config.num_hidden_layers)).save(tmp_path)
        },
    }[source]()
    bias = {5: 11.0, 6: 9.0} if source == "lookup" else {}  # so that the text repeats
    prompts = [random_prompt(length) for length in (3, 14, 31)]
    settings = [
        Sampling(max_new_tokens=22, temperature=1.5, seed=seed, logprobs=0, logit_bias=bias) for seed in range(3)
    ]
    with Batcher(engine, cache_tokens=512) as batcher:
        plain = batcher.generate(prompts, settings)
    with paced(0, 1, 3, 5), Batcher(engine, cache_tokens=512, **drafting) as batcher:
        results = batcher.generate(prompts, settings)
        for prompt, result in zip(prompts, results, strict=True):  # from all that the rounds have stored
            served(batcher, untouched, prompt + result.tokens, 2)
        assert_pool_is_idle(batcher)
    for ours, theirs in zip(results, plain, strict=True):
        assert ours.tokens == theirs.tokens and ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)
    assert_some_are_accepted(batcher)


@pytest.mark.parametrize(
    ("family", "count", "message"),
    [
        ("qwen3_5_text", 1, "cache_states is 1: give a whole number from 2"),
        ("qwen3_5_text", 2.5, "cache_states is 2.5"),
        ("deepseek_v3", 4, "DeepSeek-V3 has no recurrent states: leave it out"),
    ],
)
def test_a_bad_number_of_states_is_refused(device, family, count, message):
    with pytest.raises(ValueError, match=message):
        Batcher(twins(family, device)[0], cache_tokens=64, cache_states=count)


@each_mixer
def test_generate_batch_gives_the_untouched_tokens(device, family):
    engine, untouched = twins(family, device)
    prompts = [random_prompt(length) for length in (3, 40)]
    results = engine.generate_batch(prompts, max_new_tokens=5)
    assert [each.generated_tokens for each in results.values()] == [alone(untouched, each, 5) for each in prompts]
