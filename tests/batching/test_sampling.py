"""Each field of `Sampling`, in batches whose requests all differ, against float64 arithmetic on the untouched model."""

import json
import math
import re
from collections import Counter

import pytest
import torch
from transformers import generation

from ds_ops import Batcher, Sampling
from ds_ops.runtime.paged import runner
from tests.batching.oracle import alone, assert_greedy, logits_of, random_prompt
from tests.batching.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer
from tests.models.twins import twins

PROMPTS = [random_prompt(length) for length in (3, 40, 17, 9, 25, 1, 33)]


def adjusted_greedy(model, prompt, sampling):
    tokens = []
    for _ in range(sampling.max_new_tokens):
        scores = logits_of(model, prompt + tokens)[-1]
        for token, amount in (sampling.logit_bias or {}).items():
            scores[token] += amount
        for token in set(prompt + tokens):
            scores[token] *= (sampling.repetition_penalty or 1) ** (1 if scores[token] < 0 else -1)
        for token, count in Counter(tokens).items():
            scores[token] -= (sampling.presence_penalty or 0) + count * (sampling.frequency_penalty or 0)
        tokens.append(int(scores.argmax()))
    return tokens


def test_penalties_and_bias_are_each_requests_own_and_stay_on_graphs(device, replays):
    engine, untouched = twins("llama", device)
    fields = [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.6},
        {},
        {"logit_bias": {5: 2.5, 96: 2.0, 0: -math.inf}},
        {"logit_bias": {5: 4.0}, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
        {"repetition_penalty": 0.6, "frequency_penalty": 0.5},
    ]
    settings = [Sampling(max_new_tokens=25, **each) for each in fields]
    with Batcher(engine, cache_tokens=144, step_tokens=16) as batcher:
        results = batcher.generate(PROMPTS, settings)
    for prompt, own, changes, result in zip(PROMPTS, settings, fields, results, strict=True):
        assert result.tokens == adjusted_greedy(untouched, prompt, own)
        assert (result.tokens != alone(untouched, prompt, 25)) == bool(changes)
    assert results[0].tokens == alone(untouched, PROMPTS[0], 25, repetition_penalty=1.8)
    assert len(replays) > 20


def test_what_is_left_out_comes_from_the_generation_config(device, caplog):
    engine, untouched = twins("llama", device)
    for model in (engine, untouched):
        model.generation_config.update(max_new_tokens=9, repetition_penalty=1.7, do_sample=True, top_k=1)
    with Batcher(engine, cache_tokens=128) as batcher:
        assert batcher.submit(PROMPTS[1]).result(600).tokens == alone(untouched, PROMPTS[1], 9)
        own = batcher.submit(PROMPTS[1], Sampling(max_new_tokens=12, repetition_penalty=1)).result(600)
        assert own.tokens == alone(untouched, PROMPTS[1], 12, repetition_penalty=1.0)
    assert "does not apply" not in caplog.text
    engine.generation_config.no_repeat_ngram_size = 2
    Batcher(engine, cache_tokens=128).close()
    assert "does not apply these of the generation config: no_repeat_ngram_size" in caplog.text


def test_draws_have_transformers_distribution(device):
    engine, untouched = twins("llama", device)
    kinds = [
        ({"temperature": 0.5}, [generation.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [generation.TopKLogitsWarper(4)]),
        (
            {"temperature": 0.7, "top_p": 0.5},
            [generation.TemperatureLogitsWarper(0.7), generation.TopPLogitsWarper(0.5)],
        ),
        ({"min_p": 0.4}, [generation.MinPLogitsWarper(0.4)]),
    ]
    draws = 1000
    torch.manual_seed(0)
    with Batcher(engine, cache_tokens=4096) as batcher:
        settings = [Sampling(max_new_tokens=1, **fields) for fields, _ in kinds] * draws
        tokens = torch.tensor([each.tokens for each in batcher.generate([[4, 9]] * len(settings), settings)])
    for column, (_, warpers) in zip(tokens.view(draws, -1).t(), kinds, strict=True):
        chances = generation.LogitsProcessorList(warpers)(None, logits_of(untouched, [4, 9])[-1:])[0].softmax(0)
        counts, expected = column.bincount(minlength=len(chances)), chances * draws
        assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + (expected > 0)).all()


def test_a_seed_gives_the_same_tokens_alone_among_others_and_after_being_set_back(device):
    engine, _ = twins("llama", device)
    seeded = [Sampling(max_new_tokens=40, temperature=1.0, top_p=0.9, seed=seed) for seed in (0, 1, -5, 2**64 - 1)]
    with Batcher(engine, cache_tokens=128, step_tokens=16) as batcher:
        apart = [batcher.submit(PROMPTS[0], each).result(600).tokens for each in seeded]
        others = [Sampling(max_new_tokens=50, temperature=0.5, presence_penalty=1), Sampling(max_new_tokens=50)]
        together = batcher.generate([*PROMPTS[3:5], *[PROMPTS[0]] * 4], others + seeded[::-1])
    assert [each.tokens for each in together[:1:-1]] == apart and len(set(map(tuple, apart))) == 4


def test_without_a_seed_requests_differ_and_repeat_under_torchs_seed(device):
    engine, _ = twins("llama", device)
    runs = []
    with Batcher(engine, cache_tokens=128) as batcher:
        for _ in range(2):
            torch.manual_seed(3)
            runs.append(batcher.generate([[4]] * 2, Sampling(max_new_tokens=10, temperature=1.0)))
    assert runs[0] == runs[1] and runs[0][0].tokens != runs[0][1].tokens


def assert_logprobs(own, top, expected, tokens, count):
    torch.testing.assert_close(torch.tensor(own).double(), expected[range(len(tokens)), tokens], rtol=0, atol=2e-4)
    assert (top is None) == (not count)
    for listed, row in zip(top or [], expected, strict=bool(count)):
        assert list(listed.values()) == pytest.approx(row.topk(count).values.tolist(), abs=2e-4)
        assert list(listed.values()) == pytest.approx(row[list(listed)].tolist(), abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logprobs_are_the_models_own_whatever_is_cached_chunked_or_set_back(device, replays, monkeypatch, family):
    monkeypatch.setattr(runner, "SCORED_ROWS", 3)
    engine, untouched = twins(family, device)
    counts = [(0, 0), (3, 5), (None, 2), (2, None), (None, None), (1, 1), (4, 0)]
    plain = {"max_new_tokens": 30, "temperature": 0.7, "repetition_penalty": 1.2}
    settings = [Sampling(**plain, logprobs=new, prompt_logprobs=old) for new, old in counts]
    with Batcher(engine, cache_tokens=128, step_tokens=12) as batcher:
        batcher.generate(PROMPTS, Sampling(max_new_tokens=1))
        results = batcher.generate(PROMPTS, settings)
    for prompt, (new, old), result in zip(PROMPTS, counts, results, strict=True):
        expected = logits_of(untouched, prompt + result.tokens).log_softmax(1)
        assert (result.logprobs is None, result.prompt_logprobs is None) == (new is None, old is None)
        if new is not None:
            assert_logprobs(result.logprobs, result.top_logprobs, expected[len(prompt) - 1 : -1], result.tokens, new)
        if old is not None:
            top = result.prompt_top_logprobs and result.prompt_top_logprobs[1:]
            assert result.prompt_logprobs[0] is None
            assert_logprobs(result.prompt_logprobs[1:], top, expected[: len(prompt) - 1], prompt[1:], old)


def with_text(device, make=byte_level_tokenizer):
    tokenizer = make()
    return tokenizer, *twins("llama", device, vocab_size=len(tokenizer) + 5, eos_token_id=tokenizer.eos_token_id)


def letters_only(tokenizer):
    return {token: 8.0 for token in range(len(tokenizer)) if re.fullmatch("[a-z]+", tokenizer.decode([token]))}


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_text_and_chats_are_read_with_the_tokenizer(device, make):
    tokenizer, engine, untouched = with_text(device, make)
    chat = [{"role": "user", "content": "hello"}]
    ids = (
        tokenizer("the sky")["input_ids"],
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"],
    )
    with Batcher(engine, tokenizer, cache_tokens=256) as batcher:
        for prompt, result in zip(ids, batcher.generate(["the sky", chat], Sampling(max_new_tokens=9)), strict=True):
            assert_greedy(untouched, prompt, result.tokens)
            assert result.prompt_tokens == len(prompt)


def test_a_stop_string_ends_the_text_before_it_and_no_piece_shows_a_part_of_it(device):
    tokenizer, engine, _ = with_text(device)
    plain = {"max_new_tokens": 30, "logit_bias": letters_only(tokenizer), "frequency_penalty": 1.0}
    with Batcher(engine, tokenizer, cache_tokens=256) as batcher:
        whole = batcher.submit("the sky", Sampling(**plain)).result(600)
        assert whole.text == tokenizer.decode(whole.tokens) and whole.finish_reason == "length"
        stop = whole.text[12:19]
        request = batcher.submit("the sky", Sampling(**plain, stop=["no such text", stop]))
        pieces, result = list(request), request.result()
        assert "".join(each.text for each in pieces) == result.text == whole.text[: whole.text.index(stop)]
        assert [each.token for each in pieces] == result.tokens == whole.tokens[: len(pieces)]
        assert stop in tokenizer.decode(result.tokens) and stop not in tokenizer.decode(result.tokens[:-1])
        assert [each.finish_reason for each in pieces] == [None] * (len(pieces) - 1) + ["stop"]
        for unreached in (
            Sampling(**plain, stop=whole.text[-3:] + "?"),
            Sampling(**plain, stop=stop, min_new_tokens=25),
        ):
            assert batcher.submit("the sky", unreached).result(600).text == whole.text


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_grammars_hold_their_own_requests_and_no_other(device, replays, make):
    tokenizer, engine, untouched = with_text(device, make)
    properties = {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "kind": {"enum": ["cat", "héron"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    pattern, drawn = r"[0-9]{3}-[a-f]{2,5}(x|yy)", {"max_new_tokens": 120, "temperature": 1.0}
    settings = [Sampling(**drawn, seed=seed, json_schema=schema) for seed in range(4)]
    settings += [Sampling(**drawn, seed=seed, regex=pattern, ignore_eos=bool(seed % 2)) for seed in range(4)]
    with Batcher(engine, tokenizer, cache_tokens=256) as batcher:
        free, *held = batcher.generate([[5, 6]] * 9, [Sampling(max_new_tokens=20), *settings])
    assert_greedy(untouched, [5, 6], free.tokens)
    for result in held[:4]:
        animal = json.loads(result.text)
        assert animal.keys() == properties.keys() and 0 <= animal["age"] <= 99 and animal["kind"] in ("cat", "héron")
    assert all(re.fullmatch(pattern, result.text) for result in held[4:])
    assert {result.finish_reason for result in held} == {"stop"} and len({result.text for result in held}) > 4
    assert replays
