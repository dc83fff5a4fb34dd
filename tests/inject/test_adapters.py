"""`forward` and `generate` with PEFT's adapters, against PEFT on the untouched model."""

import copy

import peft
import pytest
import torch

import ds_ops
from ds_ops.loading.quantized.layers import quantized_layers
from ds_ops.ops.kernels import launches
from tests.batching.drafters import akin
from tests.inject import test_whisper_steps
from tests.inject.whispers import whispers
from tests.loading.quantized.checkpoints import load, save_quantized, with_weights_of
from tests.models import vision_language
from tests.models.adapters import fused_targets, lora, saved, saved_kinds, with_adapter, with_all
from tests.models.twins import (
    EVERY_FAMILY,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
    why_no_graph,
    with_weights_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|merge|deleted|peft_config)")


def tokens(model, **options):
    return model.generate(**left_padded([9, 4], model.device), max_new_tokens=6, do_sample=False, **options).tolist()


def logits(model):
    return stepwise_logits(model, token_ids(2, 8, model.device), [5, 1, 1, 1])


def assert_fused_and_same(ours, theirs):
    assert_same_logits(logits(ours), logits(theirs))
    found = tokens(ours)
    assert found == tokens(theirs)
    report = ds_ops.report(ours)
    assert report.tier == "fused" and report.unserved == {} and report.loop.startswith("ds_ops")
    assert report.path == ("cuda" if ours.device.type == "cuda" else "fallback")
    return found


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_runs_fused_with_an_adapter_on_its_linear_layers(device, family):
    model = random_model(family)
    plain = tokens(model)
    theirs = peft.get_peft_model(model, lora(lora_alpha=20, target_modules=fused_targets(family))).eval()
    assert assert_fused_and_same(inject(copy.deepcopy(theirs), device), theirs.to(device)) != plain


@pytest.mark.parametrize(
    ("family", "target"),
    [("deepseek_v3", "q_b_proj"), ("deepseek_v3", "kv_b_proj"), ("gemma4_text", "per_layer_input_gate")],
)
def test_an_adapter_that_the_decoder_lacks_moves_the_model_to_the_attention_tier(device, family, target):
    theirs = peft.get_peft_model(random_model(family), lora(lora_alpha=20, target_modules=[target])).eval()
    ours = inject(copy.deepcopy(theirs), device)
    assert_same_logits(logits(ours), logits(theirs.to(device)))
    report = ds_ops.report(ours)
    assert report.tier == "attention" and f"{target} has an adapter" in str(report)


def scale_down(adapted):
    adapted.get_submodule("base_model.model.model.layers.0.mlp.down_proj").scale_layer(-2.0)


def write_through_data(adapted):
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.neg_()


CHANGES = [
    lambda adapted: adapted.set_adapter("patterns"),
    write_through_data,
    lambda adapted: adapted.base_model.set_adapter(["all", "last", "patterns"]),
    write_through_data,
    scale_down,
    lambda adapted: adapted.base_model.disable_adapter_layers(),
    lambda adapted: adapted.base_model.enable_adapter_layers(),
    lambda adapted: adapted.set_adapter("last"),
    lambda adapted: adapted.delete_adapter("last"),
]


def test_an_engine_follows_each_change_of_its_adapters(device, tmp_path):
    engine, untouched = twins("llama", device)
    folders, plain = saved_kinds(untouched, tmp_path), tokens(engine)
    ours, theirs = with_all(engine, folders), with_all(untouched, folders)
    last = assert_fused_and_same(ours, theirs)
    for change in CHANGES:
        change(ours), change(theirs)
        last, before = assert_fused_and_same(ours, theirs), last
        assert last != before
    with ours.disable_adapter():
        assert tokens(ours) == plain != last
    for name in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        getattr(ours, name)()
        assert assert_fused_and_same(engine, theirs) == last
    assert "adapter" not in ds_ops.report(engine).reason


def test_disabling_a_merged_adapter_unmerges_it_as_in_peft(device, tmp_path):
    engine, untouched = twins("llama", device)
    ours = peft.PeftModel.from_pretrained(engine, saved(untouched, tmp_path))
    ours.merge_adapter()
    with ours.disable_adapter():
        assert_same_logits(logits(ours), logits(untouched))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", ["before", "PeftModel", "load_adapter"])
def test_each_usual_way_ends_on_the_kernel_and_is_as_exact_as_peft(device, tmp_path, way, dtype):
    model = with_weights_in(dtype, random_model("llama"))
    theirs = with_adapter(model, folder := saved(model, tmp_path)).to(device)
    engine = inject(copy.deepcopy(theirs) if way == "before" else model, device, dtype)
    if way == "PeftModel":
        assert peft.PeftModel.from_pretrained(engine, folder) and torch.float32 in {x.dtype for x in model.parameters()}
    elif way == "load_adapter":
        engine.load_adapter(folder)
    for _ in range(2):
        before, exact = launches["adapt"], logits(with_weights_in(torch.float64, theirs))
        error, their_error = ((logits(each) - exact).abs() for each in (engine, with_weights_in(dtype, theirs)))
        assert error.max() <= 2 * their_error.max() and error.mean() <= 1.5 * their_error.mean()
        assert (launches["adapt"] > before) == (device.type == "cuda")
        with torch.inference_mode():
            tokens(engine)
        write_through_data(engine), write_through_data(theirs)
    report = ds_ops.report(engine)
    assert report.reason.endswith("8 projections have an adapter") and report.loop.startswith("ds_ops")
    assert report.loop.endswith(why_no_graph(engine) or "one CUDA graph a token")
    assert_ran_on_ds_ops(engine)


def test_speculation_checks_drafts_with_the_adapter(device, tmp_path):
    engine, untouched = twins("llama", device)
    engine.load_adapter(folder := saved(untouched, tmp_path))
    theirs = with_adapter(untouched, folder)
    for options in ({"assistant_model": akin(untouched)}, {"prompt_lookup_num_tokens": 3}):
        assert tokens(engine, **options) == tokens(theirs) != tokens(untouched)
        assert ds_ops.report(engine).tokens_per_pass is not None


def test_a_drafter_drafts_with_its_own_adapter(device, tmp_path):
    engine, drafter = twins("llama", device)
    folder = saved(drafter, tmp_path)
    engine.load_adapter(folder), drafter.load_adapter(folder)
    assert tokens(engine, assistant_model=drafter, num_assistant_tokens=4) == tokens(drafter)
    assert ds_ops.report(engine).tokens_per_pass == 5


def test_a_vision_language_model_takes_an_adapter_on_its_tower_and_its_language_model(device):
    engine, untouched = vision_language.twins("llava", device)
    for model in (engine, untouched):
        torch.manual_seed(0)
        model.add_adapter(lora())
    vision_language.assert_same_tokens(engine, untouched, vision_language.mixed_batch("llava", device))


@pytest.mark.parametrize(
    ("target", "ending"), [("fc1", "run on ds_ops' decoder"), ("v_proj", "put its base_layer back")]
)
def test_whispers_steps_take_an_adapter_unless_it_is_on_cross_attention(device, target, ending):
    engine, untouched = whispers(device)
    for model in (engine, untouched):
        torch.manual_seed(0)
        model.add_adapter(lora(target_modules=[target], task_type=None))
    assert_same_logits(*(test_whisper_steps.stepwise_logits(each, device) for each in (engine, untouched)))
    assert ds_ops.report(engine).reason.endswith(ending)


OTHER_KINDS = {
    "DoraLinearVariant": lambda: lora(use_dora=True),
    "lora_bias": lambda: lora(lora_bias=True, target_modules=["q_proj"]),
    "embed_tokens is peft": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "norm is peft": lambda: lora(modules_to_save=["norm"]),
    "shared_expert_gate has an adapter": lambda: lora(target_modules=["shared_expert_gate"]),
    "v_proj is peft.tuners.ia3": lambda: peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False
    ),
}


@pytest.mark.parametrize("reason", OTHER_KINDS)
def test_another_kind_moves_the_model_to_the_attention_tier_and_is_named(device, reason):
    model = random_model("qwen2_moe" if "expert" in reason else "qwen2")
    theirs = peft.get_peft_model(model, OTHER_KINDS[reason]()).eval()
    engine = inject(copy.deepcopy(theirs), device)
    assert_same_logits(logits(engine), logits(theirs.to(device)))
    report = ds_ops.report(engine)
    assert report.tier == "attention" and reason in report.reason


def test_an_adapter_on_the_head_leaves_the_layers_fused(device):
    theirs = peft.get_peft_model(random_model("llama"), lora(target_modules=["q_proj", "lm_head"])).eval()
    engine = inject(copy.deepcopy(theirs), device)
    assert tokens(engine) == tokens(theirs.to(device))
    assert ds_ops.report(engine).tier == "fused" and "head is no plain" in ds_ops.report(engine).loop


@torch.no_grad()
def test_adapter_names_and_dropout_run_the_original_forward(device, tmp_path):
    engine, untouched = twins("llama", device)
    folders = {"first": saved(untouched, tmp_path / "first", lora_dropout=0.5), **saved_kinds(untouched, tmp_path)}
    ours, theirs, ids = with_all(engine, folders), with_all(untouched, folders), token_ids(2, 6, device)
    assert_same_logits(*(each(ids, adapter_names=["__base__", "last"]).logits for each in (ours, theirs)))
    assert not torch.equal(ours.train()(ids).logits, ours(ids).logits)
    hook, dropout = ds_ops.report(ours.eval()).unserved
    assert "hook" in hook and "dropout" in dropout


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_an_adapter_runs_on_a_quantised_checkpoint(device, tmp_path, way):
    untouched = save_quantized(tmp_path / "model", "awq").to(device)
    ours, folder = load(tmp_path / "model", device), saved(untouched, tmp_path / "adapter")
    if way == "PeftModel":
        ours = peft.PeftModel.from_pretrained(ours, folder)
    else:
        ours.load_adapter(folder)
    assert assert_fused_and_same(ours, with_adapter(untouched, folder)) != tokens(untouched)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantize_rounds_the_layers_under_an_adapter_and_not_the_adapter(device, tmp_path, family):
    engine, untouched = twins(family, device)
    ours = peft.PeftModel.from_pretrained(engine, folder := saved(untouched, tmp_path / "adapter"))
    ds_ops.quantize(engine, weights="int4")
    assert {name.rpartition(".")[2] for name in quantized_layers(ours)} == {"base_layer"}
    found = logits(ours)
    assert_ran_on_ds_ops(engine)
    ours.unload().save_pretrained(tmp_path / "model")
    rounded = with_weights_of(load(tmp_path / "model", device), untouched)
    assert_same_logits(found, logits(with_adapter(rounded, folder)))
