"""The parameters stay the model's own: ds_ops reads them where they lie, and follows every change."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

import ds_ops
from ds_ops.loading.precision import cast
from tests.models.twins import (
    FAMILIES,
    WITH_CHAINS_ONLY,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)
from tests.runtime.test_speculation import akin


def assert_same_model(engine, untouched):
    ids = token_ids(2, 7, untouched.device)
    assert_same_logits(stepwise_logits(engine, ids, [6, 1]), stepwise_logits(untouched, ids, [7]))


def places(model):
    return [(id(each), each.untyped_storage()._cdata, each.data_ptr(), each.stride()) for each in model.parameters()]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_keeps_its_object_storage_and_strides_in_a_target_and_in_a_drafter(device, family):
    families = family, "llama" if family in WITH_CHAINS_ONLY else family
    model, drafter = (random_model(each, seed).to(device, torch.bfloat16) for seed, each in enumerate(families))
    for each in (model, drafter):
        cast(each, each, torch.bfloat16)  # GLM-4.5's routers go back to float32, as from_pretrained has them
    before = places(model), places(drafter)
    engine = inject(model, device, torch.bfloat16)
    engine.generate(token_ids(1, 5, device), max_new_tokens=4, assistant_model=drafter)
    assert ds_ops.report(engine).loop.startswith("ds_ops, with")
    assert (places(model), places(drafter)) == before


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_every_saver_stores_every_weight(device, family, tmp_path):
    engine, untouched = twins(family, device)
    assert_same_model(engine, untouched)
    Accelerator(cpu=True).save_model(engine.module, tmp_path)
    safetensors.torch.save_model(engine.module, tmp_path / "by_model.safetensors")
    safetensors.torch.save_file(engine.module.state_dict(), tmp_path / "by_file.safetensors")
    for name in ("model", "by_model", "by_file"):
        saved = safetensors.torch.load_file(tmp_path / f"{name}.safetensors", str(device))
        torch.testing.assert_close(saved, dict(untouched.state_dict()), rtol=0, atol=0)
    assert torch.equal(*(torch.nn.utils.parameters_to_vector(each.parameters()) for each in (engine, untouched)))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_weights_that_are_shared_with_another_model_go_on_following_it(device, family):
    engine, policy = twins(family, device)
    engine.module.load_state_dict(policy.state_dict(), assign=True)
    assert_same_model(engine, policy)
    policy.load_state_dict(random_model(family, seed=1).state_dict())
    assert_same_model(engine, policy)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_all_weights_train_when_they_lie_in_one_flat_buffer_and_generate_runs_between_steps(device, family):
    """As DeepSpeed's optimisers hold them: they update the buffer, and never look at the parameters again."""
    models, ids = twins(family, device), token_ids(2, 6, device)
    for model in models:
        flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.nn.utils.vector_to_parameters(flat, model.parameters())
        for _ in range(2):
            model.generate(ids, max_new_tokens=3)
            gradients = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
            flat -= 0.01 * torch.cat([gradient.flatten() for gradient in gradients])
    assert_same_logits(*(list(model.parameters()) for model in models))
    assert torch.equal(*(model.generate(ids, max_new_tokens=5) for model in models))


def test_layers_may_differ_in_their_heads_and_share_parameters(device):
    untouched = random_model("llama", num_hidden_layers=3)
    first, second, third = untouched.model.layers
    second.self_attn = random_model("llama", 1, num_attention_heads=3, num_key_value_heads=1).model.layers[1].self_attn
    second.self_attn.config = untouched.config
    third.mlp.up_proj.weight = first.mlp.gate_proj.weight
    engine, ids = inject(copy.deepcopy(untouched), device, max_out_tokens=4), token_ids(2, 5, device)
    expected = untouched.to(device).generate(ids, max_new_tokens=20)
    assert torch.equal(engine.generate(ids, max_new_tokens=20), expected)
    assert torch.equal(engine.generate(ids, max_new_tokens=20, assistant_model=akin(untouched), cape=True), expected)
    assert_same_model(engine, untouched)
    assert_ran_on_ds_ops(engine)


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


def test_weights_read_under_inference_mode_can_still_be_trained(device):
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
