"""Arguments of `generate` that are refused with their cause, and changes that keep a call from our loop."""

import copy
import functools

import numpy as np
import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LlamaForCausalLM

import ds_ops
from ds_ops.inject import generate_arguments
from ds_ops.models.compat import CACHE_NAME
from tests.inject.both_tiers import letter_tokenizer, model_of, on_both_tiers, twins_of
from tests.inject.whispers import clips, whispers
from tests.models.twins import assert_same_logits, inject, token_ids


def tokens(model, **request):
    return model.generate(token_ids(1, 6, model.device), **{"max_new_tokens": 4} | request).tolist()


@torch.no_grad()
def cache_of(model, ids):
    model(ids, **{CACHE_NAME: (cache := DynamicCache())})
    return cache


@on_both_tiers
def test_an_empty_batch_is_refused_by_name_where_transformers_fails_in_a_reshape(device, family):
    engine, untouched = twins_of(family, device)
    ids = token_ids(0, 6, device)
    with pytest.raises(RuntimeError):
        untouched.generate(ids, max_new_tokens=2)
    for name, inputs in (("inputs", ids), ("input_ids", ids), ("inputs_embeds", torch.ones(0, 6, 8))):
        with pytest.raises(ValueError, match=rf"{name} is \[0, 6.*an empty batch"):
            engine.generate(max_new_tokens=2, **{name: inputs})
    with pytest.raises(ValueError, match="an empty batch"):
        engine.generate(ids, max_new_tokens=2)
    assert tokens(engine) == tokens(untouched)


def test_whisper_refuses_an_empty_batch_by_name(device):
    engine, _ = whispers(device)
    with pytest.raises(ValueError, match=r"input_features is \[0, .*an empty batch"):
        engine.generate(input_features=clips(device)["input_features"][:0])


@on_both_tiers
def test_stop_strings_with_a_drafter_are_refused_by_name_where_transformers_asks_for_the_tokenizer(device, family):
    engine, untouched = twins_of(family, device)
    request = {"stop_strings": ["."], "tokenizer": letter_tokenizer(), "assistant_model": copy.deepcopy(untouched)}
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        tokens(untouched, **request)
    with pytest.raises(ValueError, match="stop_strings with an assistant_model needs ds_ops' loop"):
        tokens(engine, **request, no_repeat_ngram_size=3)
    for way in ({"num_beams": 2}, {"assistant_model": None, "prompt_lookup_num_tokens": 2}):
        assert tokens(engine, **request | way) == tokens(untouched, **request | way)


@on_both_tiers
@pytest.mark.parametrize("drafts", ["drafter", "lookup", "lookup in the config", "a positional config", "early exit"])
@pytest.mark.parametrize("skipped", [0, 3], ids=["all ids", "new ids"])
def test_transformers_does_not_speculate_from_a_filled_cache(device, family, drafts, skipped, monkeypatch, caplog):
    monkeypatch.setattr(generate_arguments._dropped_drafts, "_warned", set())
    engine, untouched = twins_of(family, device)
    ids = token_ids(1, 6, device)
    # Scores keep speculation from our loop.
    request = {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = untouched.generate(ids, **request)
    request |= {
        "drafter": {"assistant_model": copy.deepcopy(untouched)},
        "lookup": {"prompt_lookup_num_tokens": 2},
        "lookup in the config": {"generation_config": GenerationConfig(prompt_lookup_num_tokens=2)},
        "a positional config": {},
        "early exit": {"assistant_early_exit": 1},
    }[drafts]
    positional = [GenerationConfig(prompt_lookup_num_tokens=2)] if drafts == "a positional config" else []
    cache = cache_of(engine, ids[:, :3])
    request |= {"attention_mask": torch.ones_like(ids), CACHE_NAME: cache}
    actual = engine.generate(ids[:, skipped:], *positional, **request)
    assert actual.sequences.tolist() == expected.sequences[:, skipped:].tolist() and cache.get_seq_length() == 11
    assert_same_logits(torch.stack(actual.logits), torch.stack(expected.logits))
    assert "generates without drafts, because transformers' speculation gives wrong tokens" in caplog.text


@on_both_tiers
def test_a_custom_loop_keeps_its_drafter_beside_a_filled_cache(device, family, tmp_path):
    engine, drafter = twins_of(family, device)
    ids = token_ids(1, 6, device)
    (folder := tmp_path / "custom_generate").mkdir()
    (folder / "generate.py").write_text("def generate(assistant_model=None, **_): return assistant_model\n")
    request = {"assistant_model": drafter, "custom_generate": str(tmp_path), "trust_remote_code": True}
    assert engine.generate(ids, **request, **{CACHE_NAME: cache_of(engine, ids[:, :3])}) is drafter


@on_both_tiers
def test_transformers_still_speculates_from_an_empty_cache(device, family):
    engine, untouched = twins_of(family, device)
    drafter, passes = copy.deepcopy(untouched), []
    drafter.register_forward_hook(lambda *_: passes.append(None))  # which also keeps it from our loop
    assert tokens(engine, assistant_model=drafter, **{CACHE_NAME: DynamicCache()}) == tokens(untouched) and passes


@pytest.mark.parametrize("by_string", [True, False])
@pytest.mark.parametrize("stop", range(3, 9))
def test_speculation_stops_within_a_round_and_leaves_the_cache_of_plain_steps(device, by_string, stop):
    engine, untouched = twins_of("llama", device)
    ids, tokenizer = token_ids(1, 6, device), letter_tokenizer()
    request = {"max_new_tokens": 20, "eos_token_id": None, "return_dict_in_generate": True}
    if by_string:
        text = tokenizer.convert_ids_to_tokens(untouched.generate(ids, **request).sequences[0, 6 + stop - 2 : 6 + stop])
        request |= {"stop_strings": ["".join(text)], "tokenizer": tokenizer}
    else:
        request["stopping_criteria"] = [lambda ids, scores: torch.full_like(ids[:, 0], ids.shape[1] == 6 + stop).bool()]
    expected = untouched.generate(ids, **request)
    assert expected.sequences.shape[1] <= 6 + stop
    for drafts in ({"assistant_model": copy.deepcopy(untouched)}, {"prompt_lookup_num_tokens": 5}):
        actual = engine.generate(ids, **request, **drafts)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert ds_ops.report(engine).loop.startswith("ds_ops, with")
        assert actual[CACHE_NAME].get_seq_length() == expected[CACHE_NAME].get_seq_length()


def test_a_prompt_that_would_fault_a_gpu_is_refused_in_either_loop_and_the_next_call_works(device):
    engine, untouched = twins_of("llama", device)
    for prompt, message in (([5, 97], "holds 97, .* tokens 0 to 96"), ([-1, 5], "holds -1"), ([], "no tokens")):
        for beams in (1, 2):
            with pytest.raises(ValueError, match=message):
                engine.generate(torch.tensor([prompt], dtype=torch.long, device=device), num_beams=beams)
    assert tokens(engine) == tokens(untouched)


@torch.no_grad()
def test_cached_tokens_may_have_any_placeholder_for_an_id(device):
    answers = []
    for model in twins_of("llama", device):
        cache = {CACHE_NAME: DynamicCache()}
        model(inputs_embeds=model.get_input_embeddings().weight[None, :3], **cache)
        answers.append(model.generate(torch.tensor([[-200] * 3 + [4, 5]], device=device), max_new_tokens=3, **cache))
    assert torch.equal(*answers)


def test_a_patch_of_the_loops_methods_runs_though_it_has_the_stock_ones_name(device, monkeypatch):
    engine, untouched = twins_of("llama", device)
    stock, before = LlamaForCausalLM.prepare_inputs_for_generation, tokens(untouched)

    @functools.wraps(stock)
    def prepare(*args, **kwargs):
        inputs = stock(*args, **kwargs)
        return inputs | {"input_ids": inputs["input_ids"] // 2}

    monkeypatch.setattr(LlamaForCausalLM, "prepare_inputs_for_generation", prepare)
    assert tokens(engine) == tokens(untouched) != before
    assert "prepare_inputs_for_generation was replaced" in ds_ops.report(engine).loop


def test_a_limit_may_be_any_kind_of_number(device):
    engine, untouched = twins_of("llama", device)
    end = tokens(untouched)[0][-1]
    for limit in (3.0, 2.5, np.int64(3), torch.tensor(3), float("inf")):
        request = {"max_new_tokens": limit, "eos_token_id": end}
        assert tokens(engine, **request) == tokens(untouched, **request)
        assert ds_ops.report(engine).loop.startswith("ds_ops")
    assert tokens(engine, prompt_lookup_num_tokens=np.int64(2)) == tokens(untouched)


def test_a_drafters_settings_do_not_keep_prompt_lookup_from_our_loop(device):
    engine, untouched = twins_of("llama", device)
    unread = {"assistant_confidence_threshold": 0.4, "num_assistant_tokens_schedule": "heuristic"}
    assert tokens(engine, prompt_lookup_num_tokens=2, **unread) == tokens(untouched)
    assert ds_ops.report(engine).loop.startswith("ds_ops, with up to 2 tokens")


@pytest.mark.parametrize("where", ["call", "its config", "the model's config"])
def test_beams_are_found_wherever_they_are_set(device, where):
    engine, untouched = twins_of("llama", device)
    expected, beams = tokens(untouched, num_beams=3), {"num_beams": 3}
    if where == "the model's config":
        engine.generation_config.num_beams = 3
    request = {"call": beams, "its config": {"generation_config": GenerationConfig(**beams)}}.get(where, {})
    assert tokens(engine, **request) == expected
    assert ds_ops.report(engine).loop == "transformers, because the mode is beam search"
    assert tokens(engine, **request | {"num_beams": 1}) == tokens(untouched)
    assert ds_ops.report(engine).loop.startswith("ds_ops")


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_generate_follows_a_base_model_that_was_replaced(device, family):
    engine, untouched = twins_of(family, device)
    before = tokens(engine)
    for model in (engine.module, untouched):
        model.model = model_of(family, seed=1).model.to(device)
    assert tokens(engine) == tokens(untouched) != before


class OwnGenerate(LlamaForCausalLM):
    def generate(self, prompt, count, *rest):
        return super().generate(prompt.abs(), max_new_tokens=count + sum(rest))


def test_a_subclass_keeps_its_own_arguments_and_its_own_ids(device):
    model, ids = model_of("llama").to(device), -token_ids(1, 4, device)
    model.__class__ = OwnGenerate
    engine = inject(copy.deepcopy(model), device)
    for arguments in ((ids, 3), (ids, 1, 2)):
        assert engine.generate(*arguments).tolist() == model.generate(*arguments).tolist()


def test_an_engine_follows_its_models_generate(device):
    first, _ = twins_of("llama", device)
    second = inject(first.module, device)
    tokens(first)
    assert ds_ops.report(first).loop.startswith("ds_ops")
    first.module.generate = lambda: "patched"
    assert first.generate() == second.generate() == "patched"
