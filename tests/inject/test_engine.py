"""`install`, `uninstall`, and what `init_inference` accepts and refuses."""

import functools

import deepspeed
import pytest
import torch
from deepspeed.inference.engine import InferenceEngine
from transformers import AttentionInterface
from transformers.models.falcon import modeling_falcon
from transformers.models.olmo import modeling_olmo

import ds_ops
from scripts.small_models import small_model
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


def assert_refused_and_unchanged(model, message, **settings):
    def state():
        weights = [(parameter.dtype, parameter.data_ptr()) for parameter in model.parameters()]
        configs = [
            (id(part.config), part.config._attn_implementation) for part in model.modules() if hasattr(part, "config")
        ]
        return weights, configs, [set(vars(module)) for module in model.modules()]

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


@pytest.mark.parametrize(
    ("model_type", "why"),
    [("mamba", "do not call the attention interface"), ("mpt", "do not call")],
)
def test_a_model_that_fits_neither_tier_is_refused_by_name(model_type, why):
    model = small_model(model_type)
    assert_refused_and_unchanged(model, f"{type(model).__name__}.*'{model_type}' is not a fused family.*{why}")


def test_falcon_with_alibi_is_served_or_refused_with_the_release_that_serves_it():
    model = small_model("falcon", alibi=True)
    if hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
        assert ds_ops.report(inject(model, CPU)).tier == "attention"
    else:
        assert_refused_and_unchanged(model, r"FalconForCausalLM.*upgrade to transformers 5\.27")


def test_an_unknown_part_is_refused_in_a_family_that_has_no_attention_interface():
    model = random_model("bloom")
    model.transformer.ln_f.register_forward_hook(lambda *_: None)
    assert_refused_and_unchanged(model, "ln_f has a forward hook: remove it.*do not call the attention interface")


@pytest.mark.parametrize("model_type", ["llama", "olmo"])
def test_a_custom_attention_is_refused(monkeypatch, model_type):
    monkeypatch.setitem(AttentionInterface._global_mapping, "custom", lambda *_, **__: None)
    assert_refused_and_unchanged(small_model(model_type, "custom"), "attn_implementation is 'custom'.*'sdpa'")


def test_a_patched_eager_attention_is_refused(monkeypatch):
    @functools.wraps(modeling_olmo.eager_attention_forward)
    def eager_attention_forward(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(modeling_olmo, "eager_attention_forward", eager_attention_forward)
    assert_refused_and_unchanged(small_model("olmo", "eager"), "eager attention of OlmoAttention is not transformers'")


def test_what_is_not_one_transformers_model_is_refused():
    assert_refused_and_unchanged(torch.nn.Linear(2, 2), "Linear .not a transformers model")
    pair = torch.nn.ModuleList([random_model("llama"), random_model("gpt2")])
    assert_refused_and_unchanged(pair, "ModuleList .it holds 2 transformers models")


def test_a_quantised_model_is_not_cast():
    model = random_model("llama")
    model.is_quantized = True
    assert_refused_and_unchanged(model, "because it is quantised: pass dtype=torch.float32")
    assert inject(model, CPU, torch.float32).dtype == torch.float32


@pytest.mark.parametrize("model_type", ["llama", "olmo"])
def test_where_the_kernels_are_demanded_and_cannot_run_the_model_is_left_as_it_was(monkeypatch, model_type):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    model = small_model(model_type)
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
    inject(model, device, torch.bfloat16)
    assert torch.equal(torch.get_rng_state(), state)
