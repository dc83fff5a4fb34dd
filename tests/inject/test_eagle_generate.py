"""`generate` with an EAGLE-3 drafter gives the model's own tokens, and accepts as many drafts as the oracle."""

import copy
import functools

import pytest
import torch

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from tests.loading.eagle_checkpoints import LAYOUTS, eagle_for
from tests.models.twins import inject, left_padded, random_model, token_ids

NEW_TOKENS, DRAFTS = 24, 3
PROMPTS = left_padded([11, 2, 6], "cpu")
SETTINGS = {
    "plain": {},
    "3.1": {"fc_norm": True, "norm_output": True, "norm_before_residual": True, "draft_vocabulary": None},
    "narrow, two layers, a window": {"width": 64, "own_embedding": True, "layers": 2, "window": 8},
}


def rows_of(inputs):
    return [ids[mask.bool()].tolist() for ids, mask in zip(*inputs.values(), strict=True)]


@functools.cache
def taught(settings="plain", family="llama"):
    model = random_model(family)
    return model, eagle_for(model, taught=rows_of(PROMPTS), new_tokens=NEW_TOKENS, **SETTINGS[settings])


def expected_gain(eagle, model, plain, given=0, cached=None):
    """The tokens a pass if each round drafts as the oracle does. Of the new tokens, a call is `given` the first ones.

    `cached` of those are in its cache, and the drafter then knows neither them nor the prompt.
    """
    passes = 0
    for prompt, new in zip(rows_of(PROMPTS), plain[:, -NEW_TOKENS:].tolist(), strict=True):
        text, known, unseen = prompt + new, len(prompt) + given + 1, 0 if cached is None else len(prompt) + cached
        while known < len(text):
            proposed, following = eagle.drafts(model, text[:known], DRAFTS, unseen), text[known:]
            known += 1 + next((at for at, token in enumerate(proposed) if following[at : at + 1] != [token]), DRAFTS)
            passes += 1
    return pytest.approx(len(plain) * (NEW_TOKENS - given - 1) / passes)


def speculate(engine, inputs, drafter, new_tokens=NEW_TOKENS, **options):
    inputs = {name: tensor.to(engine.device) for name, tensor in inputs.items()}
    drafting = {"assistant_model": drafter, "num_assistant_tokens": DRAFTS}
    output = engine.generate(**inputs, **drafting, max_new_tokens=new_tokens, **options)
    assert "EAGLE-3 drafter" in ds_ops.report(engine).loop
    return output, ds_ops.report(engine).tokens_per_pass


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_padded_batch_gets_the_plain_tokens_in_the_passes_that_the_oracle_needs(device, tmp_path, layout, settings):
    model, eagle = taught(settings)
    engine = inject(copy.deepcopy(model), device, max_out_tokens=8)
    plain = model.generate(**PROMPTS, max_new_tokens=NEW_TOKENS)
    tokens, gain = speculate(engine, PROMPTS, eagle.save(tmp_path, layout))
    assert tokens.tolist() == plain.tolist()
    assert 2 < gain == expected_gain(eagle, model, plain)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_tree_accepts_no_less_than_its_chain(device, tmp_path, family):
    model, eagle = taught(family=family)
    engine, folder = inject(copy.deepcopy(model), device), eagle.save(tmp_path)
    (chain, gain), (tree, tree_gain) = (speculate(engine, PROMPTS, folder, cape=on) for on in (False, True))
    assert chain.tolist() == tree.tolist() == model.generate(**PROMPTS, max_new_tokens=NEW_TOKENS).tolist()
    assert tree_gain >= gain > 2


def test_a_drafter_that_branches_changes_no_token(device, tmp_path):
    model, eagle = taught()
    tokens, gain = speculate(inject(copy.deepcopy(model), device), PROMPTS, eagle.save(tmp_path), num_tree_tokens=12)
    assert tokens.tolist() == model.generate(**PROMPTS, max_new_tokens=NEW_TOKENS).tolist() and gain > 2


def test_a_prompt_of_one_token_is_served(device, tmp_path):
    model, eagle = taught()
    inputs = {"input_ids": token_ids(2, 1, "cpu")}
    tokens, _ = speculate(inject(copy.deepcopy(model), device), inputs, eagle.save(tmp_path), 8)
    assert tokens.tolist() == model.generate(**inputs, max_new_tokens=8).tolist()


@pytest.mark.parametrize("first_drafts", [True, False], ids=["after speculation", "after plain steps"])
def test_a_second_turn_on_the_cache_drafts_from_the_tokens_that_follow_it(device, tmp_path, first_drafts):
    model, eagle = taught()
    engine, folder = inject(copy.deepcopy(model), device), eagle.save(tmp_path)
    inputs = {name: tensor.to(device) for name, tensor in PROMPTS.items()}
    drafting = {"assistant_model": folder, "num_assistant_tokens": DRAFTS} if first_drafts else {}
    first = engine.generate(**inputs, **drafting, max_new_tokens=6, return_dict_in_generate=True)
    plain = model.generate(**PROMPTS, max_new_tokens=NEW_TOKENS)
    again = {
        "input_ids": plain[:, : -NEW_TOKENS + 9],
        "attention_mask": torch.nn.functional.pad(PROMPTS["attention_mask"], (0, 9), value=1),
    }
    tokens, gain = speculate(engine, again, folder, NEW_TOKENS - 9, **{CACHE_NAME: first[CACHE_NAME]})
    assert tokens.tolist() == plain.tolist()
    assert 1.2 < gain == expected_gain(eagle, model, plain, given=9, cached=5)


def test_a_quantised_target_keeps_its_own_tokens(device, tmp_path):
    model, eagle = taught()
    engine = inject(copy.deepcopy(model), device)
    ds_ops.quantize(engine, weights="int8")
    plain = engine.generate(**{name: tensor.to(device) for name, tensor in PROMPTS.items()}, max_new_tokens=12)
    tokens, gain = speculate(engine, PROMPTS, eagle.save(tmp_path), 12)
    assert tokens.tolist() == plain.tolist() and gain > 1.2
