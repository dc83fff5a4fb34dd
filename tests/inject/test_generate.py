"""`engine.generate` gives the untouched model's tokens."""

import pytest
import torch
from transformers import GenerationConfig

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from tests.models.twins import FAMILIES, assert_ran_on_ds_ops, assert_same_logits, left_padded, token_ids, twins

WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "no cache": {"use_cache": False},
}


def assert_same_generation(engine, untouched, **request):
    outputs = []
    for model in (engine, untouched):
        torch.manual_seed(1)
        outputs.append(model.generate(**request, max_new_tokens=12, return_dict_in_generate=True, output_logits=True))
    ours, theirs = outputs
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_same_logits(ours.logits, theirs.logits)
    return ours


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_padded_batch_gives_the_untouched_tokens_past_max_out_tokens(device, family, way):
    engine, untouched = twins(family, device, {"max_out_tokens": 8})
    assert_same_generation(engine, untouched, **left_padded([3, 20], device), **way)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_token_and_then_a_larger_batch_of_longer_prompts_are_both_right(device, family):
    engine, untouched = twins(family, device)
    assert_same_generation(engine, untouched, input_ids=token_ids(1, 1, device))
    assert_same_generation(engine, untouched, input_ids=token_ids(8, 30, device))
    assert_ran_on_ds_ops(engine)


def test_embeddings_in_place_of_ids_give_the_untouched_tokens(device):
    engine, untouched = twins("gpt2", device)
    embeddings = untouched.get_input_embeddings()(token_ids(2, 5, device)).detach()
    assert_same_generation(engine, untouched, inputs_embeds=embeddings)
    assert_ran_on_ds_ops(engine)


def test_drafted_tokens_that_are_rejected_leave_no_trace(device):
    engine, untouched = twins("llama", device)
    assistant, _ = twins("llama", device, seed=1)
    ids = token_ids(1, 6, device).repeat(1, 3)
    expected = untouched.generate(ids, max_new_tokens=20).tolist()
    assert engine.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=4).tolist() == expected
    assert engine.generate(ids, max_new_tokens=20, assistant_model=assistant.module).tolist() == expected
    assert_ran_on_ds_ops(engine)
    assert_ran_on_ds_ops(assistant)


def test_a_chat_goes_on_from_the_cache_of_its_last_turn(device):
    engine, untouched = twins("gpt_neox", device)
    turn = assert_same_generation(engine, untouched, input_ids=token_ids(1, 5, device))
    ids = torch.cat([turn.sequences, token_ids(1, 4, device, seed=1)], 1)
    request = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    assert (
        engine.generate(**request, **{CACHE_NAME: turn[CACHE_NAME]}).tolist() == untouched.generate(**request).tolist()
    )
    assert_ran_on_ds_ops(engine)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_bare_generation_config_is_accepted(device):
    engine, untouched = twins("llama", device)
    ours, theirs = (
        model.generate(token_ids(1, 4, device), generation_config=GenerationConfig()) for model in (engine, untouched)
    )
    assert ours.tolist() == theirs.tolist()


def test_a_static_cache_takes_the_original_forward_and_the_report_says_so(device):
    engine, untouched = twins("llama", device)
    request = {"input_ids": token_ids(2, 5, device), "cache_implementation": "static", "disable_compile": True}
    assert_same_generation(engine, untouched, **request)
    assert sum(ds_ops.report(engine).unserved.values()) == 12
    assert "StaticCache" in str(ds_ops.report(engine))
