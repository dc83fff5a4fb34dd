"""What `generate` does and refuses for models with delta nets, latent attention or Gemma 4's layers."""

import copy
import logging

import pytest
import torch

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from tests.cache.test_mixers import assert_same_cache, assert_unchanged, tensors_of
from tests.loading.eagle_checkpoints import eagle_for
from tests.models.twins import (
    GEMMA4_EXPERTS,
    ONE_OF_EACH_MIXER,
    WITH_OTHER_MIXERS,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    token_ids,
    twins,
    with_few_tokens,
)
from tests.runtime.test_speculation import akin, glide, speculated
from tests.runtime.test_steps import as_on_a_gpu  # noqa: F401

each_mixer = pytest.mark.parametrize("family", ONE_OF_EACH_MIXER)
with_chains_only = pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])


@each_mixer
@pytest.mark.parametrize("source", ["lookup", "model", "long chain"])
def test_drafts_of_which_some_are_right_give_the_untouched_tokens(device, family, source):
    engine, untouched = twins(family, device, {"max_out_tokens": 8})
    drafter = with_few_tokens(random_model("llama"), engine.module, untouched)
    drafting = {
        "lookup": {"prompt_lookup_num_tokens": 3},
        "model": {"assistant_model": drafter, "num_assistant_tokens": 3},
        "long chain": {"prompt_lookup_num_tokens": 20, "num_assistant_tokens": 20},
    }[source]
    assert 1 < speculated(engine, untouched, left_padded([15, 3, 9], device), drafting, max_new_tokens=20) < 4


@each_mixer
def test_an_eagle_drafter_gets_the_states_that_it_was_taught_on(device, tmp_path, family):
    """It knows the first half of the answer."""
    (engine, untouched), ids = twins(family, device), token_ids(1, 4, device)
    eagle = eagle_for(untouched, taught=ids, new_tokens=10, taps=(0, 1, untouched.config.num_hidden_layers))
    drafting = {"assistant_model": eagle.save(tmp_path), "num_assistant_tokens": 3}
    assert 1.3 < speculated(engine, untouched, {"input_ids": ids}, drafting, max_new_tokens=20) < 3


@each_mixer
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_dummy_rows_change_no_token_as_batches_take_turns(device, family, options):
    engine, untouched = twins(family, device, {"max_out_tokens": 8})
    for batch in (11, 9):
        call = left_padded([1 + row * 5 % 7 for row in range(batch)], device) | {"max_new_tokens": 5}
        expected = untouched.generate(**call, num_beams=options.get("num_beams", 1))
        assert engine.generate(**call, **options).tolist() == expected.tolist()
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("options", [{"global_head_dim": 512}, GEMMA4_EXPERTS | {"num_kv_shared_layers": 0}], ids=str)
def test_gemma_4_checks_a_tree_with_branches(device, options):
    engine, untouched = twins("gemma4_text", device, **options)
    drafting = {"assistant_model": akin(untouched), "num_tree_tokens": 12}
    assert speculated(engine, untouched, left_padded([15, 3], device), drafting, max_new_tokens=16) > 1.2


@with_chains_only
def test_nan_in_a_draft_that_is_rejected_changes_no_token(device, family):
    engine, untouched = twins(family, device)
    inputs = left_padded([6, 3], device)
    used = untouched.generate(**inputs, max_new_tokens=8).unique()
    table = engine.module.get_input_embeddings().weight.data
    table[~torch.isin(torch.arange(len(table), device=device), used)] = torch.nan
    speculated(engine, untouched, inputs, {"assistant_model": random_model("llama")}, max_new_tokens=8)


@torch.no_grad()
def test_gemma_4_takes_embeddings_with_their_inputs_for_each_layer(device):
    (engine, untouched), ids = twins("gemma4_text", device), token_ids(2, 9, device)
    embeddings = untouched.get_input_embeddings()(ids)
    inputs, cache, logits = untouched.model.get_per_layer_inputs(ids, embeddings), None, []
    for span in (slice(7), slice(7, 8), slice(8, 9)):
        output = engine(inputs_embeds=embeddings[:, span], per_layer_inputs=inputs[:, span], **{CACHE_NAME: cache})
        cache = output[CACHE_NAME]
        logits.append(output.logits)
    assert_same_logits(torch.cat(logits, 1), untouched(ids).logits)
    assert_ran_on_ds_ops(engine)
    assert_same_logits(engine(inputs_embeds=embeddings).logits, untouched(inputs_embeds=embeddings).logits)


@each_mixer
@torch.no_grad()
def test_a_call_that_the_decoder_does_not_serve_goes_on_from_its_cache(device, family):
    (engine, untouched), ids = twins(family, device), token_ids(2, 20, device)
    cache = engine(ids[:, :15])[CACHE_NAME]
    output = engine(ids[:, 15:], output_hidden_states=True, **{CACHE_NAME: cache})
    assert_same_logits(output.logits, (theirs := untouched(ids)).logits[:, 15:])
    assert_same_cache(cache, theirs[CACHE_NAME])
    assert ds_ops.report(engine).unserved == {"output_hidden_states is set": 1}


def assert_refused_with_no_change(engine, message, **drafting):
    ids = token_ids(1, 6, engine.device)
    with torch.no_grad():
        cache = engine(ids[:, :4])[CACHE_NAME]
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=message):
        engine.generate(ids, max_new_tokens=4, **drafting, **{CACHE_NAME: cache})
    assert_unchanged(tensors_of(cache), tensors_of(before))


@with_chains_only
@pytest.mark.parametrize("tree", [{"cape": True}, {"num_tree_tokens": 12}], ids=str)
def test_a_tree_of_drafts_is_refused(device, family, tree):
    message = f"{next(iter(tree))} needs ds_ops' loop, .* one chain of drafts, and no tree"
    assert_refused_with_no_change(twins(family, device)[0], message, assistant_model=random_model("llama"), **tree)


@each_mixer
def test_a_glide_drafter_is_refused_unless_it_has_no_glimpse(device, family):
    (engine, untouched), message = twins(family, device), "a GLIDE drafter reads plain keys and values"
    assert_refused_with_no_change(engine, message, assistant_model=glide())
    with pytest.raises(ValueError, match=message):
        ds_ops.Batcher(engine, cache_tokens=64, drafter=glide())
    speculated(engine, untouched, left_padded([4], device), {"assistant_model": glide(glimpse=False)}, max_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("qwen3_5_text", "keeps recurrent states"),
        ("deepseek_v3", "keeps latents"),
        ("gemma4_text", "differ in their heads"),
    ],
)
def test_a_batcher_refuses_such_a_model_as_its_drafter(device, family, reason):
    with pytest.raises(ValueError, match=f"cannot run this drafter, because .*{reason}"):
        ds_ops.Batcher(twins("llama", device)[0], cache_tokens=64, drafter=random_model(family))


@with_chains_only
def test_generate_leaves_a_drafter_with_states_or_latents_to_transformers(device, caplog, family):
    (engine, untouched), ids = twins(family, device), token_ids(1, 5, device)
    call = {"max_new_tokens": 8, "assistant_model": akin(untouched)}
    try:
        expected = untouched.generate(ids, **call)
    except ValueError:  # earlier releases cannot take a state back
        with pytest.raises(ValueError, match="not supported with stateful models"):
            engine.generate(ids, **call)
        return
    with caplog.at_level(logging.WARNING, "ds_ops"):
        assert engine.generate(ids, **call).tolist() == expected.tolist()
    assert "which ds_ops takes back in a target only" in ds_ops.report(engine).loop
    assert "leaves speculation to transformers" in caplog.text


@pytest.mark.parametrize("family", WITH_OTHER_MIXERS)
def test_an_fp8_cache_is_refused_before_any_weight_is_rounded(device, family):
    engine, untouched = twins(family, device)
    with pytest.raises(ValueError, match="there is no FP8 cache: leave out cache='fp8'"):
        ds_ops.quantize(engine, weights="int8", cache="fp8")
    assert_unchanged(engine.module.state_dict(), untouched.state_dict())
    assert ds_ops.report(engine).tier == "fused"


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen3_5_text", {"hidden_act": "gelu"}, "config.hidden_act is not 'silu'"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "the decoder is causal"),
    ],
    ids=["activation", "bidirectional"],
)
@torch.no_grad()
def test_a_setting_that_the_decoder_lacks_is_named_and_honoured(device, family, options, reason):
    untouched, ids = random_model(family, **options).to(device), token_ids(2, 20, device)
    engine = inject(copy.deepcopy(untouched), device)
    assert_same_logits(*(model(ids, use_cache=False).logits for model in (engine, untouched)))
    report = ds_ops.report(engine)
    assert report.tier == "attention" and reason in str(report)


def test_a_model_of_delta_nets_alone_is_refused(device):
    with pytest.raises(ValueError, match="no layer has attention"):
        inject(random_model("qwen3_5_text", layer_types=["linear_attention"] * 3), device)
