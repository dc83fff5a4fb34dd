"""`from_megatron`, against a float64 forward pass over the shards themselves."""

import copy
import re

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig

import ds_ops
from tests.models import megatron_oracle
from tests.models.megatron_oracle import random_shards
from tests.models.twins import (
    VOCABULARY,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    stepwise_logits,
    token_ids,
)

QKV = "layers.1.attention.query_key_value.weight"


def config_of(**options):
    sizes = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return LlamaConfig(**sizes | {"intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": VOCABULARY} | options)


LAYOUTS = {
    "multi-head": (1, {"num_key_value_heads": 4}),
    "multi-head in 4": (4, {"num_key_value_heads": 4, "hidden_size": 256}),
    "one KV head": (1, {"num_key_value_heads": 1}),
    "grouped in 2": (2, {"num_attention_heads": 12, "num_key_value_heads": 4}),
    "tied": (2, {"tie_word_embeddings": True}),
    "linear rope": (2, {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
}


@pytest.mark.parametrize("count, options", LAYOUTS.values(), ids=LAYOUTS)
def test_the_model_computes_what_the_shards_do_untouched_and_on_the_fused_tier(device, count, options):
    config = config_of(**options)
    shards = random_shards(config, count)
    ids = token_ids(2, 24, device)
    exact = megatron_oracle.logits(shards, config, ids.cpu()).float().to(device)

    model = ds_ops.from_megatron([{key: x.to(device) for key, x in shard.items()} for shard in shards], config)
    assert type(model) is LlamaForCausalLM
    assert not any(module.training for module in model.modules())
    assert_same_logits(stepwise_logits(model, ids, [24]), exact)

    engine = inject(model, device)
    assert_same_logits(stepwise_logits(engine, ids, [22, 1, 1]), exact)
    assert ds_ops.report(engine).tier == "fused"
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("padding", [0, 15])
def test_one_state_dict_needs_no_list_and_no_padding(padding):
    config, ids = config_of(), token_ids(1, 5, "cpu")
    shards = random_shards(config, 1, vocabulary_padding=padding)
    logits = ds_ops.from_megatron(shards[0], config)(ids).logits
    assert_same_logits(logits, megatron_oracle.logits(shards, config, ids).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_weights_keep_their_dtype_and_the_frequencies_are_exact(dtype):
    config = config_of()
    model = ds_ops.from_megatron(random_shards(config, 2, dtype), config)
    assert {parameter.dtype for parameter in model.parameters()} == {model.config.dtype} == {dtype}
    exact = 1 / 10000 ** (torch.arange(0, 64, 2) / 64)
    for frequencies in model.buffers():
        torch.testing.assert_close(frequencies, exact, rtol=0, atol=0)


def test_the_callers_tensors_and_config_stay_apart_and_nothing_is_drawn_at_random():
    config = config_of(num_key_value_heads=1)
    shards = random_shards(config, 1, torch.bfloat16)
    before, settings, generator = copy.deepcopy(shards), copy.deepcopy(vars(config)), torch.get_rng_state()
    with torch.inference_mode():
        model = ds_ops.from_megatron(shards, config)
    assert torch.equal(torch.get_rng_state(), generator)
    for parameter in model.parameters():
        assert parameter.untyped_storage().nbytes() == parameter.nbytes
        assert not parameter.is_inference()
        parameter.detach().zero_()
    torch.testing.assert_close(shards, before, rtol=0, atol=0)
    assert vars(config) == settings


@pytest.mark.parametrize("tied", [False, True])
def test_the_model_is_saved_and_loaded_like_any_other(tmp_path, tied):
    config = config_of(tie_word_embeddings=tied)
    model = ds_ops.from_megatron(random_shards(config, 2, torch.bfloat16), config)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    loaded = LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tied_head_may_be_stored_too_if_it_is_the_embedding():
    config = config_of(tie_word_embeddings=True)
    shards = [shard | {"output.weight": shard["tok_embeddings.weight"].clone()} for shard in random_shards(config, 2)]
    model = ds_ops.from_megatron(shards, config)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    shards[1]["output.weight"][0, 0] += 1
    with pytest.raises(ValueError, match=r"output.weight differs from tok_embeddings.weight: set config.tie_word"):
        ds_ops.from_megatron(shards, config)


def faults_of(shards, config):
    with pytest.raises(ValueError, match="does not fit the config") as refusal:
        ds_ops.from_megatron(shards, config)
    return {line.strip() for line in str(refusal.value).splitlines()[1:]}


def test_one_error_names_every_fault_with_its_shard():
    config = config_of()
    first, second = shards = random_shards(config, 2)
    del first["layers.0.feed_forward.w2.weight"], first["output.weight"], second["output.weight"]
    first["rope.freqs"] = second["rope.freqs"] = torch.ones(32)
    second[QKV] = second[QKV].t()
    second["norm.weight"][3] += 1
    second["tok_embeddings.weight"] = second["tok_embeddings.weight"][:50]
    first["layers.0.ffn_norm.weight"] = None
    first["layers.0.attention.wo.weight"] = torch.empty(96, 128, device="meta")
    second["layers.1.ffn_norm.weight"] = torch.ones(96, dtype=torch.int8)
    assert faults_of(shards, config) == {
        "shard 0: layers.0.feed_forward.w2.weight is missing",
        "shards 0, 1: output.weight is missing: a head that is the embedding needs config.tie_word_embeddings",
        "shards 0, 1: rope.freqs is extra",
        f"shard 1: {QKV} has shape [96, 256], not [256, 96]",
        "shard 1: norm.weight differs from shard 0's: mix no checkpoints",
        "shard 1: tok_embeddings.weight has shape [50, 96], not [56, 96]",
        "shard 0: layers.0.ffn_norm.weight is a NoneType, not a tensor",
        "shard 0: layers.0.attention.wo.weight is on the meta device, and holds no values",
        "shard 1: layers.1.ffn_norm.weight is torch.int8, not torch.float32: cast all weights to one float dtype",
    }


@pytest.mark.parametrize(
    "given, options, fault",
    [
        (1, {}, f"shard 0: {QKV} has shape [256, 96], not [512, 96]"),
        (2, {"num_key_value_heads": 4}, f"shards 0, 1: {QKV} has shape [256, 96], not [384, 96]"),
        (2, {"num_hidden_layers": 1}, f"shards 0, 1: {QKV} is extra"),
        (2, {"vocab_size": 113}, "shards 0, 1: output.weight has shape [56, 96], not [57, 96]"),
    ],
    ids=["a lost shard", "other heads", "fewer layers", "a larger vocabulary"],
)
def test_a_checkpoint_of_other_sizes_is_refused(given, options, fault):
    assert fault in faults_of(random_shards(config_of(), 2)[:given], config_of(**options))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"attention_bias": True}, "config.attention_bias is set"),
        ({"mlp_bias": True}, "config.mlp_bias is set"),
        ({"quantization_config": {"quant_method": "fp8"}}, "config.quantization_config is set"),
        ({"hidden_act": "gelu"}, "config.hidden_act is 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "4, is no multiple of config.num_key_value_heads, 3"),
        ({"num_key_value_heads": 1}, "config.num_key_value_heads is 1, which 2 shards cannot share"),
        ({"intermediate_size": 81}, "config.intermediate_size is 81, which 2 shards cannot share"),
    ],
)
def test_a_config_that_the_layout_cannot_honour_is_refused(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ds_ops.from_megatron(random_shards(config_of(), 2), config_of(**options))


def test_arguments_of_another_kind_are_refused():
    with pytest.raises(TypeError, match="a LlamaConfig, not MistralConfig"):
        ds_ops.from_megatron({}, MistralConfig())
    with pytest.raises(TypeError, match=r"holds a str: read each file with torch.load"):
        ds_ops.from_megatron(["mp_rank_00.pt"], config_of())
    with pytest.raises(ValueError, match="state_dicts is empty"):
        ds_ops.from_megatron([], config_of())
