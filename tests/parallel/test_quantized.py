"""Two real ranks, each with a share of quantised weights, against the untouched model with the expanded ones."""

import copy

import pytest
import torch

import ds_ops
from ds_ops.loading.quantized.layers import quantized_layers
from tests.batching.oracle import alone, random_prompt
from tests.loading.quantized.checkpoints import load, save_quantized, with_weights_of
from tests.loading.quantized.test_experts import save_experts
from tests.loading.quantized.test_reading import assert_same_model
from tests.models.twins import assert_same_logits, inject, token_ids, with_weights_in
from tests.parallel.test_tensor_parallel import TWO, uneven_model


def weights_held(engine):
    return sum(layer.in_features * layer.out_features for layer in quantized_layers(engine.module).values())


def loads_its_share(folder, untouched, device):
    engine, prompt = load(folder, device, **TWO), random_prompt(9)
    assert_same_model(engine, untouched)
    with ds_ops.Batcher(engine, cache_tokens=64) as batcher:
        [result] = batcher.generate([prompt], ds_ops.Sampling(max_new_tokens=4))
    assert result.tokens == alone(untouched.to(device), prompt, 4)
    return weights_held(engine)


@pytest.mark.parametrize(
    "kind", ["fp8 blocks", "fp8 tensor", "compressed int4", "compressed int8", "awq", "gptq order"]
)
def test_ranks_divide_a_checkpoint_even_inside_its_groups(ranks, device, tmp_path, kind):
    untouched = save_quantized(tmp_path, kind)
    assert sum(ranks.run(loads_its_share, tmp_path, untouched, device)) == weights_held(load(tmp_path, device))


@pytest.mark.parametrize("family", ["phi3", "gpt_neox", "bloom", "opt"])
def test_joined_matrices_are_divided_by_heads_beside_a_quantised_head(ranks, device, tmp_path, family):
    untouched = save_quantized(tmp_path, "fp8 blocks", uneven_model(family), plain_layers=())
    ranks.run(loads_its_share, tmp_path, untouched, device)


@pytest.mark.parametrize(("kind", "family"), [("mxfp4", "gpt_oss"), ("awq", "qwen2_moe")])
def test_each_rank_holds_quantised_experts_whole(ranks, device, tmp_path, kind, family):
    ranks.run(loads_its_share, tmp_path, save_experts(tmp_path, kind, family), device)


def rounds_before_the_split(device):
    model, ids = uneven_model("llama"), token_ids(2, 7, device)
    whole = inject(copy.deepcopy(model), device, torch.int8)
    engine = inject(copy.deepcopy(model), device, torch.int8, **TWO)
    assert weights_held(engine) < weights_held(whole)
    assert_same_model(
        engine.float(),
        with_weights_of(whole.float(), with_weights_in(torch.float32, with_weights_in(torch.float16, model))),
    )
    with torch.no_grad():  # on the original forward
        assert_same_logits(engine(ids, output_hidden_states=True).logits, whole(ids).logits)


def test_int8_as_a_dtype_gives_the_weights_of_one_rank(ranks, device):
    ranks.run(rounds_before_the_split, device)


def rounds_its_share(device):
    model = uneven_model("llama", mlp_bias=True)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):  # weights that any share of a row holds exactly
            module.weight.data = module.weight.data.sign() * 127 / 2**11
    engine = inject(copy.deepcopy(model), device, **TWO)
    ds_ops.quantize(engine, weights="int8")
    assert len(quantized_layers(engine.module)) == 14
    assert_same_model(engine, model)


def test_quantize_rounds_an_engine_that_is_split(ranks, device):
    ranks.run(rounds_its_share, device)
