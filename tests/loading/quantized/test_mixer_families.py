"""Quantised weights in the families with delta nets, with latent attention, and in Gemma 4."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

import ds_ops
from ds_ops.loading.quantized.layers import quantized_experts, quantized_layers
from tests.batching.oracle import assert_greedy
from tests.loading.quantized.checkpoints import KINDS, edit_config, edit_tensors, load, with_weights_of
from tests.loading.quantized.test_reading import CPU, on_meta
from tests.loading.quantized.test_rounding import assert_same_state
from tests.models import twins, vision_language
from tests.models.twins import EVERY_PICK, assert_same_logits, inject, stepwise_logits, token_ids, with_weights_in
from tests.models.vision_language import IMAGE, LARGE_GEMMA4
from tests.ops.quantized import random_codes, values_of

GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 40}
OPTIONS = {
    "gemma4_text": GEMMA4_EXPERTS,
    "gemma4": LARGE_GEMMA4,
    "deepseek_v3": {"hidden_size": 192, "q_lora_rank": 160},  # blocks of 128 are cut short
    "qwen3_5_moe": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},  # AWQ and GPTQ pack 8 outputs
}
ALL_PICKS = {
    "gemma4_text": {"top_k_experts": 8},
    "gemma4": {"top_k_experts": 4},
    "qwen3_5_moe": {"num_experts_per_tok": 4},
}
PLAIN = r"(in_proj_(a|b|ba)|kv_b_proj|router\.proj|shared_expert_gate)$"
OUTSIDE = r"lm_head|visual|tower|embed_(vision|audio)"


def text_ids(batch, tokens, device):
    """Without the tokens that stand for images and audio."""
    return token_ids(batch, tokens, device).clamp(max=IMAGE - 1)


def random_model(kind, **options):
    build = vision_language.random_model if kind in vision_language.EVERY_KIND else twins.random_model
    return build(kind, **OPTIONS.get(kind, {}) | options)


def experts_of(model):
    return [name for name, _ in model.named_modules() if name.endswith(".experts")]


def assert_same_model(engine, untouched):
    """In direct calls, in `generate` and in a `Batcher`."""
    ids, prompt = text_ids(2, 14, engine.device), text_ids(1, 14, CPU)[0].tolist()
    assert_same_logits(stepwise_logits(engine, ids, [12, 1, 1]), stepwise_logits(untouched, ids, [14]))
    tokens = engine.generate(torch.tensor([prompt], device=engine.device), max_new_tokens=4)[0, 14:].tolist()
    assert_greedy(untouched, prompt, tokens)
    assert ds_ops.report(engine).loop.startswith("ds_ops")
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        assert_greedy(untouched, prompt, batcher.generate([prompt], ds_ops.Sampling(max_new_tokens=4))[0].tokens)
    assert (ds_ops.report(engine).tier, ds_ops.report(engine).unserved) == ("fused", {})


def save_published(folder, kind, model, plain=OUTSIDE, **settings):
    """Quantises all layers and experts that `plain` does not match, and gives `model` the values of the codes."""
    (scheme, layout, description), tensors = KINDS[kind], model.state_dict()
    matrices = {name: each.weight.data for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    for name in (name for name in experts_of(model) if not re.search(plain, name)):
        joined = zip(tensors.pop(f"{name}.gate_up_proj"), tensors.pop(f"{name}.down_proj"), strict=True)
        for expert, (first, second) in enumerate(joined):
            parts = zip(("gate", "up", "down"), (*first.chunk(2), second), strict=True)
            matrices |= {f"{name}.{expert}.{part}_proj": matrix for part, matrix in parts}
    for name, matrix in matrices.items():
        if re.search(plain, name):
            tensors[f"{name}.weight"] = matrix
        else:
            codes = random_codes(scheme, *matrix.shape)
            matrix.copy_(values_of(codes))
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{ending}": tensor for ending, tensor in layout(codes).items()}
    model.config.save_pretrained(folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, lambda config: config.update(quantization_config=description | settings))
    return model


def copy_tensors(folder, old, new):
    edit_tensors(
        folder, lambda all: all.update({key.replace(old, new): all[key].clone() for key in list(all) if old in key})
    )


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *[("qwen3_5_text", "int4"), ("qwen3_5_moe_text", "int8"), ("qwen3_next", "fp8"), ("qwen3_5_moe", "int4")],
        *[("deepseek_v2", "int4"), ("deepseek_v3", "fp8"), ("glm4_moe_lite", "int8")],
        *[("gemma4_text", "int4"), ("gemma4", "fp8")],
    ],
)
def test_load_rounds_as_quantize_does_and_reads_what_is_saved(device, tmp_path, family, weights):
    (model := random_model(family)).save_pretrained(tmp_path / "plain")
    ds_ops.quantize(engine := inject(copy.deepcopy(model), device), weights=weights)
    assert not any(re.search(PLAIN, name) for name in quantized_layers(engine.module))
    assert list(quantized_experts(engine.module)) == experts_of(model)
    engine.save_pretrained(tmp_path / "rounded")
    for loaded in (load(tmp_path / "plain", device, weights=weights), load(tmp_path / "rounded", device)):
        assert_same_state(loaded.module, engine.module)
    rounded = with_weights_of(engine, model).to(device)
    assert_same_model(engine, rounded)
    assert_same_model(loaded, rounded)


# The makers leave the gates of delta nets plain. Others quantise every linear layer, or all but the experts.
_MAKERS = rf"{OUTSIDE}|in_proj_(a|b|ba)$|shared_expert_gate"
PUBLISHED = [
    ("fp8 blocks", "deepseek_v3", OUTSIDE),
    ("fp8 blocks", "qwen3_next", _MAKERS),
    ("fp8 blocks", "qwen3_5_moe", _MAKERS),
    ("gptq v1", "qwen3_5_moe", rf"{OUTSIDE}|attn|shared_expert"),
    ("awq", "qwen3_5_moe", rf"{OUTSIDE}|shared_expert_gate|layers\.0\..*_proj"),
    ("compressed int8", "qwen3_5_moe_text", rf"{OUTSIDE}|\.experts"),
    ("compressed int4", "glm4_moe_lite", OUTSIDE),
    ("awq", "deepseek_v2", OUTSIDE),
    ("compressed fp8 channel", "gemma4", OUTSIDE),
    ("compressed int4 zeros", "gemma4_text", OUTSIDE),
]
each_checkpoint = pytest.mark.parametrize(
    ("kind", "family", "plain"), PUBLISHED, ids=[f"{kind}, {family}" for kind, family, _ in PUBLISHED]
)


@each_checkpoint
def test_a_published_layout_gives_its_logits_and_is_saved_without_loss(device, tmp_path, kind, family, plain):
    untouched = save_published(tmp_path / "theirs", kind, random_model(family), plain).to(device)
    assert_same_model(engine := load(tmp_path / "theirs", device), untouched)
    ids = text_ids(1, 6, device)
    assert_same_logits(engine(ids, output_hidden_states=True).logits, untouched(ids).logits)
    engine.save_pretrained(tmp_path / "ours")
    assert_same_state(load(tmp_path / "ours", device).module, engine.module)


@each_checkpoint
def test_in_half_precision_a_published_layout_errs_as_little(device, tmp_path, kind, family, plain):
    picks = EVERY_PICK.get(family, {}) | ALL_PICKS.get(family, {})
    untouched = save_published(tmp_path, kind, random_model(family, **picks), plain).to(device)
    engine, ids = load(tmp_path, device, torch.bfloat16), text_ids(2, 12, device)
    exact = stepwise_logits(untouched, ids, [12])
    models = engine, with_weights_in(torch.bfloat16, untouched)
    ours, theirs = ((stepwise_logits(each, ids, [9, 2, 1]) - exact).abs() for each in models)
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 2 * theirs.mean()
    engine.generate(ids[:1], max_new_tokens=4)
    assert ds_ops.report(engine).unserved == {}
    assert device.type == "cpu" or ds_ops.report(engine).loop.endswith("one CUDA graph a token")


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("deepseek_v3", "model.layers.1.", "model.layers.2."),
        ("glm4_moe_lite", "model.layers.1.", "model.layers.2."),
        ("qwen3_next", "model.layers.1.", "mtp.layers.0."),
        ("qwen3_5_moe", "model.language_model.layers.1.", "mtp.layers.0."),
        ("gemma4_text", "layers.0.self_attn.k_", "layers.2.self_attn.k_"),
    ],
)
def test_layers_that_predict_further_tokens_and_unused_keys_are_passed_over(tmp_path, family, old, new):
    untouched = save_published(tmp_path, "fp8 blocks", random_model(family))
    copy_tensors(tmp_path, old, new)
    if new == "model.layers.2.":
        edit_config(tmp_path, lambda config: config.update(num_nextn_predict_layers=1))
    assert_same_model(load(tmp_path, CPU), untouched)


def test_a_layer_that_the_config_does_not_explain_is_refused(tmp_path):
    save_published(tmp_path, "fp8 blocks", random_model("deepseek_v3"))
    copy_tensors(tmp_path, "model.layers.1.", "model.layers.3.")
    with pytest.raises(ValueError, match=r"has model\.layers\.3\..*which the model lacks"):
        load(tmp_path, CPU)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3", "gemma4"])
def test_cache_scales_are_left_unused_with_a_warning(tmp_path, caplog, family):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    untouched = save_published(tmp_path, "compressed fp8 tensor", random_model(family), kv_cache_scheme=scheme)
    for name in ("k_scale", "v_scale"):
        copy_tensors(tmp_path, "self_attn.o_proj.input_scale", f"self_attn.{name}")
    assert_same_model(engine := load(tmp_path, CPU), untouched)
    assert "cache scales are not used" in caplog.text and ds_ops.report(engine).cache is None
    assert_same_model(load(tmp_path, CPU, cache="plain"), untouched)
    with pytest.raises(ValueError, match="no FP8 cache"):
        load(tmp_path, CPU, cache="fp8")


def test_a_model_of_text_takes_its_part_of_a_quantised_qwen3_5(tmp_path):
    untouched = save_published(tmp_path, "fp8 blocks", random_model("qwen3_5_moe"))
    engine = inject(on_meta(copy.deepcopy(untouched.config)), CPU, checkpoint=str(tmp_path))
    assert ds_ops.report(engine).model == "Qwen3_5MoeForCausalLM"
    assert_same_model(engine, untouched)
    engine.save_pretrained(tmp_path / "text")
    assert_same_model(load(tmp_path / "text", CPU), untouched)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_qwen3_5_whose_tower_was_left_out_opens_as_a_model_of_text(tmp_path, is_quantized):
    untouched = random_model("qwen3_5")
    if is_quantized:
        save_published(tmp_path, "compressed int4", untouched)
    else:
        untouched.save_pretrained(tmp_path)
        assert_same_model(inject(AutoModelForCausalLM.from_pretrained(tmp_path), CPU), untouched)
    edit_tensors(tmp_path, lambda all: [all.pop(name) for name in list(all) if "visual" in name])
    assert_same_model(engine := load(tmp_path, CPU), untouched)
    assert ds_ops.report(engine).model == "Qwen3_5ForCausalLM"
