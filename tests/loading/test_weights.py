"""Fused weights are stored once, and stay the model's own."""

import copy
import io
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models.twins import (
    FAMILIES,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)


def assert_same_model(engine, untouched):
    ids = token_ids(2, 7, untouched.device)
    assert_same_logits(stepwise_logits(engine, ids, [6, 1]), stepwise_logits(untouched, ids, [7]))


def test_projections_of_one_input_share_one_storage_with_nothing_to_spare(device):
    engine, untouched = twins("llama", device, attention_bias=True)
    layer = engine.module.model.layers[0]
    for first, *others in (
        [layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight, layer.self_attn.v_proj.weight],
        [layer.self_attn.q_proj.bias, layer.self_attn.k_proj.bias, layer.self_attn.v_proj.bias],
        [layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight],
    ):
        assert {other.untyped_storage().data_ptr() for other in others} == {first.data_ptr()}
        assert first.untyped_storage().nbytes() == sum(weight.nbytes for weight in [first, *others])
    torch.testing.assert_close(engine.module.state_dict(), untouched.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_are_saved_untouched_and_those_loaded_later_are_used(device, family, tmp_path):
    model = random_model(family, tie_word_embeddings=True).to(device)
    weights, ids = copy.deepcopy(model.state_dict()), token_ids(2, 7, device)
    expected = stepwise_logits(model, ids, [7])
    engine = inject(model, device)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(reloaded.state_dict(), weights, rtol=0, atol=0)

    other = random_model(family, seed=1, tie_word_embeddings=True).to(device)
    model.load_state_dict(other.state_dict())
    assert_same_model(engine, other)
    model.load_state_dict(weights, assign=True)
    assert_same_logits(stepwise_logits(engine, ids, [6, 1]), expected)
    assert_ran_on_ds_ops(engine)


def test_a_weight_given_new_data_and_resized_embeddings_are_used(device):
    engine, untouched = twins("llama", device)
    for model in (engine.module, untouched):
        weight = model.model.layers[1].self_attn.k_proj.weight
        weight.data = weight.data * 2
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_same_model(engine, untouched)
    assert_ran_on_ds_ops(engine)


def test_weights_that_are_cut_short_where_they_lie_are_used(device):
    engine, untouched = twins("llama", device)
    for model in (engine.module, untouched):
        mlp = model.model.layers[0].mlp
        for weight, axis in ((mlp.gate_proj.weight, 0), (mlp.up_proj.weight, 0), (mlp.down_proj.weight, 1)):
            weight.data = weight.data.narrow(axis, 0, 40)
    assert_same_model(engine, untouched)
    assert_ran_on_ds_ops(engine)


def test_a_cast_after_injection_frees_the_old_weights_and_is_followed(device):
    engine, untouched = twins("llama", device)
    old = weakref.ref(engine.module.model.layers[0].mlp.up_proj.weight.untyped_storage())
    assert old() is not None
    engine.bfloat16()
    assert old() is None
    engine.float()
    for parameter in untouched.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_same_model(engine, untouched)
    assert_ran_on_ds_ops(engine)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_of_an_injected_model_runs_on_its_own_weights(device, duplicate):
    engine, untouched = twins("llama", device)
    twin = duplicate(engine.module)
    for parameter in engine.parameters():
        parameter.data.zero_()
    assert_same_model(twin, untouched)


def test_weights_fused_under_inference_mode_can_still_be_trained(device):
    engine, _ = twins("llama", device)
    engine.double().float()
    with torch.inference_mode():
        engine(token_ids(1, 4, device))
    engine(token_ids(1, 4, device)).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in engine.parameters())


def test_a_model_made_under_inference_mode_is_injected(device):
    with torch.inference_mode():
        engine = inject(random_model("llama"), device)
    assert_same_model(engine, random_model("llama").to(device))
    assert_ran_on_ds_ops(engine)
