"""Where a model is not what its config says, it still gives its own logits: on the decoder, or else off it."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama

import ds_ops
from ds_ops.loading.families import FAMILIES
from ds_ops.loading.inspection import stock_parts, unfit_state, unknown_part
from ds_ops.loading.patches import patched_code
from ds_ops.models.compat import FALCON_REPEATS_KV
from tests.models.twins import (
    FALCON_40B,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
    with_later_falcon,
)


def in_config(**settings):
    return lambda model: model.config.update(settings)


def in_modules(name, value):
    return lambda model: [setattr(module, name, value) for module in model.modules() if name in vars(module)]


def widen_first_layer(model):
    model.config.layer_types[0] = "full_attention"


def sharpen_queries(model):
    model.config.rope_parameters["llama_4_scaling_beta"] = 0.9


def prune_a_kv_head(model):
    attention = model.model.layers[1].self_attn
    for linear, axis in ((attention.q_proj, 0), (attention.k_proj, 0), (attention.v_proj, 0), (attention.o_proj, 1)):
        linear.weight.data = linear.weight.data.chunk(2, axis)[0].clone()


def stretch_sines(model):
    for module in model.modules():
        if (table := getattr(module, "embed_positions", None)) is not None:
            module.embed_positions = table.repeat_interleave(2, 0)[: len(table)]


def assert_same_after(change, engine, untouched, obstacle):
    ids = token_ids(2, 20, untouched.device)
    for model in (engine.module, untouched):
        change(model)
    assert_same_logits(stepwise_logits(engine, ids, [19, 1]), stepwise_logits(untouched, ids, [19, 1]))
    report = ds_ops.report(engine)
    assert obstacle in report.reason if obstacle else (report.tier, report.unserved) == ("fused", {})


EDITS = {
    "layer types in place": ("qwen3", widen_first_layer, None),
    "a window that was read once": ("gpt_neo", in_config(window_size=4, attention_layers=["local", "global"]), None),
    "a rotary size that was read once": ("gptj", in_config(rotary_dim=8), None),
    "bidirectional layers": ("llama", in_modules("is_causal", False), "self_attn.is_causal is False"),
    "pruned heads": ("llama", prune_a_kv_head, None),
    "stretched positions": ("gptj", stretch_sines, "embed_positions holds other angles"),
    "scaled ALiBi": ("bloom", in_modules("beta", 0.5), "beta scales ALiBi"),
    "a rope's parameter in place": ("ministral3", sharpen_queries, None),
    "rope in every layer": ("smollm3", in_modules("use_rope", 1), None),
    "a residual multiplier": ("granite", in_modules("residual_multiplier", 0.3), None),
}


@pytest.mark.parametrize(("family", "change", "obstacle"), EDITS.values(), ids=EDITS)
def test_an_edit_after_injection_has_the_effect_that_it_has_in_transformers(device, family, change, obstacle):
    assert_same_after(change, *twins(family, device), obstacle)


@pytest.mark.parametrize(
    ("family", "owner", "name", "patch"),
    [
        ("llama", modeling_llama.LlamaMLP, "forward", lambda _, x: x),
        ("llama", modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        ("gemma", GemmaRMSNorm, "_norm", lambda _, x: x.tanh()),
    ],
    ids=["forward", "function", "method"],
)
def test_a_patch_is_found_under_the_stock_functions_name(device, monkeypatch, family, owner, name, patch):
    disguised = functools.wraps(getattr(owner, name), updated=())(lambda *arguments: patch(*arguments))
    assert_same_after(lambda _: monkeypatch.setattr(owner, name, disguised), *twins(family, device), name)


def test_a_method_that_is_patched_on_one_module_is_found():
    norm = GemmaRMSNorm(4)
    assert patched_code(norm) is None
    norm._norm = lambda x: x
    assert "_norm, which GemmaRMSNorm calls" in patched_code(norm)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("cohere", {"use_qk_norm": True}, "config.use_qk_norm is set"),
        pytest.param("falcon", {"alibi": True}, "config.alibi is set", marks=with_later_falcon),
    ],
)
def test_an_option_that_the_decoder_lacks_leads_to_the_attention_tier(device, family, options, reason):
    engine, untouched = twins(family, device, **options)
    assert_same_after(lambda _: None, engine, untouched, reason)
    assert ds_ops.report(engine).tier == "attention"


@pytest.mark.skipif(not FALCON_REPEATS_KV, reason="this release's Falcon caches each KV head once")
def test_a_falcon_that_caches_repeated_heads_is_refused_with_the_cure(device):
    with pytest.raises(ValueError, match=r"caches K and V for each query head: upgrade to transformers 5\.27"):
        inject(random_model("falcon", **FALCON_40B), device)


@pytest.mark.parametrize("name", ["residual_dropout", "embedding_dropout"])
def test_dropout_that_is_only_a_number_on_a_module_is_found(name):
    assert unfit_state(random_model("starcoder2").train()) is None
    assert "training mode, with dropout" in unfit_state(random_model("starcoder2", **{name: 0.1}).train())


def test_too_few_layer_types_do_not_drop_layers(device):
    engine, _ = twins("qwen3", device)
    engine.module.config.layer_types.pop()
    assert "config.layer_types has 1 entries for 2 layers" in ds_ops.report(engine).reason


def test_blooms_sliced_products_are_refused_whatever_the_config_says_later(device):
    model = random_model("bloom", slow_but_exact=True, pretraining_tp=2)
    model.config.slow_but_exact = False
    with pytest.raises(ValueError, match="slow_but_exact is set"):
        inject(model, device)


def test_angles_that_from_config_has_rounded_are_named_and_a_loaded_model_has_none(tmp_path):
    def obstacle(model):
        return unknown_part(model.base_model, FAMILIES["gptj"], stock_parts(model.base_model))

    model = random_model("gptj")
    model.save_pretrained(tmp_path)
    assert obstacle(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)) is None
    built = AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16).eval()
    assert "give from_config no half-precision dtype" in obstacle(built)
