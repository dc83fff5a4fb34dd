"""Each way of calling `engine.generate` gives the untouched model's tokens, on both tiers."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList

import ds_ops
from ds_ops import ops
from ds_ops.cache import Workspace, memory
from ds_ops.models.compat import CACHE_NAME
from tests.inject.both_tiers import (
    assert_same_result,
    letter_tokenizer,
    model_of,
    on_both_tiers,
    on_each,
    on_many_families,
    twins_of,
)
from tests.models.twins import FAMILIES, assert_ran_on_ds_ops, assert_same_logits, inject, left_padded, token_ids

on_every_family = pytest.mark.parametrize("family", [*FAMILIES, "phimoe"])

WAYS = {
    "greedy": {"max_new_tokens": 12},  # until the window has left the padding behind
    "beams": {"num_beams": 3},
    "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
}
# No family has a part in sampling, and test_sweep.py runs each without a cache.
FAMILY_WAYS = [
    *((family, way) for family in (*FAMILIES, "phimoe") for way in ("greedy", "beams")),
    *((family, way) for family in ("gemma3_text", "opt", "bloom", "phimoe") for way in ("sampled", "no cache")),
]
STEERED = {
    "a processor of the caller's": {"logits_processor": LogitsProcessorList([lambda _, scores: scores.roll(1, 1)])},
    "allowed tokens": {"prefix_allowed_tokens_fn": lambda row, _: [4, 5, 6 + row]},
    "sampled beams": {"num_beams": 3, "do_sample": True, "num_return_sequences": 2},
    "guidance, which keeps a second cache": {"guidance_scale": 1.5},
}
ALL_OUTPUTS = dict.fromkeys(("return_dict_in_generate", "output_logits", "output_scores"), True)


def assert_same_generation(engine, untouched, **request):
    """A processor of the caller's takes transformers' loop, which draws the untouched model's numbers on any device."""
    idle = LogitsProcessorList([lambda _, scores: scores])
    request = {"max_new_tokens": 6, "logits_processor": idle} | request | ALL_OUTPUTS
    ours, theirs = on_each(engine, untouched, lambda model: model.generate(**request))
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    for name in ours.keys() - {CACHE_NAME, "sequences"}:
        assert_same_logits(ours[name], theirs[name])


@pytest.mark.parametrize(("family", "way"), FAMILY_WAYS)
def test_a_padded_batch_gives_the_untouched_tokens_scores_and_logits_past_max_out_tokens(device, family, way):
    engine, untouched = twins_of(family, device)
    assert_same_generation(engine, untouched, **left_padded([3, 20], device), **WAYS[way])
    assert_ran_on_ds_ops(engine)


@on_every_family
def test_one_token_and_then_a_larger_batch_of_longer_prompts_are_both_right(device, family):
    engine, untouched = twins_of(family, device)
    assert_same_generation(engine, untouched, input_ids=token_ids(1, 1, device), max_new_tokens=3)
    assert_same_generation(engine, untouched, input_ids=token_ids(8, 30, device), max_new_tokens=3)
    assert_ran_on_ds_ops(engine)


@on_many_families
def test_prompts_of_3_and_40_tokens_in_one_batch_each_go_on_as_they_do_alone(device, family):
    engine, untouched = twins_of(family, device)
    inputs = left_padded([3, 40], device)
    together = engine.generate(**inputs, max_new_tokens=8)
    for row, length in enumerate([3, 40]):
        alone = untouched.generate(inputs["input_ids"][row, None, -length:], max_new_tokens=8)
        assert together[row, -length - 8 :].tolist() == alone[0].tolist()
    assert_ran_on_ds_ops(engine)


@on_both_tiers
@pytest.mark.parametrize("way", STEERED.values(), ids=STEERED)
def test_a_steered_search_gives_the_untouched_tokens_and_scores(device, family, way):
    engine, untouched = twins_of(family, device)
    assert_same_generation(engine, untouched, **left_padded([3, 9], device), **way)
    assert_ran_on_ds_ops(engine)


@on_both_tiers
@pytest.mark.parametrize("beams", [1, 2])
def test_padded_embeddings_in_place_of_ids_give_the_untouched_tokens(device, family, beams):
    engine, untouched = twins_of(family, device)
    ids, mask = left_padded([2, 5], device).values()
    embeddings = untouched.get_input_embeddings()(ids).detach()
    assert_same_generation(engine, untouched, inputs_embeds=embeddings, attention_mask=mask, num_beams=beams)
    assert_ran_on_ds_ops(engine)


@on_both_tiers
def test_a_stop_string_ends_each_row_where_it_ends_the_untouched_models(device, family):
    engine, untouched = twins_of(family, device)
    request = left_padded([3, 9], device) | {"max_new_tokens": 8, "eos_token_id": 0, "min_new_tokens": 8}
    tokenizer, whole = letter_tokenizer(), untouched.generate(**request)
    request |= {"stop_strings": tokenizer.batch_decode([whole[0, 10:12], whole[1, 12:14]]), "tokenizer": tokenizer}
    ours = engine.generate(**request)
    assert ours.tolist() == untouched.generate(**request).tolist()
    assert ours.shape[1] <= 14


@pytest.mark.parametrize("family", ["llama", "opt", "bloom", "phimoe"])
def test_drafted_tokens_that_are_rejected_leave_no_trace(device, family):
    engine, untouched = twins_of(family, device)
    assistant = inject(model_of("llama", vocab_size=untouched.config.vocab_size), device)
    ids = token_ids(1, 6, device).repeat(1, 3)
    expected = untouched.generate(ids, max_new_tokens=12).tolist()
    assert engine.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=4).tolist() == expected
    assert engine.generate(ids, max_new_tokens=12, assistant_model=assistant.module).tolist() == expected
    assert_ran_on_ds_ops(engine)
    assert_ran_on_ds_ops(assistant)


@on_many_families
@pytest.mark.parametrize("keep", [lambda cache: cache, copy.deepcopy], ids=["itself", "a deep copy"])
def test_a_padded_chat_goes_on_from_the_cache_of_its_last_turn(device, family, keep):
    def chat(model):
        ids = mask = torch.zeros(2, 0, dtype=torch.long, device=device)
        cache = None
        for lengths in ([3, 9], [4, 2], [1, 1]):
            turn = left_padded(lengths, device)
            ids, mask = torch.cat([ids, turn["input_ids"]], 1), torch.cat([mask, turn["attention_mask"]], 1)
            request = {"attention_mask": mask, "max_new_tokens": 4, "return_dict_in_generate": True, CACHE_NAME: cache}
            output = model.generate(ids, **request)
            ids, cache = output.sequences, keep(output[CACHE_NAME])
            mask = torch.nn.functional.pad(mask, (0, 4), value=1)
        assert cache.get_seq_length() == ids.shape[1] - 1
        return ids

    assert_same_result(*twins_of(family, device), chat)


@on_both_tiers
def test_copies_of_one_prefixs_cache_serve_several_questions_and_leave_it_as_it_was(device, family):
    engine, untouched = twins_of(family, device)
    prefix, cache = token_ids(1, 14, device), DynamicCache(config=untouched.config)
    with torch.no_grad():
        engine(prefix, **{CACHE_NAME: cache})
    for seed in (1, 2):
        ids = torch.cat([prefix, token_ids(1, 3, device, seed)], 1)
        ours = engine.generate(ids, max_new_tokens=5, **{CACHE_NAME: copy.deepcopy(cache)})
        assert ours.tolist() == untouched.generate(ids, max_new_tokens=5).tolist()
    assert cache.get_seq_length() == 14
    assert_ran_on_ds_ops(engine)


@on_both_tiers
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_bare_generation_config_gives_the_untouched_tokens(device, family):
    ids = token_ids(1, 4, device)
    assert_same_result(*twins_of(family, device), lambda model: model.generate(ids, GenerationConfig()))


def test_a_static_cache_takes_the_original_forward_and_the_report_says_so(device):
    engine, untouched = twins_of("llama", device)
    request = {"input_ids": token_ids(2, 5, device), "cache_implementation": "static", "disable_compile": True}
    assert_same_generation(engine, untouched, **request)
    assert sum(ds_ops.report(engine).unserved.values()) == 6
    assert "StaticCache" in str(ds_ops.report(engine))


def test_memory_that_runs_out_between_two_tokens_gives_both_numbers_and_the_next_call_works(device, monkeypatch):
    engine, untouched = twins_of("llama", device)
    ids, cache = token_ids(1, 4, device), DynamicCache()
    expected = untouched.generate(ids, max_new_tokens=80)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda _: 40_000)
        if device.type == "cuda":  # where the allocator has the last word
            patch.setattr(Workspace, "grow", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError, match=r"needs [\d,]+ more bytes .* has 40,000 free"):
            engine.generate(ids, max_new_tokens=80, **{CACHE_NAME: cache})
    known = cache.get_seq_length() + 1
    assert 8 < known < 84
    assert engine.generate(expected[:, :known], max_length=84, **{CACHE_NAME: cache}).tolist() == expected.tolist()
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_prompt_costs_the_logits_of_its_last_token_alone(device, family, monkeypatch):
    engine, _ = twins_of(family, device)
    project, head, rows = ops.project, engine.get_output_embeddings().weight, []

    def counting(hidden, projection, *rest, **options):
        if projection.weights[0].data_ptr() == head.data_ptr():
            rows.append(hidden.shape[:2])
        return project(hidden, projection, *rest, **options)

    monkeypatch.setattr(ops, "project", counting)
    engine.generate(token_ids(2, 30, device), max_new_tokens=1)
    assert rows == [(2, 1)]


def test_engines_of_both_tiers_generate_their_own_tokens_in_turn_and_from_threads(device):
    pairs = [twins_of(family, device) for family in ("llama", "phimoe", "gpt2", "jais2")] * 2
    requests = [left_padded([2, 3 + extra], device) | {"max_new_tokens": 6} for extra in range(len(pairs))]

    def generate(pair, request):
        return pair[0].generate(**request).tolist()

    expected = [untouched.generate(**request).tolist() for (_, untouched), request in zip(pairs, requests, strict=True)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, pairs, requests)) == expected
    assert list(map(generate, pairs, requests)) == expected
    for engine, _ in pairs:
        assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["gemma3_text", "phimoe", "jais2"])
@pytest.mark.parametrize("past", [0, 15])
def test_an_error_between_layers_in_transformers_loop_leaves_the_cache_as_it_was(device, family, past):
    engine, untouched = twins_of(family, device)
    ids, layer = token_ids(2, 20, device), engine.module.model.layers[1]
    options = {"max_new_tokens": 6, "no_repeat_ngram_size": 3}
    for passes in (1, 3):
        cache = DynamicCache(config=untouched.config if past else None)
        if past:
            with torch.no_grad():
                engine(ids[:, :past], **{CACHE_NAME: cache})
        hook = layer.register_forward_pre_hook(Mock(side_effect=[None] * (passes - 1) + [KeyboardInterrupt]))
        with pytest.raises(KeyboardInterrupt):
            engine.generate(ids, **options, **{CACHE_NAME: cache})
        hook.remove()
        assert [cache.get_seq_length(index) for index in range(2)] == [past, past]
        assert torch.equal(engine.generate(ids, **options, **{CACHE_NAME: cache}), untouched.generate(ids, **options))


def test_a_processor_that_fails_on_the_first_token_leaves_the_cache_empty(device):
    engine, _ = twins_of("llama", device)
    cache, failing = DynamicCache(), LogitsProcessorList([lambda ids, scores: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        engine.generate(token_ids(2, 5, device), max_new_tokens=3, logits_processor=failing, **{CACHE_NAME: cache})
    assert cache.get_seq_length() == 0
