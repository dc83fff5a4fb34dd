"""A fused family is on the attention tier while it has a part that the decoder does not know."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import LlamaModel
from transformers.models.llama.modeling_llama import LlamaAttention

import ds_ops
from ds_ops import ops
from tests.models.twins import (
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self):
        self.base.weight.data += self.up.weight @ self.down.weight
        return self.base


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base_model = nn.ModuleDict({"model": model})

    def forward(self, *args, **kwargs):
        return self.base_model.model(*args, **kwargs)


class OwnBody(LlamaModel):
    pass


class OwnAttention(LlamaAttention):
    def forward(self, *args, **kwargs):
        output, weights = super().forward(*args, **kwargs)
        return 2 * output, weights


def add_lora(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj = Lora(attention.q_proj)


CHANGES = {
    "q_proj is tests.inject.test_tiers.Lora": add_lora,
    "OwnBody is not transformers' own Llama": lambda model: setattr(model.model, "__class__", OwnBody),
    "OwnAttention where": lambda model: setattr(model.model.layers[1].self_attn, "__class__", OwnAttention),
    "norm has a forward hook": lambda model: model.model.norm.register_forward_hook(lambda *io: -io[2]),
    "is_causal": lambda model: setattr(model.config, "is_causal", False),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_part_that_is_unknown_at_injection_means_the_attention_tier(device, reason):
    untouched = random_model("llama")
    CHANGES[reason](untouched)
    engine, ids = inject(copy.deepcopy(untouched), device), token_ids(2, 6, device)
    with mock.patch.object(ops, "attend", wraps=ops.attend) as attend:
        assert_same_logits(stepwise_logits(engine, ids, [5, 1]), stepwise_logits(untouched.to(device), ids, [5, 1]))
    report = ds_ops.report(engine)
    assert (report.tier, attend.call_count) == ("attention", 4)
    assert reason in report.reason
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_a_replaced_forward_of_the_base_model_stays_in_place(device):
    model, calls = random_model("llama"), []
    model.model.forward = lambda **inputs: calls.append(1) or LlamaModel.forward(model.model, **inputs)
    engine = inject(model, device)
    engine(token_ids(1, 3, device))
    assert calls == [1]
    assert "LlamaModel.forward was replaced" in ds_ops.report(engine).reason


def test_a_wrapped_model_with_an_adapter_is_fused_once_that_is_merged(device):
    model = random_model("llama")
    add_lora(model)
    ids = token_ids(2, 6, device)
    expected = stepwise_logits(copy.deepcopy(model).to(device), ids, [6])
    engine = inject(Wrapper(model), device)
    assert_same_logits(stepwise_logits(engine, ids, [5, 1]), expected)
    assert ds_ops.report(engine).tier == "attention"
    attention = model.model.layers[0].self_attn
    attention.q_proj = attention.q_proj.merged()
    assert_same_logits(stepwise_logits(engine, ids, [5, 1]), expected)
    assert ds_ops.report(engine).tier == "fused"


@torch.no_grad()
def test_a_call_that_the_decoder_leaves_still_runs_our_attention(device):
    engine, untouched = twins("llama", device)
    inputs = left_padded([6, 3], device) | {"output_hidden_states": True}
    with mock.patch.object(ops, "attend", wraps=ops.attend) as attend:
        assert_same_logits(engine(**inputs).hidden_states[1], untouched(**inputs).hidden_states[1])
    assert attend.call_count == 2
    assert ds_ops.report(engine).tier == "fused"
