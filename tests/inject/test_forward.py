"""A model that is changed after injection still gives its own logits, and the report says what runs."""

import re

import pytest
import torch
from torch import nn
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import LlamaMLP

import ds_ops
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, stepwise_logits, token_ids, twins


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.mean(-1, keepdim=True)


def adapt(layers):
    old = layers[1].self_attn.v_proj
    new = layers[1].self_attn.v_proj = Adapted(old.in_features, old.out_features, bias=False)
    new.weight = old.weight


def add_bias(layers):
    projection = layers[0].self_attn.k_proj
    projection.bias = nn.Parameter(projection.weight.new_ones(projection.out_features))


def swap(layers):
    layers[0], layers[1] = layers[1], layers[0]


CHANGES = {
    "layers.1.self_attn.v_proj is .*Adapted": adapt,
    "layers.0.mlp.up_proj is .*Adapted": lambda layers: setattr(layers[0].mlp.up_proj, "__class__", Adapted),
    "layers.0.mlp.act_fn is .*ReLU": lambda layers: setattr(layers[0].mlp, "act_fn", nn.ReLU()),
    "layers.0.self_attn.k_proj.bias is .*Parameter": add_bias,
    "layers.0.mlp has a forward hook": lambda layers: layers[0].mlp.register_forward_hook(lambda *io: io[2] * 2),
    "layers.1.mlp has a forward hook": lambda layers: layers[1].mlp.register_forward_pre_hook(lambda _, x: -x[0]),
    "layers.0.mlp.forward was replaced": lambda layers: setattr(layers[0].mlp, "forward", torch.tanh),
    "layers.0 has layer_idx 1": swap,
}


@pytest.mark.parametrize("reason", CHANGES)
@torch.no_grad()
def test_an_unknown_part_moves_the_model_to_the_attention_tier(device, reason):
    engine, untouched = twins("llama", device)
    ids = token_ids(2, 6, device)
    before = engine(ids).logits
    for model in (engine.module, untouched):
        CHANGES[reason](model.model.layers)
    assert not torch.allclose(untouched(ids).logits, before, atol=0.01)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    report = ds_ops.report(engine)
    assert report.tier == "attention"
    assert_ran_on_ds_ops(engine)
    assert re.search(reason, report.reason)


def test_a_patched_class_moves_the_model_to_the_attention_tier(device, monkeypatch):
    engine, untouched = twins("llama", device)
    monkeypatch.setattr(LlamaMLP, "forward", lambda _, x: x)
    ids = token_ids(2, 6, device)
    assert_same_logits(stepwise_logits(engine, ids, [6]), stepwise_logits(untouched, ids, [6]))
    assert "LlamaMLP.forward" in ds_ops.report(engine).reason


def test_changed_settings_of_stock_parts_are_followed_on_the_decoder(device):
    engine, untouched = twins("gpt_neox", device)
    for model in (engine.module, untouched):
        layer = model.gpt_neox.layers[0]
        layer.attention.scaling, layer.input_layernorm.eps, layer.use_parallel_residual = 0.3, 0.1, False
    ids = token_ids(2, 6, device)
    assert_same_logits(stepwise_logits(engine, ids, [5, 1]), stepwise_logits(untouched, ids, [6]))
    assert_ran_on_ds_ops(engine)


def test_the_decoder_takes_over_again_in_mid_sequence_once_a_hook_is_removed(device):
    engine, untouched = twins("llama", device)
    ids, cache, seen = token_ids(2, 6, device), DynamicCache(), []
    logits = [stepwise_logits(engine, ids[:, :3], [3], cache=cache)]
    with engine.module.model.norm.register_forward_hook(lambda *io: seen.append(io[2].shape[1])):
        logits.append(stepwise_logits(engine, ids[:, 3:5], [2], cache=cache))
    logits.append(stepwise_logits(engine, ids[:, 5:], [1], cache=cache))
    assert_same_logits(torch.cat(logits, 1), stepwise_logits(untouched, ids, [6]))
    report = ds_ops.report(engine)
    assert (seen, report.layers, list(report.unserved.values())) == ([2], 2, [1])


@pytest.mark.parametrize(("family", "tier"), [("gpt2", "attention"), ("llama", "fused")])
def test_training_mode_takes_the_original_forward_only_where_it_means_dropout(device, family, tier):
    engine, untouched = twins(family, device)
    logits = []
    for model in (engine, untouched):
        torch.manual_seed(0)
        logits.append(stepwise_logits(model.train(), token_ids(2, 6, device), [6]))
    assert_same_logits(*logits)
    report = ds_ops.report(engine)
    assert (report.tier, any("dropout" in reason for reason in report.unserved)) == (tier, tier == "attention")
    assert ds_ops.report(engine.eval()).tier == "fused"


@torch.no_grad()
def test_an_embedding_that_rescales_its_rows_moves_the_model_to_the_attention_tier(device):
    engine, untouched = twins("llama", device)
    for model in (engine.module, untouched):
        model.model.embed_tokens.max_norm = 0.5
    ids = token_ids(2, 6, device)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
    assert "embed_tokens.max_norm is set" in ds_ops.report(engine).reason
