"""Each family, with each of its options, gives the untouched model's logits."""

import copy
import functools
import random

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

import ds_ops
from ds_ops.loading.families.delta_nets import WITH_DELTA_NETS
from tests.models.twins import (
    EVERY_FAMILY,
    FALCON_40B,
    GEMMA4_EXPERTS,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
    with_later_falcon,
)

_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 16}
_SMALL_NETS = {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}
CONFIGS = [
    *((family, {}) for family in EVERY_FAMILY),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    ("llama", {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_act": "gelu"}),
    ("llama", {"num_key_value_heads": 4, "attn_implementation": "eager"}),
    ("gpt2", {"scale_attn_weights": False, "initializer_range": 0.05}),
    (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "attn_implementation": "eager"},
    ),
    ("gpt2", {"n_inner": 72, "activation_function": "relu", "layer_norm_epsilon": 0.01, "tie_word_embeddings": True}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "layer_norm_eps": 0.01}),
    ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 500, "hidden_act": "gelu_fast"}),
    ("gpt_neox", {"rotary_pct": 0.3, "hidden_act": "prelu"}),
    ("gpt_neox", {"rotary_pct": 0.0}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 2, "hidden_size": 104, "intermediate_size": 75}),
    ("mistral", {"sliding_window": 1}),
    ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True, "num_attention_heads": 5, "num_key_value_heads": 1}),
    ("gemma", {"attention_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.01}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "query_pre_attn_scalar": 20}),
    ("gemma3_text", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "attn_implementation": "eager"}),
    ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": None, "num_key_value_heads": 2}),
    ("gpt_neo", {"attention_types": [[["local"], 2]], "intermediate_size": 72, "activation_function": "relu"}),
    ("gptj", {"rotary_dim": 64, "n_inner": 72, "tie_word_embeddings": True}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48, "tie_word_embeddings": True}),
    (
        "opt",
        {"word_embed_proj_dim": 48, "enable_bias": False, "activation_function": "gelu"},
    ),
    ("opt", {"layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True, "init_std": 0.05}),
    ("bloom", {"apply_residual_connection_post_layernorm": True, "hidden_size": 128, "num_attention_heads": 2}),
    ("bloom", {"hidden_size": 448, "num_attention_heads": 7, "initializer_range": 0.05, "pretraining_tp": 2}),
    ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": False, "attention_bias": True, "mlp_bias": True}),
    ("olmo2", {"num_key_value_heads": 4, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("glm4", {"partial_rotary_factor": 1.0, "attention_bias": False, "rms_norm_eps": 0.01}),
    ("ministral3", {"sliding_window": 5}),
    ("seed_oss", {"attention_bias": False, "attention_out_bias": True, "mlp_bias": True}),
    ("starcoder2", {"use_bias": False, "sliding_window": None, "norm_epsilon": 0.01}),
    ("phi", {"qk_layernorm": True, "partial_rotary_factor": 0.375, "num_key_value_heads": 1}),
    ("cohere2", {"attention_bias": True, "layer_norm_eps": 0.01, "tie_word_embeddings": True}),
    ("falcon", {"hidden_size": 4544, "num_attention_heads": 71, "num_hidden_layers": 1, "initializer_range": 0.02}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True, "activation": "relu"}),
    ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
    pytest.param("falcon", FALCON_40B, marks=with_later_falcon),
    ("mixtral", {"hidden_act": "gelu", "num_experts_per_tok": 4, "experts_implementation": "eager"}),
    ("qwen2_moe", {"norm_topk_prob": True, "mlp_only_layers": [1], "qkv_bias": False}),
    ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "hidden_act": "tanh"}),
    ("olmoe", {"norm_topk_prob": True, "attention_bias": True, "num_key_value_heads": 2}),
    ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.1, "attention_bias": False}),
    ("qwen3_5_text", {"attention_bias": True, "rms_norm_eps": 0.01, "tie_word_embeddings": True}),
    ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention", "linear_attention"], **_SMALL_NETS}),
    ("qwen3_5_text", {"layer_types": ["full_attention"] * 3, "hidden_act": "gelu"}),
    ("qwen3_5_moe_text", {"linear_num_key_heads": 4, "rope_parameters": _YARN | {"partial_rotary_factor": 0.5}}),
    ("qwen3_next", {"norm_topk_prob": False, "decoder_sparse_step": 2, "linear_num_key_heads": 1}),
    ("qwen3_next", {"linear_num_value_heads": 6, **_SMALL_NETS}),
    ("deepseek_v2", {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "topk_method": "greedy"}),
    ("deepseek_v2", {"q_lora_rank": 40, "norm_topk_prob": True, "attention_bias": True, "mlp_bias": True}),
    ("deepseek_v3", {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, "n_shared_experts": 2}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": _YARN, "rms_norm_eps": 0.01}),
    ("deepseek_v3", {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "attention_bias": True, "norm_topk_prob": False}),
    ("glm4_moe_lite", {"rope_interleave": True, "mlp_layer_types": ["sparse", "dense"], "qk_nope_head_dim": 192}),
    ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "final_logit_softcapping": None}),
    ("gemma4_text", {"attention_k_eq_v": False, "use_double_wide_mlp": True, "attention_bias": True}),
    ("gemma4_text", {"global_head_dim": 512, "tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    ("gemma4_text", GEMMA4_EXPERTS | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    ("gemma4_text", GEMMA4_EXPERTS | {"num_kv_shared_layers": 1, "hidden_activation": "silu"}),
]


@pytest.fixture(scope="module")
def plain_twins():
    """For the tests that change neither model. The workspace has to grow."""
    yield (cached := functools.cache(lambda family, device: twins(family, device, {"max_out_tokens": 4})))
    cached.cache_clear()


@pytest.mark.parametrize(("family", "options"), CONFIGS, ids=str)
def test_prefill_and_cached_steps_give_the_untouched_logits(device, plain_twins, family, options):
    engine, untouched = twins(family, device, **options) if options else plain_twins(family, device)
    ids, steps = token_ids(2, 44, device), [20, 1, 1, 3, 18, 1]
    assert_same_logits(stepwise_logits(engine, ids, steps), stepwise_logits(untouched, ids, [44]))
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_loaded_checkpoint_generates_the_untouched_tokens_and_logits(device, plain_twins, tmp_path, family):
    _, untouched = plain_twins(family, device)
    untouched.save_pretrained(tmp_path)
    engine = ds_ops.load(tmp_path, dtype=torch.float32, keep_module_on_host=device.type == "cpu")
    call = left_padded([20, 5], device) | {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = engine.generate(**call), untouched.generate(**call)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same_logits(ours.logits, theirs.logits)
    assert ds_ops.report(engine).loop.startswith("ds_ops")


@pytest.mark.parametrize("family", ["gemma", "granite"])
@torch.no_grad()
def test_given_embeddings_are_scaled_only_where_transformers_scales_them(device, plain_twins, family):
    engine, untouched = plain_twins(family, device)
    embeddings = untouched.get_input_embeddings()(token_ids(2, 9, device))
    assert_same_logits(engine(inputs_embeds=embeddings).logits, untouched(inputs_embeds=embeddings).logits)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_row_of_a_left_padded_batch_equals_its_prompt_alone(device, plain_twins, family):
    engine, untouched = plain_twins(family, device)
    lengths = [6, 43]
    ids, mask = left_padded(lengths, device).values()
    logits = stepwise_logits(engine, ids, [40, 1, 1, 1], mask)
    assert logits.isfinite().all()
    for row, length in enumerate(lengths):
        assert_same_logits(logits[row, -length:], stepwise_logits(untouched, ids[row, None, -length:], [length])[0])
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_any_padding_and_any_split_into_steps_give_the_untouched_logits(device, plain_twins, family):
    engine, untouched = plain_twins(family, device)
    chance = random.Random(family)  # each family gets other cases
    for batch in (1, 2, 3, 4):
        steps, seed = [chance.choice([1, chance.randint(2, 20)]) for _ in range(6 - batch)], chance.randrange(1000)
        ids = token_ids(batch, sum(steps), device, seed)
        mask = (token_ids(batch, sum(steps), device, seed + 1) % 4 > 0).long()
        # transformers' delta nets take a step of one token for real, whatever the mask says.
        their_steps = steps if family in WITH_DELTA_NETS else [sum(steps)]
        ours, theirs = stepwise_logits(engine, ids, steps, mask), stepwise_logits(untouched, ids, their_steps, mask)
        assert_same_logits(ours[mask.bool()], theirs[mask.bool()])
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", EVERY_FAMILY)
@torch.no_grad()
def test_a_model_with_another_head_or_none_runs_on_the_decoder(device, family):
    has_classifier = family in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    auto_class = AutoModelForSequenceClassification if has_classifier else AutoModel
    classifier = random_model(family, auto_class=auto_class).to(device)
    ids = token_ids(2, 9, device)
    for model in (copy.deepcopy(classifier.base_model), classifier):
        expected = model(ids)[0]
        engine = inject(model, device)
        assert_same_logits(engine(ids)[0], expected)
        assert_ran_on_ds_ops(engine)
