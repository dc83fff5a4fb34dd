"""`ds_ops.load` and `checkpoint=` on quantised checkpoints, against the untouched model with the expanded weights."""

import copy
import re

import pytest
import torch
from deepspeed.inference.engine import InferenceEngine
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import ds_ops
from ds_ops.inject.tiers import fused_forward
from ds_ops.loading.quantized.layers import quantized_layers
from tests.inject.both_tiers import model_of
from tests.loading.quantized.checkpoints import KINDS, edit_config, edit_tensors, load, save_quantized
from tests.models.twins import (
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    with_weights_in,
)

CPU = torch.device("cpu")
LAYER = "model.layers.1.mlp.down_proj"


def assert_same_model(engine, untouched, tier="fused"):
    ids = token_ids(2, 12, engine.device)
    exact = stepwise_logits(with_weights_in(torch.float64, untouched).to(engine.device), ids, [12])
    assert_same_logits(stepwise_logits(engine, ids, [10, 1, 1]), exact.float())
    assert_ran_on_ds_ops(engine)
    assert ds_ops.report(engine).tier == tier


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_its_logits_and_is_saved_without_loss(device, tmp_path, kind):
    untouched = save_quantized(tmp_path / "theirs", kind)
    engine = load(tmp_path / "theirs", device)
    assert_same_model(engine, untouched)
    assert re.fullmatch(rf"{KINDS[kind][0].split()[0]} [^;]*, in 14 linear layers", ds_ops.report(engine).weights)

    engine.save_pretrained(tmp_path / "ours")
    again, ids = load(tmp_path / "ours", device), token_ids(1, 5, device)
    assert again.config.quantization_config["quant_method"] == "compressed-tensors"
    assert torch.equal(again(ids).logits, engine(ids).logits)
    assert ds_ops.report(again).weights == ds_ops.report(engine).weights


@pytest.mark.parametrize("kind", ["fp8 blocks", "compressed int8", "gptq order"])
def test_half_precision_is_as_accurate_as_the_expanded_model(device, tmp_path, kind):
    untouched, ids = save_quantized(tmp_path, kind).to(device), token_ids(2, 30, device)
    exact = stepwise_logits(with_weights_in(torch.float64, untouched), ids, [30])
    models = load(tmp_path, device, torch.bfloat16), with_weights_in(torch.bfloat16, untouched)
    ours, theirs = ((stepwise_logits(each, ids, [28, 1, 1]) - exact).abs().mean() for each in models)
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize(("family", "tier"), [("gpt2", "fused"), ("gpt_neox", "fused"), ("jais2", "attention")])
def test_other_families_load_on_either_tier(device, tmp_path, family, tier):
    untouched = save_quantized(tmp_path, "gptq v1", model_of(family), ("lm_head", "embed_out"))
    assert_same_model(load(tmp_path, device), untouched, tier)


def test_ignored_layers_stay_plain_and_a_head_may_be_quantised(device, tmp_path):
    plain = ("model.layers.0.self_attn.k_proj", LAYER)
    ignore = [plain[0], r"re:.*\.1\.mlp\.down"]
    untouched = save_quantized(tmp_path, "compressed fp8 channel", plain_layers=plain, ignore=ignore)
    engine, ids = load(tmp_path, device), token_ids(1, 4, device)
    assert quantized_layers(engine.module).keys() & {*plain, "lm_head"} == {"lm_head"}
    assert_same_model(engine, untouched)
    assert torch.equal(*(each.generate(ids, max_new_tokens=5) for each in (engine, untouched.to(device))))
    assert ds_ops.report(engine).loop.startswith("ds_ops")


def test_the_layers_of_one_input_share_their_order_after_a_move(device, tmp_path, monkeypatch):
    save_quantized(tmp_path, "gptq order")
    monkeypatch.delenv("DS_OPS_BACKEND")  # it is loaded on the CPU
    engine = load(tmp_path, CPU).to(device)
    q, k, v = fused_forward(engine.module).runner().decoder.layers[0].mixer_branch.input.projection.weights
    assert q.order is not None and q.order is k.order is v.order


@pytest.mark.parametrize(
    ("kind", "rounds"), [("fp8 blocks", True), ("compressed fp8 channel", True), ("compressed fp8 tensor", False)]
)
def test_tokens_may_be_rounded_only_if_the_checkpoint_asks_for_it(tmp_path, kind, rounds):
    save_quantized(tmp_path, kind)
    assert load(tmp_path, CPU).module.get_submodule(LAYER).quantized.rounds_tokens is rounds


def test_load_keeps_the_generation_config_and_installs_no_hook(tmp_path):
    save_quantized(tmp_path, "awq")
    GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    constructor = InferenceEngine.__init__
    engine = ds_ops.load(str(tmp_path), max_out_tokens=16)
    assert engine.generate(token_ids(1, 2, engine.device)).shape == (1, 5)
    assert (engine.name_or_path, engine.module.training) == (str(tmp_path), False)
    assert InferenceEngine.__init__ is constructor


def test_a_plain_checkpoint_loads_as_it_is(device, tmp_path):
    (untouched := random_model("llama")).save_pretrained(tmp_path)
    engine = load(tmp_path, device)
    assert_same_model(engine, untouched)
    assert ds_ops.report(engine).weights is None and "weights" not in str(ds_ops.report(engine))


@pytest.mark.parametrize("source", ["the model", "the folder"])
def test_checkpoint_fills_a_model_by_the_description_of(device, tmp_path, source):
    untouched = save_quantized(tmp_path, "awq")
    if source == "the model":
        model = on_meta(AutoConfig.from_pretrained(tmp_path))
        (tmp_path / "config.json").unlink()
    else:
        model = AutoModelForCausalLM.from_config(copy.deepcopy(untouched.config))
    assert_same_model(inject(model, device, checkpoint=str(tmp_path / "model.safetensors")), untouched)


def test_checkpoint_says_that_it_passes_over_a_damaged_config(tmp_path, caplog):
    untouched = save_quantized(tmp_path, "awq")
    model = on_meta(AutoConfig.from_pretrained(tmp_path))
    (tmp_path / "config.json").write_text("{")
    assert_same_model(inject(model, CPU, checkpoint=str(tmp_path)), untouched)
    assert "config.json is not valid JSON" in caplog.text


def _described(**changes):
    return lambda folder: edit_config(folder, lambda config: config["quantization_config"].update(changes))


def _weights_described(**changes):
    def change(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)

    return lambda folder: edit_config(folder, change)


def test_letter_case_does_not_matter_in_a_scheme(tmp_path):
    untouched = save_quantized(tmp_path, "compressed int4 order")
    _weights_described(type="INT", strategy="Group", actorder="GROUP")(tmp_path)
    assert_same_model(load(tmp_path, CPU), untouched)


def _changed(ending, change):
    name = f"{LAYER}.{ending}"
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def _without(ending):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYER}.{ending}"))


def _truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def _undescribed(folder):
    edit_config(folder, lambda config: config.pop("quantization_config"))


FAULTS = [
    ("awq", _described(quant_method="hqq"), "quant_method is 'hqq'"),
    ("awq", _described(version="gemv"), "version is 'gemv'"),
    ("awq", _described(group_size=32), r"qzeros has the shape"),
    ("gptq v1", _described(bits=3), "bits is 3"),
    ("gptq int8", _described(sym=False), "sym is False"),
    ("gptq int8", _described(checkpoint_format="gptq_v2"), "qzeros makes its 8-bit weights asymmetric"),
    ("gptq channel", _described(checkpoint_format="gptq_v2"), "off by one.*checkpoint_format to 'gptq' "),
    ("gptq channel", _changed("qzeros", lambda words: ~words), "off by one.*checkpoint_format to 'gptq_v2'"),
    ("compressed int8", _weights_described(symmetric=False), "weights.symmetric is False"),
    ("compressed fp8 channel", _weights_described(num_bits=4), "weights.num_bits is 4"),
    ("compressed int4", _described(format="marlin-24"), "format is 'marlin-24'"),
    ("compressed int4", _described(ignore=["lm_head", LAYER]), f"{LAYER} is quantised, though"),
    ("compressed int4", _described(ignore=["re:("]), "ignore has 're:"),
    ("fp8 blocks", _without("weight_scale_inv"), f"{LAYER}.weight_scale_inv is missing"),
    ("compressed int8", _without("weight_scale"), f"{LAYER}.weight_scale is missing"),
    ("compressed int4 zeros", _without("weight_zero_point"), f"{LAYER}.weight_zero_point is missing"),
    ("gptq order", _without("g_idx"), f"{LAYER}.g_idx is missing"),
    ("gptq order", _changed("g_idx", lambda groups: groups + 1), f"{LAYER}.g_idx names a group outside 0 to 4"),
    ("fp8 blocks", _changed("weight_scale_inv", lambda x: x.t().contiguous()), r"has the shape \[3, 2\], not \[2, 3\]"),
    ("awq", _changed("scales", lambda scales: scales / 0), f"{LAYER}.scales holds NaN or infinity"),
    ("fp8 tensor", _changed("weight", lambda codes: codes.float()), f"{LAYER}.weight is torch.float32"),
    ("awq", _changed("outliers", lambda _: torch.ones(3)), f"{LAYER}.outliers is no part of this layer"),
    ("awq", _truncate, "model.safetensors cannot be read"),
]


@pytest.mark.parametrize(("kind", "spoil", "message"), FAULTS, ids=[message[-32:] for *_, message in FAULTS])
def test_a_fault_is_refused_by_name_and_changes_nothing(tmp_path, kind, spoil, message):
    model = save_quantized(tmp_path, kind)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, CPU)
    before, config = dict(model.named_parameters()), model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        inject(model, CPU, torch.bfloat16, checkpoint=str(tmp_path))
    assert [(name, id(each), each.dtype) for name, each in model.named_parameters()] == [
        (name, id(each), torch.float32) for name, each in before.items()
    ]
    assert model.config.to_dict() == config


@pytest.mark.parametrize("kind", ["fp8 tensor", "awq"])
def test_codes_without_a_description_are_not_taken_for_weights(tmp_path, kind):
    model = save_quantized(tmp_path, kind)
    _undescribed(tmp_path)
    for attempt in (lambda: load(tmp_path, CPU), lambda: inject(model, CPU, checkpoint=str(tmp_path))):
        with pytest.raises(ValueError, match="is quantised, and no quantization_config says how"):
            attempt()


def test_a_truncated_plain_file_is_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    _truncate(tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        load(tmp_path, CPU)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "fp4"}, "weights is 'fp4'"),
        ({"weights": "fp8"}, "its weights are int4 already"),
        ({"weights": "int4", "dtype": torch.int8}, "dtype=torch.int8 means int8 weights"),
        ({"checkpoint": "other"}, "leave out checkpoint"),
        ({"kernel_inject": False}, "load always injects"),
        ({"use_triton": True}, "use_triton"),
        ({"config": {"checkpoint": "other"}}, "leave out checkpoint"),
        ({"config": {"dtype": "fp16"}, "dtype": "bf16"}, "dtype is 'bf16', and 'fp16' in config"),
        ({"config": GenerationConfig()}, "config is a GenerationConfig"),
    ],
)
def test_a_setting_that_load_cannot_honour_is_refused(tmp_path, settings, message):
    save_quantized(tmp_path, "awq")
    with pytest.raises(ValueError, match=message):
        ds_ops.load(tmp_path, **settings)


def test_load_takes_settings_from_a_config_file(tmp_path):
    save_quantized(tmp_path, "awq")
    (file := tmp_path / "settings.json").write_text('{"dtype": "bf16",\r\n"max_tokens": 77}', encoding="utf-8-sig")
    engine = ds_ops.load(tmp_path, config=file, keep_module_on_host=True)
    assert (engine.dtype, engine._config.max_out_tokens) == (torch.bfloat16, 77)
