"""`install`, `uninstall`, and what `init_inference` accepts and refuses."""

import gc
import json
import weakref

import deepspeed
import pytest
import torch
from deepspeed.inference.engine import InferenceEngine
from transformers import AutoConfig, AutoModelForCausalLM

import ds_ops
from tests.models.twins import (
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)

CPU = torch.device("cpu")


@pytest.fixture
def installed():
    ds_ops.install()
    yield
    ds_ops.uninstall()


def assert_refused_and_unchanged(model, message, **settings):
    def state():
        weights = [(parameter.dtype, parameter.data_ptr()) for parameter in model.parameters()]
        return weights, [set(vars(module)) for module in model.modules()]

    before = state()
    with pytest.raises(ValueError, match=message):
        inject(model, CPU, **{"dtype": torch.bfloat16} | settings)
    assert state() == before


def test_one_uninstall_undoes_any_number_of_installs():
    stock = InferenceEngine.__init__
    ds_ops.install()
    ds_ops.install()
    assert InferenceEngine.__init__ is not stock
    ds_ops.uninstall()
    assert InferenceEngine.__init__ is stock
    ds_ops.uninstall()
    assert InferenceEngine.__init__ is stock


def test_without_the_flag_deepspeed_is_stock(installed):
    engine = deepspeed.init_inference(random_model("llama"), dtype=torch.float32, keep_module_on_host=True)
    assert type(engine) is InferenceEngine
    with pytest.raises(NotImplementedError, match="num_beams"):
        engine.generate(token_ids(1, 3, CPU), num_beams=2)
    with pytest.raises(ValueError, match=r"does not run on ds_ops: call ds_ops\.install"):
        ds_ops.report(engine)


def test_settings_come_from_a_json_file_under_their_aliases_too(installed, tmp_path):
    settings = {"kernel_inject": True, "dtype": "bf16", "max_tokens": 8, "keep_module_on_host": True}
    harmless = {"mp_size": 1, "replace_method": "auto", "moe": False}
    (tmp_path / "ds.json").write_text(json.dumps(settings | harmless))
    engine = deepspeed.init_inference(random_model("gpt2"), config=str(tmp_path / "ds.json"))
    assert isinstance(engine, InferenceEngine)
    assert (engine.module.dtype, engine.device) == (torch.bfloat16, CPU)
    assert_ran_on_ds_ops(engine)


def test_the_default_dtype_is_float16_on_any_machine(installed):
    engine = deepspeed.init_inference(random_model("gpt2"), replace_with_kernel_inject=True)
    assert engine.module.dtype == torch.float16
    assert engine.generate(token_ids(1, 3, engine.device), max_new_tokens=2).shape == (1, 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": torch.int8}, "dtype=torch.int8: use torch.float16"),
        ({"tensor_parallel": {"tp_size": 2}}, "tensor_parallel.tp_size=2: .* one device"),
        ({"mp_size": 2}, "tensor_parallel.tp_size=2"),
        ({"checkpoint": "weights.json"}, "checkpoint='weights.json': .* from_pretrained"),
        ({"enable_cuda_graph": True}, "enable_cuda_graph=True: leave it out"),
        ({"triangular_masking": False}, "triangular_masking=False"),
        ({"injection_policy": {torch.nn.Linear: "o_proj"}}, "injection_policy="),
        ({"quant": {"weight": {"num_bits": 4}}}, "quant.weight.num_bits=4"),
        ({"zero": {"stage": 3}}, "zero.stage="),
        ({"moe": {"ep_size": 2}}, "moe.ep_size=2"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(settings, message):
    assert_refused_and_unchanged(random_model("llama"), message, **settings)


def test_another_model_is_refused_by_name():
    config = AutoConfig.for_model("mamba", vocab_size=16, hidden_size=8, num_hidden_layers=1)
    assert_refused_and_unchanged(AutoModelForCausalLM.from_config(config), "model type 'mamba'.* Llama, GPT-2")
    assert_refused_and_unchanged(torch.nn.Linear(2, 2), "Linear .not a transformers model")


def test_a_model_with_something_that_the_decoder_lacks_is_refused_by_name():
    assert_refused_and_unchanged(random_model("gpt2", add_cross_attention=True), "add_cross_attention")
    assert_refused_and_unchanged(random_model("llama", is_causal=False), "is_causal")
    assert_refused_and_unchanged(random_model("llama").to("meta"), "meta device")
    hooked = random_model("llama")
    hooked.model.norm.register_forward_hook(lambda *_: None)
    assert_refused_and_unchanged(hooked, "norm has a forward hook")


def test_where_the_kernels_are_demanded_and_cannot_run_the_model_is_left_as_it_was(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    model = random_model("llama")
    with pytest.raises(RuntimeError, match="DS_OPS_BACKEND=cuda"):
        inject(model, CPU, torch.bfloat16)
    assert model.dtype == torch.float32


def test_a_model_injected_twice_serves_both_engines(device):
    first, untouched = twins("llama", device)
    second, ids = inject(first.module, device), token_ids(2, 6, device)
    for engine in (first, second):
        assert_same_logits(stepwise_logits(engine, ids, [5, 1]), stepwise_logits(untouched, ids, [6]))
        assert_ran_on_ds_ops(engine)


def test_injection_draws_no_random_numbers(device):
    model = random_model("gpt2")
    state = torch.get_rng_state()
    inject(model, device)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_deleted_engine_frees_its_weights(device):
    engine = inject(random_model("llama"), device)
    engine.generate(token_ids(1, 3, device), max_new_tokens=2)
    weights = weakref.ref(engine.module.model.layers[0].mlp.up_proj.weight.untyped_storage())
    assert weights() is not None
    del engine
    gc.collect()
    assert weights() is None
