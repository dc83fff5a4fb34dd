"""An injected model under PEFT, accelerate, a quantiser and transformers' Trainer."""

import copy
import json
import os
from unittest import mock

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Trainer, TrainingArguments
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import ds_ops
from tests.inject.both_tiers import assert_same_result, model_of, twins_of
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, inject, token_ids

on_both_tiers = pytest.mark.parametrize("family", ["llama", "jais2"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")


def save_adapter(model, config, folder):
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(folder)
    return str(folder)


def logits(model):
    return model(token_ids(2, 6, model.device)).logits


def tokens(model):
    return model.generate(input_ids=token_ids(2, 6, model.device), max_new_tokens=5).tolist()


def load_adapter(model, folder):
    model.load_adapter(folder)
    return model


def injected_adapter(model, _):
    torch.manual_seed(0)
    peft.inject_adapter_in_model(lora(), model)
    return model


def fresh_adapter(model, _):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora())


WAYS = {
    "PeftModel": peft.PeftModel.from_pretrained,
    "PeftMixedModel": peft.PeftMixedModel.from_pretrained,
    "get_peft_model": fresh_adapter,
    "load_adapter": load_adapter,
    "inject_adapter_in_model": injected_adapter,
}


@on_both_tiers
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_adapter_that_is_given_to_an_engine_is_applied(device, tmp_path, family, way):
    engine, untouched = twins_of(family, device)
    folder, base = save_adapter(untouched, lora(), tmp_path), logits(engine)
    ours, theirs = way(engine, folder), way(untouched, folder)
    assert (logits(theirs) - base).abs().max() > 0.01
    assert_same_logits(logits(ours), logits(theirs))
    assert tokens(ours) == tokens(theirs)
    assert_ran_on_ds_ops(engine)


def test_an_adapters_weights_are_refused_for_an_engine_and_taken_by_its_module(device, tmp_path):
    engine, untouched = twins_of("llama", device)
    weights = peft.load_peft_weights(save_adapter(untouched, lora(), tmp_path))
    peft.inject_adapter_in_model(lora(), engine)
    with pytest.raises(ValueError, match=r"engine\.module"):
        peft.set_peft_model_state_dict(engine, weights)
    peft.set_peft_model_state_dict(engine.module, weights)
    assert_same_logits(logits(engine), logits(peft.PeftModel.from_pretrained(untouched, tmp_path)))


def test_an_adapter_that_was_made_on_an_engine_loads_into_the_untouched_model(device, tmp_path):
    engine, untouched = twins_of("llama", device)
    adapted = peft.get_peft_model(engine, lora())
    adapted.save_pretrained(tmp_path)
    assert_same_logits(logits(adapted), logits(peft.PeftModel.from_pretrained(untouched, tmp_path)))


@on_both_tiers
def test_a_learned_prompt_that_is_given_to_an_engine_is_applied_and_leaves_no_patch(device, tmp_path, family):
    engine, untouched = twins_of(family, device)
    folder = save_adapter(untouched, peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"), tmp_path)
    ours, theirs = (peft.PeftModel.from_pretrained(model, folder) for model in (engine, untouched))
    assert tokens(ours) == tokens(theirs) != tokens(untouched)
    assert tokens(engine) == tokens(untouched)
    assert family == "jais2" or ds_ops.report(engine).loop.startswith("ds_ops")


def merge_each_wrapper(model):
    for name, wrapper in list(model.named_modules()):
        if hasattr(wrapper, "base_layer"):
            wrapper.merge()
            model.set_submodule(name, wrapper.base_layer)


STATES = {
    "active": lambda _: None,
    "merged": lambda adapted: adapted.merge_adapter(),
    "deleted": lambda adapted: adapted.delete_adapter("default"),
}


@pytest.mark.filterwarnings("ignore:.*(merged|deleted)")
@pytest.mark.parametrize("change", STATES.values(), ids=STATES)
@pytest.mark.parametrize("cure", ["merge_and_unload()", "base_layer"])
def test_the_cure_that_is_named_for_pefts_wrappers_fuses_the_model(device, change, cure):
    engine, _ = twins_of("llama", device)
    adapted = peft.get_peft_model(
        engine.module, peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], init_lora_weights=False)
    )
    change(adapted)
    expected, report = logits(engine), ds_ops.report(engine)
    assert report.tier == "attention" and cure in report.reason and "after its adapter is merged or" in report.reason
    if cure == "base_layer":
        merge_each_wrapper(engine.module)
    else:
        adapted.merge_and_unload()
    assert_same_logits(logits(engine), expected)
    assert ds_ops.report(engine).tier == "fused"


def test_a_quantised_model_is_named_as_such_and_is_fused_once_it_is_loaded_dequantised(device, tmp_path):
    model, quantization = model_of("llama", hidden_size=128, intermediate_size=128), FineGrainedFP8Config()
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.ones([size // 128 for size in weights[name].shape])
    save_file(weights, tmp_path / "model.safetensors")
    config = model.config.to_diff_dict() | {"quantization_config": quantization.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))

    # As transformers loads the checkpoint on a GPU that has FP8.
    model.config.quantization_config, model.is_quantized = quantization, True
    quantised = replace_with_fp8_linear(model, ["lm_head"], quantization).to_empty(device="cpu")
    reason = ds_ops.report(inject(quantised, device)).reason
    assert "the model is quantised" in reason and "dequantize=True" in reason and "adapter" not in reason
    assert "ds_ops.load" in reason and ds_ops.report(ds_ops.load(tmp_path)).tier == "fused"

    plain = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert ds_ops.report(inject(plain, device)).tier == "fused"


def hook_and_unhook(model):
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    remove_hook_from_module(model, recurse=True)
    assert all("forward" in vars(module) for module in model.modules())
    return model


@pytest.mark.parametrize("family", ["bloom", "gpt_neo", "llama", "jais2"])
@pytest.mark.parametrize("when", ["before injection", "after injection"])
def test_hooks_that_accelerate_has_removed_leave_no_obstacle(device, family, when):
    untouched = model_of(family).to(device)
    if when == "before injection":
        engine = inject(hook_and_unhook(copy.deepcopy(untouched)), device, enable_cuda_graph=family != "jais2")
    else:
        engine = inject(copy.deepcopy(untouched), device)
        hook_and_unhook(engine.module)
    assert tokens(engine) == tokens(untouched)
    assert_ran_on_ds_ops(engine)
    assert family == "jais2" or ds_ops.report(engine).loop.startswith("ds_ops")


def test_a_drafter_whose_hooks_were_removed_drafts_in_our_loop(device):
    engine, untouched = twins_of("llama", device)
    drafter, ids = hook_and_unhook(model_of("llama", seed=1).to(device)), token_ids(1, 6, device)
    expected = untouched.generate(ids, max_new_tokens=5)
    assert torch.equal(engine.generate(ids, max_new_tokens=5, assistant_model=drafter), expected)
    assert ds_ops.report(engine).loop.startswith("ds_ops")


def test_the_forward_of_another_module_of_the_same_class_is_a_patch(device):
    engine, untouched = twins_of("llama", device)
    for model in (engine.module, untouched):
        first, second = model.model.layers
        first.mlp.forward = second.mlp.forward
    assert_same_logits(logits(engine), logits(untouched))
    assert "layers.0.mlp.forward was replaced" in ds_ops.report(engine).reason


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@mock.patch.dict(os.environ)  # a Trainer leaves its settings there
def test_a_trainer_evaluates_on_the_fused_tier(device, tmp_path, family):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(4, 6, "cpu")]
    arguments = TrainingArguments(tmp_path, use_cpu=device.type == "cpu", report_to=[], disable_tqdm=True)
    engine, untouched = twins_of(family, device)
    ours, theirs = (Trainer(model, arguments).evaluate(rows)["eval_loss"] for model in (engine.module, untouched))
    assert_same_logits(ours, theirs)
    assert_ran_on_ds_ops(engine)


def test_arguments_that_a_base_model_ignores_keep_a_call_fused(device):
    ids = token_ids(2, 6, device)
    for_the_loss = {"labels": ids, "shift_labels": ids.flip(1).clone(), "ignore_index": 7, "num_items_in_batch": 5}
    for_others = {"seq_idx": ids % 2, "output_router_logits": True, "cache_position": torch.arange(3, 9, device=device)}
    assert_same_result(*twins_of("llama", device), lambda model: model(ids, **for_the_loss, **for_others).loss)
