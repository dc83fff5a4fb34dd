"""A small random model of any architecture in transformers' causal-LM mapping."""

import copy
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 128
WINDOW = 5  # shorter than the prompts
_LAYERS = 4

# By value, the config fields that get it. A config keeps its defaults for the rest. Attention's head size is 16.
_FIELDS = {
    0: "pad_token_id num_nextn_predict_layers",
    1: """first_k_dense_replace n_group topk_group num_dense_layers n_shared_experts mamba_n_groups n_groups
        bos_token_id decoder_start_token_id""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_topk moe_k top_k_experts max_window_layers linear_num_key_heads index_n_heads index_num_heads
        indexer_n_heads zero_expert_num depth num_blocks conf_num_hidden_layers index_topk_blocks index_block_size""",
    4: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        keep_window_size local_attention_window_len""",
    8: """qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim index_topk indexer_budget mamba_n_heads
        mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size local_attention""",
    16: """head_dim dim_head d_head kv_channels swa_head_dim global_head_dim attention_head_size qk_head_dim
        query_pre_attn_scalar kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim mamba_dt_rank
        hidden_size_per_layer_input hc_lowrank laurel_rank adapter_rank router_hidden_size""",
    48: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size first_dense_intermediate_size
        dense_intermediate_size mlp_only_intermediate_size intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim
        ffn_dim ffn_hidden_size expert_ffn_hidden_size dim_ff dff d_inner feed_forward_size mlp_dim""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width hidden_size_global out_hidden_size ple_embed_dim adapter_in_dim adapter_out_dim
        attention_hidden_size backbone_hidden_size adapter_input_size""",
    VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input mamba_d_ssm
        encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size pronunciation_vocab_size
        max_position_embeddings n_positions max_seq_len""",
    None: "eos_token_id forced_eos_token_id",
}
_SMALL = {name: value for value, names in _FIELDS.items() for name in names.split()}
_SMALL |= {"is_decoder": True, "use_sliding_window": True}

# What the table above cannot say, by model type.
_MAMBA_AND_ATTENTION = ["linear_attention", "full_attention"] * 2
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"num_hidden_layers": _LAYERS},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 4, 4, 4]},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _MAMBA_AND_ATTENTION},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def small_model(model_type: str, attn_implementation: str | None = None, **options: Any) -> Any:
    config, build = _small_config(model_type, options), AutoModelForCausalLM.from_config
    if model_type.startswith("musicgen"):
        build = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])._from_config
    torch.manual_seed(0)
    return sharpened(build(config, attn_implementation=attn_implementation, dtype=torch.float32))


def sharpened(model: Any) -> Any:
    """With the default initialiser attention is almost uniform, so the weights are drawn anew, to make it sharp."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.15)
        elif parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _small_config(model_type: str, options: dict[str, Any]) -> PreTrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    if model_type.startswith("musicgen"):  # the mapping names the whole model's config, and the decoder's class
        kind = getattr(transformers, kind.__name__.replace("Config", "DecoderConfig"))
    if model_type.endswith("_assistant"):  # its default config is not valid
        text = _small_config(model_type.replace("_assistant", "_text"), _ASSISTANT | {"num_kv_shared_layers": _LAYERS})
        return kind(text_config=text, backbone_hidden_size=text.hidden_size, **options)
    settings = small_settings(kind())
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][: options.get("num_hidden_layers")]
    return kind(**settings | options)


def small_settings(default: PreTrainedConfig) -> dict[str, Any]:
    fields = default.to_dict()
    settings = {name: _SMALL[name] for name in fields.keys() & _SMALL.keys()}
    for alias, name in default.attribute_map.items():
        if alias in _SMALL and name in fields:
            settings.setdefault(name, _SMALL[alias])
    if "kv_lora_rank" in fields:  # latent attention has a KV head for each head, and rotates part of each
        settings |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in fields}
    if kinds := list(dict.fromkeys(fields.get("layer_types") or ())):
        settings["layer_types"] = (kinds * _LAYERS)[:_LAYERS]
    if "kv_n_heads" in fields:  # DBRX's attention reads what its config does not declare
        settings |= {"rope_theta": 1e4, "clip_qkv": 8.0}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = type(part)(**small_settings(part))
    return settings | copy.deepcopy(_SPECIAL.get(default.model_type, {}))
