"""A field that a new family or release brings is at its default in every other test, so that none would notice it."""

from dataclasses import fields

import pytest
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tests.models.twins import EVERY_FAMILY

# Each was read in the modeling file. A new one belongs here once it is honoured, refused, or seen to change nothing.
SHAPE_THE_WEIGHTS = """
    vocab_size hidden_size n_embd intermediate_size n_inner ffn_dim word_embed_proj_dim num_hidden_layers num_layers
    n_layer num_attention_heads num_heads n_head num_key_value_heads head_dim max_position_embeddings n_positions
    attention_bias mlp_bias enable_bias layer_norm_elementwise_affine _remove_final_layer_norm tie_word_embeddings
    attention_out_bias use_bias bias ffn_hidden_size num_kv_heads multi_query qkv_bias num_experts num_local_experts
    n_routed_experts n_shared_experts moe_intermediate_size shared_expert_intermediate_size decoder_sparse_step
    mlp_only_layers first_k_dense_replace mlp_layer_types linear_conv_kernel_dim linear_key_head_dim
    linear_value_head_dim linear_num_key_heads linear_num_value_heads kv_lora_rank q_lora_rank qk_nope_head_dim
    qk_rope_head_dim v_head_dim vocab_size_per_layer_input hidden_size_per_layer_input use_double_wide_mlp
"""
HONOURED = """
    hidden_act hidden_activation activation_function rms_norm_eps layer_norm_eps layer_norm_epsilon use_cache
    rope_parameters rotary_dim original_max_position_embeddings query_pre_attn_scalar scale_attn_weights
    scale_attn_by_inverse_layer_idx attn_logit_softcapping final_logit_softcapping sliding_window use_sliding_window
    max_window_layers layer_types attention_types window_size use_parallel_residual do_layer_norm_before
    apply_residual_connection_post_layernorm no_rope_layers no_rope_layer_interval embedding_multiplier logits_scaling
    residual_multiplier attention_multiplier logit_scale norm_epsilon qk_layernorm activation new_decoder_architecture
    parallel_attn num_ln_in_parallel_attn num_experts_per_tok norm_topk_prob n_group topk_group routed_scaling_factor
    swiglu_alpha swiglu_limit topk_method rope_interleave attention_k_eq_v num_kv_shared_layers enable_moe_block
    top_k_experts
"""
LEAVE_THE_DECODER = """
    add_cross_attention use_bidirectional_attention slow_but_exact pretraining_tp attention_dropout hidden_dropout
    dropout layerdrop resid_dropout embed_dropout resid_pdrop embd_pdrop attn_pdrop residual_dropout embedding_dropout
    use_qk_norm alibi clip_qkv output_router_logits router_jitter_noise
"""
DO_NOT_BEAR_ON_IT = """
    initializer_range init_std pad_token_id bos_token_id eos_token_id is_decoder reorder_and_upcast_attn
    classifier_dropout summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    router_aux_loss_coef num_mtp_layers
"""


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_field_of_a_familys_config_is_accounted_for(family):
    known = (SHAPE_THE_WEIGHTS + HONOURED + LEAVE_THE_DECODER + DO_NOT_BEAR_ON_IT).split()
    known += [field.name for field in fields(PreTrainedConfig)]
    assert [field.name for field in fields(CONFIG_MAPPING[family]) if field.name not in known] == []
