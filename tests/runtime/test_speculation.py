"""Speculation gives the untouched model's tokens, whatever is proposed."""

import copy
import gc
import logging
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, GenerationConfig

import ds_ops
from ds_ops import ops
from ds_ops.inject import drafters as reading
from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import kernels
from tests.inject.both_tiers import model_of
from tests.models.twins import (
    FAMILIES,
    VOCABULARY,
    WITH_CHAINS_ONLY,
    assert_same_logits,
    inject,
    left_padded,
    token_ids,
    why_no_graph,
)

GREEDY = {"max_new_tokens": 30, "do_sample": False}


def pair(device, family="llama", **options):
    """An engine whose workspace has to grow, and the untouched model."""
    model = model_of(family, **options)
    return inject(copy.deepcopy(model), device, max_out_tokens=8), model.to(device)


def akin(model, noise=0.1):
    """A drafter that is often right, and whose runner-up often is when it is not."""
    drafter = copy.deepcopy(model)
    for parameter in drafter.parameters():
        parameter.data += noise * parameter.data.std() * torch.randn(parameter.shape).to(parameter.device)
    return drafter


def glide(layers=1, **options):
    torch.manual_seed(3)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": VOCABULARY}
    target = {"large_hidden_size": 96, "large_num_attention_heads": 4, "large_head_dim": 64}
    config = ds_ops.GlideLlamaConfig(num_hidden_layers=layers, initializer_range=0.2, **sizes | target | options)
    return ds_ops.GlideLlamaForCausalLM(config).eval()


def speculated(engine, untouched, inputs, drafting, **options):
    """Checks the tokens, and returns the tokens a pass."""
    ours = engine.generate(**inputs, **GREEDY | options, **drafting)
    assert ours.tolist() == untouched.generate(**inputs, **GREEDY | options).tolist()
    report = ds_ops.report(engine)
    assert report.loop.startswith("ds_ops, with ")
    assert report.loop.endswith("one CUDA graph a round") == (why_no_graph(engine) is None)
    return report.tokens_per_pass


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in WITH_CHAINS_ONLY])
def test_a_padded_batch_of_each_family_gets_the_plain_tokens_and_more_a_pass_with_cape(device, family):
    engine, untouched = pair(device, family)
    inputs, drafter = left_padded([15, 3, 9], device), akin(untouched)
    chain, tree = (
        speculated(engine, untouched, inputs, {"assistant_model": drafter, "cape": on}) for on in (False, True)
    )
    assert 1.2 < chain < tree < 6


def test_a_tree_with_branches_gains_more_than_one_of_as_many_leaves(device):
    engine, untouched = pair(device)
    inputs, drafting = left_padded([15, 3, 9, 4], device), {"assistant_model": akin(untouched, 0.15)}
    leaves, branches = (
        speculated(engine, untouched, inputs, drafting | tree, max_new_tokens=60, eos_token_id=None)
        for tree in ({"cape": 26}, {"num_tree_tokens": 32})
    )
    assert branches > 1.1 * leaves and "in a tree of 32" in ds_ops.report(engine).loop


@pytest.mark.parametrize("cape", [False, 2, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"layers": 2}, {"glimpse": False}, {"format_version": None, "large_hidden_size": 256, "large_head_dim": None}],
    ids=str,
)
def test_a_random_glide_drafter_changes_no_token(device, cape, options):
    engine, untouched = pair(device, "mistral")
    drafting = {"assistant_model": glide(**options), "cape": cape}
    assert speculated(engine, untouched, left_padded([15, 1], device), drafting, max_new_tokens=12) >= 1
    assert "GLIDE drafter" in ds_ops.report(engine).loop


def test_the_loop_drafts_what_the_drafters_own_forward_gives(device, monkeypatch):
    engine, untouched = pair(device)
    drafter, ids, proposed = glide().to(device), token_ids(2, 16, device), []
    accept = ops.accept
    monkeypatch.setattr(ops, "accept", lambda *given: proposed.append(given[1].tokens[:, 1:].clone()) or accept(*given))
    engine.generate(ids, assistant_model=drafter, max_new_tokens=2)
    with torch.no_grad():
        last = untouched(ids)[CACHE_NAME].layers[-1]
        table, lengths = torch.tensor([[0], [1]]).int().to(device), torch.full((2,), 16).int().to(device)
        glimpse = ds_ops.GlideInput(table, last.keys, last.values, lengths)
        whole = torch.cat([ids, proposed[0]], 1)
        drafted, blind = (drafter(whole, glide_input=each).logits.argmax(2)[:, 16:-1] for each in (glimpse, None))
    assert proposed[0][:, 1:].tolist() == drafted.tolist() != blind.tolist()


@pytest.mark.parametrize("tree", [{}, {"cape": True}, {"num_tree_tokens": 64}], ids=str)
@pytest.mark.parametrize("drafts", [1, 5, 20])
@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "sampled"])
def test_the_target_as_its_own_drafter_has_every_token_accepted(device, drafts, samples, tree):
    engine, untouched = pair(device)
    options = {"max_new_tokens": 1 + 2 * (drafts + 1), "repetition_penalty": 1.3, "do_sample": samples, **tree}
    engine.generate(**left_padded([6, 2], device), assistant_model=untouched, num_assistant_tokens=drafts, **options)
    assert ds_ops.report(engine).tokens_per_pass == drafts + 1
    assert f"tokens: {drafts + 1}.00 a pass" in str(ds_ops.report(engine))


@pytest.fixture(scope="module")
def shared():
    return {}


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    source=st.sampled_from([{"prompt_lookup_num_tokens": 3}, {"cape": False}, {"cape": 3}, {"num_tree_tokens": 24}]),
    ends=st.lists(st.integers(0, VOCABULARY - 1), max_size=8),
    pad=st.sampled_from([0, 5]),
    penalty=st.sampled_from([1.0, 1.5]),
    least=st.integers(0, 6),
    most=st.integers(6, 25),
)
def test_any_settings_give_the_plain_tokens_and_cache(device, shared, lengths, source, ends, pad, penalty, least, most):
    if device not in shared:
        engine, untouched = pair(device, "gemma3_text")
        shared[device] = engine, untouched, akin(untouched)
    engine, untouched, drafter = shared[device]
    options = {"eos_token_id": ends or None, "pad_token_id": pad, "repetition_penalty": penalty}
    options |= {"min_new_tokens": least, "max_new_tokens": most, "return_dict_in_generate": True}
    inputs = left_padded(lengths, device)
    drafting = source | ({"assistant_model": drafter} if "prompt_lookup_num_tokens" not in source else {})
    ours, theirs = engine.generate(**inputs, **options, **drafting), untouched.generate(**inputs, **options)
    assert ds_ops.report(engine).loop.startswith("ds_ops, with ")
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_same_logits(*(each[CACHE_NAME].layers[1].keys[:, :, max(lengths) - 1 :] for each in (ours, theirs)))


def test_prompt_lookup_gains_where_the_text_repeats(device):
    engine, untouched = pair(device)
    first = untouched.generate(token_ids(1, 4, device), **GREEDY | {"max_new_tokens": 1})
    untouched.lm_head.weight.data[4:] = engine.lm_head.weight.data[4:] = 0  # few tokens, so that they recur
    drafting = {"generation_config": GenerationConfig(prompt_lookup_num_tokens=4, max_matching_ngram_size=3)}
    assert speculated(engine, untouched, {"input_ids": first}, drafting, max_new_tokens=60) > 1.2
    assert drafting["generation_config"].prompt_lookup_num_tokens == 4


@pytest.mark.parametrize("cape", [False, 4])
def test_sampled_tokens_have_the_targets_distribution(device, cape):
    engine, untouched = pair(device)
    ids, rows, options = token_ids(1, 3, device), 1500, {"do_sample": True, "top_k": 3, "temperature": 1.5}
    torch.manual_seed(0)
    drafting = {"assistant_model": akin(untouched), "num_assistant_tokens": 2, "cape": cape}
    sampled = engine.generate(ids.expand(rows, -1), max_new_tokens=3, **options, **drafting)
    assert 1.1 < ds_ops.report(engine).tokens_per_pass < 1.9
    counts = Counter(map(tuple, sampled.tolist()))

    sequences, chances = ids, torch.ones(1, device=device)
    for _ in range(3):
        scores, tokens = untouched(sequences).logits[:, -1].detach().topk(3)
        sequences = torch.cat([sequences.repeat_interleave(3, 0), tokens.view(-1, 1)], 1)
        chances = (chances[:, None] * (scores / 1.5).softmax(1)).flatten()
    expected = dict(zip(map(tuple, sequences.tolist()), (rows * chances).tolist(), strict=True))
    assert set(counts) <= set(expected)
    assert sum((counts[each] - count) ** 2 / count for each, count in expected.items()) < 61.7  # chi-square, 26, 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cape", [False, True])
def test_in_half_precision_the_decode_kernel_checks_and_each_token_is_near_the_best(monkeypatch, cape):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    device, model = torch.device("cuda"), model_of("gemma3_text")
    engine, inputs = (
        inject(copy.deepcopy(model), device, torch.bfloat16, max_out_tokens=8),
        left_padded([15, 3], device),
    )
    before = Counter(kernels.launches)
    tokens = engine.generate(**inputs, max_new_tokens=100, assistant_model=akin(model), cape=cape)
    launched = set(kernels.launches - before)
    assert "decode" in launched and "prefill_portable" not in launched and ("move" in launched) == cape
    assert ds_ops.report(engine).tokens_per_pass > 1.2
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 100), value=1)
    logits = model.to(device)(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 14:-1]
    # A wrong key would give tokens at random, some 2.5 deviations below the best.
    assert (logits.amax(2) - logits.gather(2, tokens[:, 15:, None])[..., 0]).max() < 0.25 * logits.std()


@pytest.mark.parametrize("tree", [{}, {"num_tree_tokens": 20}], ids=str)
def test_nan_in_a_draft_that_is_rejected_changes_no_token(device, tree):
    engine, untouched = pair(device, tie_word_embeddings=False)
    inputs, drafter = left_padded([6, 3], device), akin(untouched)
    unused = sorted(set(range(VOCABULARY)) - set(untouched.generate(**inputs, **GREEDY).flatten().tolist()))
    engine.module.get_input_embeddings().weight.data[unused] = torch.nan
    speculated(engine, untouched, inputs, {"assistant_model": drafter, **tree})


def test_a_second_turn_goes_on_from_the_cache_and_streams_each_token_once(device):
    class Streamer(list):
        put, end = list.append, lambda self: None

    engine, untouched = pair(device)
    cache, streamer, drafting = DynamicCache(), Streamer(), {"assistant_model": akin(untouched), "cape": True}
    first = engine.generate(token_ids(1, 5, device), max_new_tokens=9, **{CACHE_NAME: cache}, **drafting)
    ids = torch.cat([first, token_ids(1, 4, device)], 1)
    second = engine.generate(ids, **GREEDY, **{CACHE_NAME: cache}, streamer=streamer, **drafting)
    assert second.tolist() == untouched.generate(ids, **GREEDY).tolist()
    assert torch.cat([tokens.flatten() for tokens in streamer]).tolist() == second[0].tolist()


def test_a_table_of_positions_is_used_to_its_end_and_no_further(device):
    engine, untouched = pair(device, "gpt2", max_position_embeddings=24)
    inputs, drafting = (
        {"input_ids": token_ids(2, 10, device)},
        {"assistant_model": model_of("opt", max_position_embeddings=8)},
    )
    speculated(engine, untouched, inputs, drafting, max_new_tokens=15)
    with pytest.raises(ValueError, match="positions 0 to 23, and this call needs 24"):
        engine.generate(**inputs, **drafting, max_new_tokens=16)


def test_a_drafter_may_be_an_engine_or_in_another_dtype_and_is_followed_when_it_changes(device):
    engine, untouched = pair(device)
    inputs, halved = {"input_ids": token_ids(1, 6, device)}, copy.deepcopy(untouched).cpu().half()
    assert speculated(engine, untouched, inputs, {"assistant_model": inject(copy.deepcopy(untouched), device)}) > 5
    assert speculated(engine, untouched, inputs, {"assistant_model": halved}) > 4
    assert (halved.dtype, halved.device.type) == (torch.float16, "cpu")
    halved.load_state_dict(model_of("llama", seed=1).state_dict())
    assert speculated(engine, untouched, inputs, {"assistant_model": halved}) < 1.5
    halved.load_state_dict(untouched.state_dict())
    halved.lm_head = torch.nn.Linear(96, VOCABULARY, bias=False).half()
    assert speculated(engine, untouched, inputs, {"assistant_model": halved}) < 1.5


def test_an_engine_keeps_its_last_drafter_alone_and_drafts_as_many_as_that_says(device):
    engine, untouched = pair(device)
    engine.generation_config.num_assistant_tokens, embeddings = 1, []
    for drafts in (2, 3):
        drafter = akin(untouched)
        drafter.generation_config.num_assistant_tokens = drafts
        engine.generate(token_ids(1, 4, device), max_new_tokens=4, assistant_model=drafter)
        assert f"with {drafts} tokens" in ds_ops.report(engine).loop
        embeddings.append(weakref.ref(drafter.model.embed_tokens))
    gc.collect()
    assert embeddings[0]() is None


def test_a_call_keeps_its_own_drafter_when_another_call_brings_another_meanwhile(device, monkeypatch):
    engine, untouched = pair(device)
    inputs, own = {"input_ids": token_ids(1, 6, device)}, {"assistant_model": copy.deepcopy(untouched)}
    engine.generate(**inputs, **own, max_new_tokens=1)
    serves = reading._Reading.serves

    def serves_and_lets_another_call_in(*arguments):
        monkeypatch.setattr(reading._Reading, "serves", serves)
        engine.generate(**inputs, assistant_model=model_of("llama", seed=1).to(device), max_new_tokens=1)
        return serves(*arguments)

    monkeypatch.setattr(reading._Reading, "serves", serves_and_lets_another_call_in)
    assert speculated(engine, untouched, inputs, own) > 5


def with_a_wider_head():
    drafter = model_of("llama")
    drafter.lm_head = torch.nn.Linear(96, 128)
    return drafter


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"assistant_model": glide(vocab_size=90)}, "a vocabulary of 90 tokens, .* a vocabulary of 97"),
        (lambda: {"assistant_model": model_of("gpt2", vocab_size=90)}, "a vocabulary of 90 tokens, .* of 97"),
        (lambda: {"assistant_model": glide(large_num_attention_heads=8)}, "8 attention heads, .* 4 attention heads"),
        (lambda: {"assistant_model": glide(large_head_dim=32)}, "a head size of 32, .* a head size of 64"),
        (lambda: {"assistant_model": 3}, "is of type int"),
        (lambda: {"assistant_model": glide(), "num_assistant_tokens": 0}, "num_assistant_tokens is 0"),
        (lambda: {"assistant_model": glide(), "cape": "yes"}, "cape is 'yes'"),
        (lambda: {"assistant_model": glide(), "num_tree_tokens": 65}, "num_tree_tokens is 65: .* from 2 to 64"),
        (lambda: {"assistant_model": glide(), "num_tree_tokens": 8, "cape": 2}, "and no cape"),
        (lambda: {"num_tree_tokens": 8}, "it needs an assistant_model"),
        (lambda: {"assistant_model": glide(), "num_tree_tokens": 4, "num_assistant_tokens": 4}, "4 drafts need 5"),
        (lambda: {"prompt_lookup_num_tokens": 3, "cape": True}, "it needs an assistant_model"),
        (lambda: {"assistant_model": glide(), "cape": True, "no_repeat_ngram_size": 2}, "cape needs .* NoRepeatNGram"),
        (lambda: {"assistant_model": with_a_wider_head()}, r"\[97, 128\] tokens, and the target's \[97, 97\]"),
    ],
    ids=range(14),
)
def test_a_drafter_that_does_not_fit_and_bad_settings_are_refused(arguments, message):
    engine, _ = pair(torch.device("cpu"))
    with pytest.raises(ValueError, match=message):
        engine.generate(token_ids(1, 4, "cpu"), max_new_tokens=3, **arguments())


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor is among the logits processors"),
        ("llama", {"assistant_confidence_threshold": 0.5}, "assistant_confidence_threshold is set"),
        ("jais2", {}, "the drafter's model type 'jais2' is not a fused family"),
    ],
    ids=["processor", "setting", "drafter"],
)
def test_what_the_loop_lacks_runs_in_transformers_with_a_warning(device, caplog, family, options, reason):
    engine, untouched = pair(device, vocab_size=model_of(family).config.vocab_size)
    ids, options = token_ids(1, 5, device), options | {"max_new_tokens": 8}
    with caplog.at_level(logging.WARNING, "ds_ops"):
        ours = engine.generate(ids, assistant_model=model_of(family).to(device), **options)
    assert ours.tolist() == untouched.generate(ids, **options).tolist()
    assert ds_ops.report(engine).loop == f"transformers, because {reason}" and reason in caplog.text
