"""What is special to the families with experts. The tests of every family cover the rest."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, batched_mm_experts_forward

import ds_ops
from ds_ops import ops
from ds_ops.loading.families.experts import WITH_EXPERTS
from ds_ops.ops import kernels
from ds_ops.runtime.capturing import graph_obstacle
from tests.batching.oracle import random_prompt
from tests.models.twins import assert_same_logits, decoder_of, inject, random_model, stepwise_logits, token_ids, twins


@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_in_half_precision_most_tokens_err_as_little_as_in_transformers_and_steps_are_graphs(
    device, tmp_path, family, dtype
):
    """Rounding changes a few tokens' picks in either, so the median is compared."""
    (model := random_model(family).to(device)).save_pretrained(tmp_path)
    halved, ids = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(device), token_ids(4, 20, device)
    engine, before = inject(copy.deepcopy(halved), device, dtype), kernels.launches["mix"]
    exact = stepwise_logits(model, ids, [20])
    ours, theirs = ((stepwise_logits(each, ids, [16, 2, 1, 1]) - exact).abs().median() for each in (engine, halved))
    assert ours <= 2 * theirs
    assert [layer.mlp.graph_obstacle for layer in decoder_of(engine).layers] == [None, None]
    for drafts in ({}, {"prompt_lookup_num_tokens": 3}):
        first, second = (engine.generate(ids[:1], max_new_tokens=8, **drafts) for _ in range(2))
        assert torch.equal(first, second)
        assert ("one CUDA graph" in ds_ops.report(engine).loop) == (device.type == "cuda")
    with ds_ops.Batcher(engine, cache_tokens=1024) as batcher:
        results = batcher.generate([random_prompt(3 + row) for row in range(9)], ds_ops.Sampling(max_new_tokens=3))
    assert [len(result.tokens) for result in results] == [3] * 9
    assert ds_ops.report(engine).unserved == {}
    assert (kernels.launches["mix"] > before) == (device.type == "cuda")


def test_glms_router_keeps_float32_through_the_cast(device, monkeypatch):
    model, seen, mix = random_model("glm4_moe"), [], ops.mix_experts
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.clone()

    def note(x, logits, routing, *others, **options):
        seen.append((logits.dtype, routing.choice_bias.tolist()))
        return mix(x, logits, routing, *others, **options)

    monkeypatch.setattr(ops, "mix_experts", note)
    engine = inject(model, device, torch.bfloat16)
    stepwise_logits(engine, token_ids(1, 3, device), [3])
    stepwise_logits(engine.bfloat16(), token_ids(1, 3, device), [3])  # a cast that rounds the router too
    assert seen == [(torch.float32, bias.tolist()), (torch.float32, bias.bfloat16().tolist())]


@pytest.mark.parametrize("in_config", [False, True])
@torch.no_grad()
def test_router_logits_come_from_the_original_forward(device, in_config):
    engine, untouched = twins("mixtral", device, output_router_logits=in_config)
    ids, asked = token_ids(2, 5, device), {} if in_config else {"output_router_logits": True}
    ours, theirs = (each(ids, labels=ids, **asked) for each in (engine, untouched))
    assert_same_logits((ours.router_logits, ours.loss), (theirs.router_logits, theirs.loss))
    assert ds_ops.report(engine).unserved == {"output_router_logits is set": 1}


def _own_implementation(model, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "doubled", lambda *given: 2 * batched_mm_experts_forward(*given))
    model.set_experts_implementation("doubled")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, _: setattr(model.config, "clip_qkv", 0.5), "clip_qkv"),
        (lambda model, _: model.model.layers[0].mlp.experts.register_forward_hook(lambda *io: -io[2]), "hook"),
        (
            lambda model, _: setattr(model.model.layers[1].mlp.experts, "_apply_gate", lambda x: x[..., ::2].clone()),
            "_apply_gate",
        ),
        (_own_implementation, "experts_implementation is 'doubled'"),
    ],
    ids=["clipping", "hook", "gate", "implementation"],
)
@torch.no_grad()
def test_what_the_decoder_does_not_compute_runs_the_original_forward(device, monkeypatch, change, reason):
    (engine, untouched), ids = twins("olmoe", device), token_ids(2, 5, device)
    for model in (engine.module, untouched):
        change(model, monkeypatch)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    assert reason in ds_ops.report(engine).reason


def test_experts_that_the_kernel_does_not_take_keep_a_step_from_being_a_graph(device, monkeypatch):
    monkeypatch.setattr(ops, "on_kernels", lambda *_: True)
    engine = inject(random_model("glm4_moe", moe_intermediate_size=20), device, torch.bfloat16)
    assert graph_obstacle(decoder_of(engine)) == "the kernels take experts whose widths are multiples of 8"


def test_the_decoder_stays_while_transformers_switches_between_its_own_implementations(device):
    engine = inject(random_model("mixtral", experts_implementation="grouped_mm"), device)
    decoder = decoder_of(engine)
    engine.module.set_experts_implementation("batched_mm")
    assert decoder_of(engine) is decoder
