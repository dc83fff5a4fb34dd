"""Each field of DeepSpeed's inference config is honoured, has no effect, or is refused by name."""

import copy
import functools
import json
import re

import deepspeed
import pytest
import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig
from pydantic import BaseModel

from ds_ops.inject.settings import check_settings
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, inject, random_model, token_ids

CPU = torch.device("cpu")

# Each field with a value that is not its default.
HONOURED = {
    "replace_with_kernel_inject": True,
    "dtype": torch.bfloat16,
    "keep_module_on_host": True,
    "max_out_tokens": 8,
    "min_out_tokens": 4,
    "checkpoint": "weights.json",
    "base_dir": "weights",
    "enable_cuda_graph": True,
}
SEVERAL_RANKS = {
    "mp_size",
    "mpu",
    *(f"tensor_parallel.{name}" for name in ("tp_size", "tp_group", "mpu")),
}  # tests/parallel
WITHOUT_EFFECT = {
    "return_tuple": False,
    "set_empty_params": True,
    "transposed_mode": True,
    "replace_method": "dict",
    "triton_autotune": True,
    "tensor_parallel.enabled": False,
    "tensor_parallel.tp_grain_size": 8,
    "moe.enabled": False,
    "quant.enabled": False,
    "quant.activation.enabled": False,
    "quant.weight.enabled": False,
    "quant.qkv.enabled": False,
}
# The fields that are refused, or the groups whose other fields are, with words of the cure.
REFUSED = {
    "use_triton": "its own CUDA kernels",
    "zero": "deepspeed.initialize",
    "triangular_masking": "the model itself decides",
    "moe": "its own experts",
    "quant": "call ds_ops.quantize",
    "save_mp_checkpoint_path": "save_pretrained",
    "checkpoint_config": "pass checkpoint=",
    "training_mp_size": "merge them",
    "injection_policy": "excludes kernel injection",
    "injection_policy_tuple": "excludes kernel injection",
    "config": "reads model.config",
}
DEPRECATED = {
    "ep_size": 2,
    "ep_group": "a group",
    "ep_mp_group": "a group",
    "moe_experts": [4],
    "moe_type": "residual",
}


def fields_of(config, prefix=""):
    for name in type(config).model_fields:
        value = getattr(config, name)
        yield from fields_of(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]


FIELDS = list(fields_of(DeepSpeedInferenceConfig()))
REFUSED_FIELDS = [name for name in FIELDS if name not in {*HONOURED, *SEVERAL_RANKS, *WITHOUT_EFFECT, *DEPRECATED}]


def nested(settings):
    """Dotted names as the dicts within dicts that `init_inference` takes."""
    result = {}
    for name, value in settings.items():
        *groups, field = name.split(".")
        functools.reduce(lambda group, key: group.setdefault(key, {}), groups, result)[field] = value
    return result


@pytest.fixture(params=["keywords", "dict", "JSON file"])
def init_inference(request, installed, tmp_path):
    def call(model, settings):
        if request.param == "keywords":
            return deepspeed.init_inference(model, **settings)
        (tmp_path / "ds.json").write_text(json.dumps(settings))
        return deepspeed.init_inference(model, dict(settings) if request.param == "dict" else str(tmp_path / "ds.json"))

    return call


def test_the_tables_above_hold_deepspeeds_fields_and_no_others():
    assert set(HONOURED | WITHOUT_EFFECT | DEPRECATED) <= set(FIELDS)
    assert {name.partition(".")[0] for name in REFUSED_FIELDS} == set(REFUSED)


@pytest.mark.parametrize("name", REFUSED_FIELDS)
def test_a_refused_field_is_named_with_its_cure(name):
    config = DeepSpeedInferenceConfig()
    *groups, field = name.split(".")
    vars(functools.reduce(getattr, groups, config))[field] = "changed"  # past validation, so one value suits all
    with pytest.raises(ValueError, match=f"{name}='changed'.*: .*{REFUSED[name.partition('.')[0]]}"):
        check_settings(config)


@pytest.mark.parametrize("name", DEPRECATED)
def test_a_deprecated_field_is_refused_under_its_own_name_too(name):
    with pytest.raises(ValueError, match=rf"{re.escape(repr(DEPRECATED[name]))} \(also spelled .*\b{name}\)"):
        check_settings(DeepSpeedInferenceConfig(**{name: DEPRECATED[name]}))


def test_a_field_that_a_later_deepspeed_adds_is_refused(monkeypatch):
    class Later(DeepSpeedInferenceConfig):
        novelty: int = 0

    monkeypatch.setattr("ds_ops.inject.settings.DeepSpeedInferenceConfig", Later)
    check_settings(Later(**nested(HONOURED | WITHOUT_EFFECT)))
    with pytest.raises(ValueError, match="novelty=1: ds_ops does not know this setting"):
        check_settings(Later(novelty=1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": {"tp_size": 2}}, "cannot split this .* over 2 ranks"),
        ({"tensor_parallel": {"tp_size": 2, "enabled": False}}, "enabled=False and tp_size=2"),
        ({"mp_size": 0}, "tp_size=0: it must be at least 1"),
        ({"tm": False}, r"triangular_masking=False \(also spelled tm\)"),
        ({"quant": {"weight": {"num_bits": 4}}}, "quant.weight.num_bits=4"),
        ({"zero": {"stage": 3}}, "zero.stage="),
        ({"zero": {"offload_param": {"device": "cpu"}}}, "zero.offload_param="),
        ({"args": {"hidden_size": 8}}, "also spelled args"),
        ({"ckpt_config": {"checkpoint_dir": "weights"}}, "checkpoint_config.checkpoint_dir='weights'"),
        ({"max_new_tokens": 8}, "max_new_tokens"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_refusal_leaves_the_model_as_it_was(init_inference, settings, message):
    model = random_model("llama")
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        init_inference(model, {"kernel_inject": True, "dtype": "bf16"} | settings)
    assert (model.dtype, model.device) == (torch.float32, CPU)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
def test_a_dtype_without_kernels_is_refused_with_those_that_have_them(dtype):
    model = random_model("llama")
    with pytest.raises(ValueError, match=f"dtype={dtype}: use torch.float16, bfloat16, float32 or int8"):
        inject(model, CPU, dtype)
    assert (model.dtype, model.device) == (torch.float32, CPU)


def test_settings_are_honoured_under_their_aliases(init_inference):
    settings = {"kernel_inject": True, "dtype": "bf16", "max_tokens": 4, "min_tokens": 2, "keep_module_on_host": True}
    engine = init_inference(random_model("gpt2"), settings)
    assert (engine.module.dtype, engine.device) == (torch.bfloat16, CPU)
    assert engine.generate(token_ids(1, 6, CPU), max_new_tokens=2).shape == (1, 8)
    assert_ran_on_ds_ops(engine)


def test_the_default_dtype_is_float16_on_any_machine(init_inference):
    engine = init_inference(random_model("gpt2"), {"replace_with_kernel_inject": True})
    assert engine.module.dtype == torch.float16
    assert engine.generate(token_ids(1, 3, engine.device), max_new_tokens=2).shape == (1, 5)


@pytest.mark.parametrize(
    "settings",
    [
        nested(WITHOUT_EFFECT),
        {"mp_size": 1, "replace_method": "auto", "base_dir": "weights", "checkpoint": None, "moe": False},
        {"tensor_parallel": {"tp_size": 1}, "save_mp_checkpoint_path": None, "injection_policy": None, "mpu": None},
        {"ep_size": 1, "moe_experts": [1], "moe_type": "standard", "training_mp_size": 1, "args": None},
        {"enable_cuda_graph": False, "use_triton": False, "triangular_masking": True, "zero": {"stage": 0}},
    ],
    ids=lambda settings: next(iter(settings)),
)
@torch.no_grad()
def test_settings_that_ask_for_nothing_are_accepted_and_change_no_answer(device, settings):
    model, ids = random_model("llama"), token_ids(2, 5, device)
    engine = inject(copy.deepcopy(model), device, **settings)
    assert_same_logits(engine(ids).logits, model.to(device)(ids).logits)
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_enable_cuda_graph_serves_any_shapes_on_the_fused_tier_and_is_refused_on_the_other(device):
    engine, untouched = inject(random_model("llama"), device, enable_cuda_graph=True), random_model("llama").to(device)
    for ids in (token_ids(1, 4, device), token_ids(2, 7, device)):
        assert_same_logits(engine(ids).logits, untouched(ids).logits)
    with pytest.raises(ValueError, match=r"enable_cuda_graph=True: leave it out\. Only the fused tier .*is_causal"):
        inject(random_model("llama", is_causal=False), device, enable_cuda_graph=True)
