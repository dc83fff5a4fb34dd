"""`ds_ops.quantize`, `load(weights=)` and `dtype=torch.int8`, and what a quantised engine can then do."""

import copy
import gc
import itertools
import pickle
import weakref
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_ops
from ds_ops.loading.quantized.layers import quantized_layers
from tests.batching.oracle import alone, random_prompt
from tests.inject.both_tiers import model_of, twins_of
from tests.loading.quantized.checkpoints import edit_tensors, load, with_weights_of
from tests.loading.quantized.test_reading import CPU, LAYER, assert_same_model, on_meta
from tests.models.twins import EVERY_FAMILY, assert_same_logits, inject, random_model, token_ids

FORMATS = ["fp8", "int8", "int4"]


def quantized_twins(weights, device, family="llama", **options):
    engine, untouched = twins_of(family, device, **options)
    ds_ops.quantize(engine, weights=weights)
    return engine, with_weights_of(engine, untouched)


def assert_same_state(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].double(), theirs[name].double()) for name in ours)


@pytest.mark.parametrize("weights", FORMATS)
def test_a_weight_moves_by_at_most_half_a_step(device, weights):
    model = random_model("llama", intermediate_size=256)
    original = model.get_submodule(LAYER).weight.data
    original[0], original[1], original[2] = 0, original[1].abs(), original[2] * 1e-20
    engine = inject(copy.deepcopy(model), device)
    ds_ops.quantize(engine, weights=weights)
    error = (engine.module.get_submodule(LAYER).weight.clone().cpu().double() - original).abs()
    if weights == "int4":
        groups = original.double().unflatten(1, (2, 128))
        step = ((groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)) / 15).repeat_interleave(128, 1)
    else:
        largest = original.double().abs().amax(1, keepdim=True)
        step = largest / 127 if weights == "int8" else torch.maximum(original.abs() / 8, largest / 448 / 512)
    assert (error <= step / 2 * (1 + 2**-7)).all()  # a scale is rounded up to a bfloat16


@pytest.mark.parametrize(("family", "weights"), list(zip([*EVERY_FAMILY, "jais2"], itertools.cycle(FORMATS))))
def test_a_quantised_engine_computes_with_its_rounded_weights(device, family, weights):
    engine, untouched = quantized_twins(weights, device, family)
    assert_same_model(engine, untouched, "fused" if family in EVERY_FAMILY else "attention")
    assert f"weights: {weights} " in str(ds_ops.report(engine))
    assert type(engine.get_output_embeddings()) is torch.nn.Linear


def test_the_experts_of_another_family_stay_plain_with_a_warning(device, caplog):
    engine, untouched = quantized_twins("int8", device, "phimoe")
    assert "experts" in caplog.text and all("self_attn" in name for name in quantized_layers(engine.module))
    ids = token_ids(1, 6, device)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)


def test_the_plain_weights_are_freed_even_after_generation(device):
    engine = inject(random_model("llama"), device)
    engine.generate(token_ids(1, 4, device), max_new_tokens=3)
    plain = weakref.ref(engine.module.get_submodule(LAYER).weight.untyped_storage())
    ds_ops.quantize(engine, weights="int4")
    gc.collect()
    assert plain() is None


@pytest.mark.parametrize(("family", "weights"), [("llama", "fp8"), ("gpt2", "int8"), ("gpt_neox", "int4")])
def test_load_rounds_as_quantize_does_and_reads_what_is_saved(device, tmp_path, family, weights):
    model = random_model(family, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "plain", max_shard_size="300KB")
    ds_ops.quantize(engine := inject(model, device), weights=weights)
    engine.save_pretrained(tmp_path / "rounded", max_shard_size="100KB")
    for loaded in (load(tmp_path / "plain", device, weights=weights), load(tmp_path / "rounded", device)):
        assert_same_state(loaded, engine)
        assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


def test_load_rounds_a_plain_checkpoint_that_has_further_parts(tmp_path):
    (model := random_model("llama")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"vision_model.projection.weight": torch.ones(2, 3)}))
    ds_ops.quantize(engine := inject(model, CPU), weights="int8")
    assert_same_state(load(tmp_path, CPU, weights="int8"), engine)


@pytest.mark.parametrize("way", ["model", "checkpoint", "load"])
def test_int8_as_a_dtype_means_int8_weights_and_float16_activations(device, tmp_path, way):
    (model := random_model("llama")).save_pretrained(tmp_path)
    ds_ops.quantize(expected := inject(copy.deepcopy(model), device), weights="int8")
    if way == "load":
        engine = load(tmp_path, device, torch.int8)
    elif way == "checkpoint":
        engine = inject(on_meta(model.config), device, torch.int8, checkpoint=str(tmp_path))
    else:
        engine = inject(model, device, torch.int8)
    assert engine(token_ids(1, 4, device)).logits.dtype is torch.float16
    assert_same_state(engine, expected.half())
    assert ds_ops.report(engine).tier == "fused"


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("way", ["dtype", "quantize"])
def test_other_models_of_the_same_config_stay_described_as_plain(family, way):
    shared = (model := random_model(family)).config
    if way == "dtype":
        inject(model, CPU, torch.int8)
    else:
        ds_ops.quantize(inject(model, CPU), weights="int8")
    assert model.config.quantization_config["format"] == "pack-quantized"
    assert not hasattr(shared, "quantization_config")


@pytest.mark.parametrize("weights", FORMATS)
def test_compressed_tensors_reads_what_is_saved(tmp_path, weights):
    pytest.importorskip("compressed_tensors")
    ds_ops.quantize(engine := inject(random_model("llama", intermediate_size=128), CPU), weights=weights)
    engine.save_pretrained(tmp_path)
    theirs, found = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    theirs(token_ids(1, 2, CPU))  # which expands the weights
    assert not any(found.values())
    for name, layer in quantized_layers(engine.module).items():
        assert torch.equal(theirs.get_submodule(name).weight, layer.weight.clone())


def test_casts_copies_and_state_dicts_keep_the_codes_and_the_scales(device):
    engine, untouched = quantized_twins("int4", device)
    other, _ = quantized_twins("int4", device, seed=1)
    ids = token_ids(1, 5, device)
    other(ids)
    other.load_state_dict(engine.module.state_dict())
    for twin in (other, copy.deepcopy(engine), pickle.loads(pickle.dumps(engine.module))):
        assert torch.equal(twin(ids).logits, engine(ids).logits)
    layer = engine.bfloat16().half().float().module.get_submodule(LAYER)
    assert torch.equal(layer.weight.clone(), untouched.get_submodule(LAYER).weight)
    with pytest.raises(RuntimeError, match="quantised in the same way"):
        other.load_state_dict(untouched.state_dict())
    with pytest.raises(RuntimeError, match="cannot be written to"):
        layer.weight.data.zero_()


def test_an_assignment_to_a_rounded_weight_is_refused():
    engine, untouched = quantized_twins("int8", CPU)
    layer = engine.module.get_submodule(LAYER)
    for weight in (layer.weight, layer.weight.data):
        with pytest.raises(RuntimeError, match="cannot be written to"):
            weight[0] = 0
        with pytest.raises(RuntimeError, match="cannot be written to"):
            weight.data = torch.zeros(weight.shape)
        for view in (weight, weight[:2], weight.t()[0], weight.view(-1), weight.chunk(2)[1].data):
            for write in (view.zero_, partial(torch.neg, view, out=view), partial(torch._foreach_zero_, [view])):
                with pytest.raises(RuntimeError, match="cannot be written to"):
                    write()
        plain = untouched.get_submodule(LAYER).weight.detach()
        assert torch.equal(weight[0], plain[0]) and torch.equal(weight.t()[1:].reshape(-1), plain.t()[1:].reshape(-1))
        assert (
            weight[1].tolist() == weight.numpy()[1].tolist() == plain[1].tolist() and weight[1, 2].item() == plain[1, 2]
        )
        tokens = torch.ones(2, plain.shape[1], requires_grad=True)
        torch.nn.functional.linear(tokens, weight).sum().backward()
        torch.testing.assert_close(tokens.grad[0], plain.sum(0))
        assert not weight[:2].clone().zero_().any()
        with torch.inference_mode():
            for each in (weight, layer.weight):
                assert torch.equal(each.double().mul_(2), 2 * plain.double())
                assert torch.equal(each.t().contiguous().mul_(2), 2 * plain.t())
                with pytest.raises(RuntimeError, match="cannot be written to"):
                    each[1:3].zero_()


def test_the_original_forward_and_its_gradient_run_on_quantised_layers(device):
    engine, untouched = quantized_twins("int8", device)
    ids = token_ids(2, 6, device)
    for model in (engine.module, untouched):
        model(ids, labels=ids, output_hidden_states=True).loss.backward()
    assert_same_logits(*(model.get_input_embeddings().weight.grad for model in (engine, untouched)))
    assert ds_ops.report(engine).unserved


@pytest.mark.parametrize("drafts", ["a quantised drafter", "prompt lookup"])
def test_speculation_gives_the_same_tokens(device, drafts):
    engine, untouched = quantized_twins("fp8", device)
    drafter, _ = quantized_twins("int4", device)
    options = {"prompt_lookup_num_tokens": 3} if drafts == "prompt lookup" else {"assistant_model": drafter}
    ids = token_ids(1, 4, device).repeat(1, 2)
    assert torch.equal(engine.generate(ids, max_new_tokens=12, **options), untouched.generate(ids, max_new_tokens=12))
    assert ds_ops.report(engine).tokens_per_pass is not None


def test_a_batcher_follows_the_rounding_of_its_engine(device):
    engine, untouched = twins_of("llama", device)
    prompts, sampling = [random_prompt(length) for length in (3, 40, 17)], ds_ops.Sampling(max_new_tokens=8)
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        before = [result.tokens for result in batcher.generate(prompts, sampling)]
        ds_ops.quantize(engine, weights="int4")
        after = [result.tokens for result in batcher.generate(prompts, sampling)]
    with_weights_of(engine, untouched)
    assert before != after == [alone(untouched, prompt, 8) for prompt in prompts]


def _with_nan(model):
    model.get_submodule(LAYER).weight.data[3, 5] = torch.nan


SPOILT = {
    f"{LAYER}.weight holds NaN": _with_nan,
    f"{LAYER} has a forward hook": lambda model: model.get_submodule(LAYER).register_forward_hook(lambda *_: None),
    "merge_and_unload": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"])),
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_model_that_cannot_be_rounded_is_left_as_it_was(message):
    engine = inject(random_model("llama"), CPU)
    SPOILT[message](engine.module)
    for attempt in (lambda: ds_ops.quantize(engine, weights="fp8"), lambda: inject(engine.module, CPU, torch.int8)):
        with pytest.raises(ValueError, match=message):
            attempt()
        assert not quantized_layers(engine.module) and not hasattr(engine.config, "quantization_config")
        assert engine.dtype is torch.float32


def test_quantize_names_a_mistake_and_rounds_only_once():
    engine, _ = quantized_twins("int8", CPU)
    layers = quantized_layers(engine.module)
    ds_ops.quantize(engine, weights="int8")
    for target, weights, message in [
        (engine, "int4", "are int8 already"),
        (engine, torch.int8, "give 'fp8', 'int8' or 'int4'"),
        (engine, None, "asked for nothing"),
        (model_of("llama"), "int8", "does not run on ds_ops"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds_ops.quantize(target, weights=weights)
    assert quantized_layers(engine.module) == layers


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
def test_a_copy_or_a_pickle_of_a_rounded_weight_is_an_ordinary_tensor(duplicate):
    engine, untouched = quantized_twins("int8", CPU)
    weight, plain = (model.get_submodule(LAYER).weight.detach() for model in (engine.module, untouched))
    for ours, theirs in ((weight, plain), (weight.t()[1:3], plain.t()[1:3])):
        assert torch.equal(duplicate(ours).mul_(2), 2 * theirs) and torch.equal(ours, theirs)
