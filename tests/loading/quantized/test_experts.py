"""Quantised experts: read as their makers publish them, rounded, saved, and refused."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ds_ops
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.layers import quantized_experts
from ds_ops.ops import kernels
from tests.batching.oracle import alone, random_prompt
from tests.loading.quantized.checkpoints import KINDS, edit_config, edit_tensors, load, with_weights_of
from tests.loading.quantized.test_reading import CPU, assert_same_model, on_meta
from tests.loading.quantized.test_rounding import assert_same_state
from tests.models.twins import (
    EVERY_PICK,
    assert_ran_on_ds_ops,
    assert_same_logits,
    decoder_of,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    with_weights_in,
)
from tests.ops.quantized import random_codes, values_of

WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 256}
CUT_BLOCKS = {"hidden_size": 192, "moe_intermediate_size": 160}
EXPERTS = "model.layers.1.mlp.experts"


def save_experts(folder, kind, family="qwen3_moe", **options):
    """Gives the model that transformers makes of the values that the checkpoint stands for."""
    random_model(family, **options).save_pretrained(folder)
    values, codes = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if kind == "mxfp4" and name.endswith("_proj"):
            number, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (number, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
            codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        elif kind != "mxfp4" and (".experts." in name or name.endswith("q_proj.weight")):
            scheme, layout, _ = KINDS[kind]
            plain = random_codes(scheme, *tensor.shape)
            if kind.endswith("order"):
                plain = plain._replace(groups=torch.randperm(tensor.shape[1]) // plain.block[1])
            values[name] = values_of(plain).float()
            codes |= {name.removesuffix("weight") + key: each.contiguous() for key, each in layout(plain).items()}
    edit_tensors(folder, lambda tensors: tensors.update(values))
    untouched = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))  # the file is about to change

    def replace(tensors):
        for name in values:
            del tensors[name]
        tensors.update(codes)

    edit_tensors(folder, replace)
    description = {"quant_method": "mxfp4"} if kind == "mxfp4" else KINDS[kind][2]
    edit_config(folder, lambda config: config.update(quantization_config=description))
    return untouched


CHECKPOINTS = [
    ("fp8 blocks", "qwen3_moe", WHOLE_BLOCKS),
    ("fp8 blocks", "glm4_moe", CUT_BLOCKS),
    ("fp8 tensor", "mixtral", {}),
    ("compressed fp8 channel", "olmoe", {}),
    ("compressed int8", "qwen3_moe", {}),
    ("compressed int4", "qwen3_moe", CUT_BLOCKS),
    ("awq", "mixtral", {}),
    ("gptq v1", "qwen2_moe", {}),
    ("mxfp4", "gpt_oss", {}),
]
each_checkpoint = pytest.mark.parametrize(
    ("kind", "family", "options"), CHECKPOINTS, ids=[f"{kind}, {family}" for kind, family, _ in CHECKPOINTS]
)


@each_checkpoint
def test_each_format_gives_its_logits_on_both_forwards_and_is_saved_without_loss(
    device, tmp_path, kind, family, options
):
    untouched = save_experts(tmp_path / "theirs", kind, family, **options).to(device)
    engine, ids = load(tmp_path / "theirs", device), token_ids(2, 6, device)
    assert_same_model(engine, untouched)
    assert "in the experts of" in ds_ops.report(engine).weights
    assert not any(parameter.dim() == 3 for parameter in engine.parameters())
    assert_same_logits(engine(ids, output_hidden_states=True).logits, untouched(ids).logits)
    engine.save_pretrained(tmp_path / "ours")
    assert_same_state(load(tmp_path / "ours", device).module, engine.module)
    stems = [
        {name.rpartition(".")[0] for name in load_file(tmp_path / folder / "model.safetensors")}
        for folder in ("ours", "theirs")
    ]
    assert stems[0] == stems[1]


@each_checkpoint
def test_in_half_precision_each_format_runs_on_the_kernel_and_errs_as_little(device, tmp_path, kind, family, options):
    untouched = save_experts(tmp_path, kind, family, **options | EVERY_PICK[family]).to(device)
    engine, ids, before = load(tmp_path, device, torch.bfloat16), token_ids(2, 12, device), kernels.launches["mix"]
    exact = stepwise_logits(untouched, ids, [12])
    models = engine, with_weights_in(torch.bfloat16, untouched)
    ours, theirs = ((stepwise_logits(each, ids, [9, 2, 1]) - exact).abs() for each in models)
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 2 * theirs.mean()
    engine.generate(ids[:1], max_new_tokens=4)
    assert_ran_on_ds_ops(engine)
    assert [layer.mlp.graph_obstacle for layer in decoder_of(engine).layers] == [None, None]
    if device.type == "cuda":
        assert kernels.launches["mix"] > before and ds_ops.report(engine).loop.endswith("one CUDA graph a token")


@pytest.mark.parametrize(
    ("family", "weights", "is_joined"),
    [("mixtral", "fp8", False), ("glm4_moe", "int4", False), ("qwen2_moe", "int8", True), ("gpt_oss", "int4", True)],
)
def test_load_rounds_experts_as_quantize_does_and_reads_what_is_saved(device, tmp_path, family, weights, is_joined):
    model = random_model(family, moe_intermediate_size=64, hidden_size=128)
    model.save_pretrained(tmp_path / "plain", save_original_format=not is_joined)
    ds_ops.quantize(engine := inject(copy.deepcopy(model), device), weights=weights)
    engine.save_pretrained(tmp_path / "rounded")
    for loaded in (load(tmp_path / "plain", device, weights=weights), load(tmp_path / "rounded", device)):
        assert_same_state(loaded.module, engine.module)
    rounded = with_weights_of(engine, copy.deepcopy(model))
    assert_same_model(loaded, rounded)
    assert len({weight.group for weight in loaded.module.get_submodule(EXPERTS).quantized}) == 1
    for name in ("gate_up_proj", "down_proj"):
        ours, original = (each.get_parameter(f"{EXPERTS}.{name}") for each in (rounded, model))
        assert 0 < (ours - original).abs().max() <= original.abs().max() / 14


@pytest.mark.parametrize(("kind", "family"), [("mxfp4", "gpt_oss"), ("gptq v1", "mixtral")])
def test_they_serve_batches_and_drafts_and_survive_copies_and_casts(device, tmp_path, kind, family):
    untouched, prompt = save_experts(tmp_path, kind, family).to(device), random_prompt(9)
    engine, expected = inject(on_meta(untouched.config), device, checkpoint=str(tmp_path)), alone(untouched, prompt, 6)
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        assert batcher.generate([prompt], ds_ops.Sampling(max_new_tokens=6))[0].tokens == expected
    drafted = engine.generate(torch.tensor([prompt], device=device), max_new_tokens=6, assistant_model=untouched)
    assert drafted[0, 9:].tolist() == expected
    for twin in (copy.deepcopy(engine), pickle.loads(pickle.dumps(engine)), engine.double().float()):
        assert_same_model(twin, untouched)
    state = copy.deepcopy(engine.module.state_dict())
    for experts in quantized_experts(engine.module).values():
        experts.down_proj_codes.zero_()
    engine.module.load_state_dict(state)
    assert_same_model(engine, untouched)


@pytest.mark.parametrize(("kind", "family"), [("mxfp4", "gpt_oss"), ("awq", "mixtral")])
def test_no_plain_experts_are_made_on_the_way(tmp_path, monkeypatch, kind, family):
    save_experts(tmp_path, kind, family)
    sizes, put_layer = [], layers.put_layer

    def note(model, name, layer):
        sizes.extend(
            each.untyped_storage().nbytes() for each in model.get_submodule(name).parameters() if each.dim() == 3
        )
        put_layer(model, name, layer)

    monkeypatch.setattr(layers, "put_layer", note)
    load(tmp_path, CPU, torch.bfloat16)
    assert sizes == [2] * 4


def test_mxfp4_is_saved_as_it_was_published_and_keeps_an_fp8_cache(tmp_path):
    save_experts(tmp_path / "theirs", "mxfp4", "gpt_oss")
    load(tmp_path / "theirs", CPU).save_pretrained(tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    load(tmp_path / "ours", CPU, cache="fp8").save_pretrained(tmp_path / "cached")
    assert json.loads((tmp_path / "cached/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    assert "fp8" in ds_ops.report(load(tmp_path / "cached", CPU)).cache.lower()
    with pytest.raises(ValueError, match="mxfp4 already"):
        load(tmp_path / "ours", CPU, weights="int4")


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("mxfp4", "down_proj_scales", lambda old: old.index_fill(0, torch.tensor(5), 193), "holds 193"),
        ("mxfp4", "down_proj_blocks", lambda old: old[1:], "has the shape"),
        ("mxfp4", "gate_up_proj_scales", None, "is missing"),
        ("awq", "3.up_proj.scales", None, "is missing"),
        ("awq", "6.up_proj.scales", lambda _: torch.ones(1), "is no part of these 6 quantised experts"),
        ("fp8 tensor", "2.down_proj.weight", lambda old: old.float(), "is torch.float32"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, kind, name, change, message):
    save_experts(tmp_path, kind, "gpt_oss" if kind == "mxfp4" else "qwen3_moe")
    name = f"{EXPERTS}.{name}"
    edit_tensors(tmp_path, lambda all: all.update({name: change(all.get(name))}) if change else all.pop(name))
    with pytest.raises(ValueError, match=f"{name} {message}"):
        load(tmp_path, CPU)


def test_experts_in_activation_order_are_refused(tmp_path):
    save_experts(tmp_path, "gptq order")
    with pytest.raises(ValueError, match=r"experts\.0\.gate_proj has its inputs in activation order"):
        load(tmp_path, CPU)
