"""With drafts, each request still gets the untouched model's tokens, and all that its own settings ask for."""

import copy
import json
import math
import random
import re
from dataclasses import replace

import pytest
import torch

import ds_ops
from ds_ops import Batcher, Sampling
from ds_ops.ops import kernels
from tests.batching.drafters import akin, assert_some_are_accepted, glide_for, paced, watching_drafts
from tests.batching.oracle import alone, assert_greedy, assert_pool_is_idle, logits_of, random_prompt
from tests.batching.test_sampling import PROMPTS, adjusted_greedy
from tests.batching.test_tokens import arriving_at_random, counting_set_backs, long_rope, with_shared_prefixes
from tests.batching.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer
from tests.loading.eagle_checkpoints import eagle_for
from tests.models.twins import (
    FAMILIES,
    WITH_OTHER_MIXERS,
    inject,
    random_model,
    twins,
    with_few_tokens,
    with_weights_in,
)


def speculating(engine, drafter, *arguments, drafts=3, **options):
    return Batcher(engine, *arguments, drafter=drafter, num_assistant_tokens=drafts, **{"cache_tokens": 1024} | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_counts_of_drafts_cancels_and_shared_prefixes_in_a_pool_that_is_too_small(device, family):
    engine, untouched = twins(family, device, **{"sliding_window": 50} if family in ("mistral", "phi3") else {})
    drafter = akin(untouched, 0.04)
    if is_stranger := family in WITH_OTHER_MIXERS:  # a Batcher takes none of these as a drafter
        drafter = with_few_tokens(random_model("llama"), engine.module, untouched)
    batcher = speculating(engine, drafter, drafts=None, cache_tokens=128, step_tokens=24)
    with paced(0, 0, 1, 2, 5, 7), counting_set_backs() as set_backs, batcher:
        requests = arriving_at_random(batcher, random.Random(family), 10, longest=30)
        results = [request.result(600) for _, _, request in requests]
        growing = [random_prompt(length) for length in (1, 5, 8, 13)]  # all begin, and cannot all go on
        results += batcher.generate(growing, Sampling(max_new_tokens=60))
        again = [prompt + result.tokens for prompt, result in zip(growing, results[-4:], strict=True)][::-1]
        results += batcher.generate(again, Sampling(max_new_tokens=4))  # from the pages that rounds have written
        requests += [(prompt, 60, None) for prompt in growing] + [(prompt, 4, None) for prompt in again]
        assert_pool_is_idle(batcher)
    for (prompt, most, _), result in zip(requests, results, strict=True):
        assert_greedy(untouched, prompt, result.tokens)
        assert result.finish_reason == "cancelled" or (len(result.tokens), result.finish_reason) == (most, "length")
    assert set_backs.call_count and any(result.cached_tokens for result in results[-4:])
    assert_some_are_accepted(batcher, 0.02 if is_stranger else 0.1)


@pytest.mark.parametrize(("family", "drafts"), [("llama", 3), ("gemma3_text", 1), ("bloom", 18)])
def test_dummy_rows_change_nothing_and_drafting_and_checking_are_graphs(device, replays, family, drafts):
    engine, untouched = twins(family, device)
    prompts = with_shared_prefixes(random.Random(0), 11, 40)
    with speculating(engine, akin(untouched, 0.04), drafts=drafts, cache_tokens=2048) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=40))
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.tokens) == 40
        assert_greedy(untouched, prompt, result.tokens)
    assert {hasattr(shape, "entries") for shape in replays if shape.drafts == drafts} == {True, False}
    assert any(getattr(shape, "rows", 0) == 16 for shape in replays)
    assert_some_are_accepted(batcher)


def test_prompt_lookup_drafts_what_came_before(device, replays):
    engine, untouched = twins("llama", device)
    sampling = Sampling(max_new_tokens=40, logit_bias={5: 4.0, 6: 4.0, 7: 4.0})  # so that the text repeats
    with paced(0, 2, 4, 4), Batcher(engine, cache_tokens=1024, prompt_lookup_num_tokens=4) as batcher:
        results = batcher.generate(PROMPTS, sampling)
    assert [each.tokens for each in results] == [adjusted_greedy(untouched, each, sampling) for each in PROMPTS]
    assert_some_are_accepted(batcher)


@pytest.mark.parametrize("source", ["drafter", "prompt_lookup_num_tokens"])
def test_at_the_default_pace_drafts_are_tried(device, source):
    engine, untouched = twins("llama", device)
    drafting = {source: akin(untouched) if source == "drafter" else 5}
    prompt = list(range(1, 97))  # so that every token has come before
    with Batcher(engine, cache_tokens=256, **drafting) as batcher:
        [result] = batcher.generate([prompt], Sampling(max_new_tokens=30))
    assert result.tokens == alone(untouched, prompt, 30) and batcher.draft_counts.rounds


def test_a_seed_gives_the_tokens_that_it_gives_without_drafts(device):
    engine, untouched = twins("llama", device)
    fields = [{"temperature": 0.7}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.2, "repetition_penalty": 1.2}, {}]
    settings = [Sampling(max_new_tokens=30, seed=seed, **each) for seed, each in enumerate(fields)]
    with Batcher(engine, cache_tokens=1024) as batcher:
        plain = batcher.generate(PROMPTS[:5], settings)
    with speculating(engine, akin(untouched)) as batcher:
        assert batcher.generate(PROMPTS[:5], settings) == plain
    assert_some_are_accepted(batcher, 0.3)


def test_penalties_bias_and_the_least_length_count_the_drafts_before_a_token(device):
    engine, untouched = twins("llama", device, eos_token_id=list(range(3, 97, 8)))
    fields = [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.3},
        {"logit_bias": {5: 2.5, 0: -math.inf}, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
    ]
    settings = [Sampling(max_new_tokens=40, ignore_eos=True, **each) for each in fields]
    with speculating(engine, untouched, drafts=6) as batcher:
        for prompt, own, result in zip(PROMPTS, settings, batcher.generate(PROMPTS[:4], settings), strict=False):
            assert result.tokens == adjusted_greedy(untouched, prompt, own)
        for least in (0, 4, 9):
            results = batcher.generate(PROMPTS, Sampling(max_new_tokens=30, min_new_tokens=least))
            assert [each.tokens for each in results] == [alone(untouched, x, 30, min_new_tokens=least) for x in PROMPTS]
    assert_some_are_accepted(batcher)


def test_each_accepted_token_has_its_own_logprobs(device):
    engine, untouched = twins("llama", device)
    tops = [2, None, 0, 5, None, 1, 3]
    settings = [
        Sampling(max_new_tokens=9 + len(prompt) % 7, logprobs=top) for prompt, top in zip(PROMPTS, tops, strict=True)
    ]
    with speculating(engine, akin(untouched)) as batcher:
        results = batcher.generate(PROMPTS, settings)
    for prompt, top, result in zip(PROMPTS, tops, results, strict=True):
        every = logits_of(untouched, prompt + result.tokens)[len(prompt) - 1 : -1].log_softmax(1)
        own = every[range(len(every)), result.tokens].tolist()
        assert result.logprobs == (None if top is None else pytest.approx(own, abs=2e-4))
        assert [list(each) for each in result.top_logprobs or ()] == (every.topk(top).indices.tolist() if top else [])
    assert_some_are_accepted(batcher)


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_stop_strings_and_grammars_give_what_they_give_without_drafts(device, make):
    tokenizer = make()
    engine, untouched = twins("llama", device, vocab_size=len(tokenizer) + 5, eos_token_id=tokenizer.eos_token_id)
    schema = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 12}}, "required": ["name"]}
    fields = [
        {"json_schema": schema | {"additionalProperties": False}},
        {"regex": "[ -~]{20}!"},
        {"regex": "[^a]+"},
        {},
    ]
    settings = [Sampling(max_new_tokens=60, temperature=0.5, seed=seed, **each) for seed, each in enumerate(fields)]
    prompts = ["Hello", "the cat", "Once upon", "a time"]
    with Batcher(engine, tokenizer, cache_tokens=1024) as batcher:
        settings[3] = replace(settings[3], ignore_eos=True)
        text = batcher.submit(prompts[3], settings[3]).result(600).text
        settings[3] = replace(settings[3], stop=text[len(text) // 2 :][:4])
        plain = batcher.generate(prompts, settings)
    with speculating(engine, untouched, tokenizer, drafts=5) as batcher:
        requests = [batcher.submit(*each) for each in zip(prompts, settings, strict=True)]
        assert ["".join(piece.text for piece in each) for each in requests] == [each.text for each in plain]
        assert [each.result() for each in requests] == plain
    assert list(json.loads(plain[0].text)) == ["name"] and re.fullmatch("[ -~]{20}!", plain[1].text)
    assert plain[3].finish_reason == "stop" and len(plain[3].text) <= len(text) // 2
    assert_some_are_accepted(batcher)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gptj"])
def test_drafts_may_reach_past_the_models_context_and_the_drafters(device, family):
    engine, untouched = twins(family, device)
    prompt = random_prompt(117)
    for drafter in (untouched, random_model("gpt2", max_position_embeddings=20)):
        with speculating(engine, drafter, drafts=7) as batcher:
            [result] = batcher.generate([prompt], Sampling())
        assert (result.tokens, result.finish_reason) == (alone(untouched, prompt, 11), "length")
        assert batcher.draft_counts.accepted == 8 if drafter is untouched else batcher.draft_counts.rounds > 5


def test_a_request_that_fills_the_pool_goes_on_without_drafts(device):
    engine, untouched = twins("llama", device)
    with speculating(engine, akin(untouched), drafts=5, cache_tokens=32) as batcher:
        assert batcher.submit([5, 6]).result(600).tokens == alone(untouched, [5, 6], 31)
    assert_some_are_accepted(batcher)


def test_no_draft_is_accepted_across_the_length_where_phi3s_rope_changes(device):
    options = {"rope_parameters": long_rope(32), "original_max_position_embeddings": 40, "sliding_window": None}
    engine, untouched = twins("phi3", device, **options)
    prompts = [random_prompt(60)[:length] for length in (5, 30, 33, 34, 37, 39, 40, 41)]
    with speculating(engine, untouched, drafts=5) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=14))
    assert [each.tokens for each in results] == [alone(untouched, each, 14, use_cache=False) for each in prompts]
    assert_some_are_accepted(batcher)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_drafter_of_nan_changes_nothing(device, temperature):
    engine, untouched = twins("llama", device)
    drafter, sampling = akin(untouched), Sampling(max_new_tokens=12, temperature=temperature, seed=1)
    drafter.model.embed_tokens.weight.data.fill_(torch.nan)
    with Batcher(engine, cache_tokens=1024) as batcher:
        plain = batcher.generate(PROMPTS, sampling)
    with speculating(engine, drafter) as batcher:
        assert batcher.generate(PROMPTS, sampling) == plain
    assert batcher.draft_counts.drafted


def test_a_draft_that_the_model_makes_nan_of_fails_no_request_and_a_chosen_one_fails_only_its_own(device):
    engine, untouched = twins("llama", device)
    drafter, sampling = copy.deepcopy(untouched), Sampling(max_new_tokens=12, logit_bias={0: -math.inf})
    drafter.lm_head.weight.data.zero_()  # it always drafts token 0
    engine.module.model.embed_tokens.weight.data[0] = torch.nan
    with watching_drafts() as seen, speculating(engine, drafter) as batcher:
        doomed = batcher.submit([4], Sampling(max_new_tokens=40, logit_bias={0: 20.0, 9: 30.0}, frequency_penalty=4))
        results = batcher.generate(PROMPTS, sampling)
        with pytest.raises(RuntimeError, match="NaN"):
            doomed.result(600)
        assert_pool_is_idle(batcher)
    assert [each.tokens for each in results] == [adjusted_greedy(untouched, each, sampling) for each in PROMPTS]
    assert {token for _, chain in seen for token in chain} == {0}


def test_new_weights_reach_the_target_and_empty_the_drafters_pages(device):
    engine, untouched = twins("llama", device)
    other, prompt = random_model("llama", seed=1).to(device), random_prompt(40)
    with speculating(engine, engine) as batcher:
        for model in (untouched, other):
            engine.module.load_state_dict(model.state_dict())
            assert batcher.submit(prompt, Sampling(max_new_tokens=13)).result(600).tokens == alone(model, prompt, 13)
        assert_pool_is_idle(batcher)
    assert batcher.draft_counts == (6, 18, 18)


@pytest.mark.parametrize("cache", [None, "fp8"])
@pytest.mark.parametrize("kind", ["akin", "glide", "eagle"])
def test_in_half_precision_rounds_err_at_most_twice_as_much_as_plain_steps(device, replays, tmp_path, kind, cache):
    halved = with_weights_in(torch.bfloat16, random_model("llama")).to(device)
    exact, engine = copy.deepcopy(halved).float(), inject(copy.deepcopy(halved), device, torch.bfloat16)
    if cache:
        ds_ops.quantize(engine, cache=cache)
    prompts, before = with_shared_prefixes(random.Random(1), 12), kernels.launches.copy()

    def errors(batcher):
        with batcher:
            results = batcher.generate(prompts, Sampling(max_new_tokens=30, temperature=1, logprobs=0, seed=0))
        for prompt, result in zip(prompts, results, strict=True):
            right = logits_of(exact, prompt + result.tokens)[len(prompt) - 1 : -1].log_softmax(1)
            yield (right[range(30), result.tokens] - torch.tensor(result.logprobs)).abs()

    drafters = {"akin": akin(halved), "glide": glide_for(halved, 2), "eagle": eagle_for(halved).save(tmp_path)}
    rounds = speculating(engine, drafters[kind], drafts=None)
    with paced(0, 3, 3, 7):
        ours, plain = (torch.cat(list(errors(each))) for each in (rounds, Batcher(engine, cache_tokens=1024)))
    assert ours.max() <= 2 * plain.max() and ours.mean() <= 2 * plain.mean()
    assert_some_are_accepted(rounds, 0.2 if kind == "akin" else 0)
    assert (kernels.launches["decode"] > before["decode"]) == (device.type == "cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_assistant_tokens": 3}, "give drafter or"),
        ({"drafter": "any", "prompt_lookup_num_tokens": 3}, "give only one"),
        ({"drafter": "any", "num_assistant_tokens": 0}, "num_assistant_tokens is 0"),
        ({"drafter": "any", "num_assistant_tokens": 64}, "from 1 to 63"),
        ({"drafter": "any", "num_assistant_tokens": 8, "step_tokens": 8}, "a round of one request needs 9"),
        ({"prompt_lookup_num_tokens": True}, "prompt_lookup_num_tokens is True"),
        ({"prompt_lookup_num_tokens": 2.0}, "prompt_lookup_num_tokens is 2.0"),
        ({"drafter": 5}, "the drafter is of type int"),
    ],
)
def test_a_bad_setting_is_refused(device, options, message):
    with pytest.raises(ValueError, match=message):
        Batcher(twins("llama", device)[0], cache_tokens=64, **options)


def test_a_drafter_that_does_not_fit_or_cannot_run_is_refused(device):
    engine, untouched = twins("llama", device)
    with pytest.raises(ValueError, match=r"\b90\b.*\b97\b"):
        speculating(engine, random_model("llama", vocab_size=90))
    untouched.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"cannot run this drafter, because .*hook"):
        speculating(engine, untouched)
