"""Llama and its dense relatives: RMS norms and a gated MLP, with attention and MLP in turn."""

from dataclasses import replace
from typing import Any

from ds_ops.loading.family import Family
from ds_ops.models.queries import QueryScale


def _granite_logit_scale(model: Any) -> float:
    return 1 / model.config.logits_scaling


def _ministral_query_scale(config: Any) -> QueryScale | None:
    rope = config.rope_parameters
    growth = rope.get("llama_4_scaling_beta")
    return QueryScale(growth, rope["original_max_position_embeddings"]) if growth else None


_QWEN2 = Family(
    name="Qwen2",
    model_class="Qwen2Model",
    generating_class="Qwen2ForCausalLM",
    window="sliding_window",
    layer_types="layer_types",
)
_GEMMA2 = Family(
    name="Gemma 2",
    model_class="Gemma2Model",
    generating_class="Gemma2ForCausalLM",
    norm="rms_from_one",
    embedding_scale="embed_tokens.embed_scale",
    window="sliding_window",
    layer_types="layer_types",
    logit_softcap="final_logit_softcapping",
    softcap="self_attn.attn_logit_softcapping",
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_OLMO2 = Family(
    name="OLMo 2",
    model_class="Olmo2Model",
    generating_class="Olmo2ForCausalLM",
    norms_span_heads=True,
    runs_split=False,
    attention_norm=None,
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    attention_output_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_output_norm="post_feedforward_layernorm",
)
_GLM = Family(
    name="GLM",
    model_class="GlmModel",
    generating_class="GlmForCausalLM",
    interleaved_rope=True,
    mlp_input=("mlp.gate_up_proj",),
    activation="mlp.activation_fn",
)

LLAMA_LIKE = {
    "llama": Family(name="Llama", model_class="LlamaModel", generating_class="LlamaForCausalLM"),
    "mistral": Family(
        name="Mistral", model_class="MistralModel", generating_class="MistralForCausalLM", window="sliding_window"
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        name="Qwen3",
        model_class="Qwen3Model",
        generating_class="Qwen3ForCausalLM",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
    ),
    "gemma": Family(
        name="Gemma",
        model_class="GemmaModel",
        generating_class="GemmaForCausalLM",
        norm="rms_from_one",
        embedding_scale="embed_tokens.embed_scale",
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        name="Gemma 3",
        model_class="Gemma3TextModel",
        generating_class="Gemma3ForCausalLM",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        softcap=None,  # its config has the field, and transformers applies none
    ),
    "phi3": Family(
        name="Phi-3",
        model_class="Phi3Model",
        generating_class="Phi3ForCausalLM",
        window="sliding_window",
        runs_split=False,
        restart_length="original_max_position_embeddings",
        qkv=("self_attn.qkv_proj",),
        mlp_input=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    ),
    "smollm3": replace(
        _QWEN2,
        name="SmolLM3",
        model_class="SmolLM3Model",
        generating_class="SmolLM3ForCausalLM",
        has_rope="self_attn.use_rope",
    ),
    "olmo2": _OLMO2,
    "olmo3": replace(
        _OLMO2,
        name="OLMo 3",
        model_class="Olmo3Model",
        generating_class="Olmo3ForCausalLM",
        window="sliding_window",
        layer_types="layer_types",
    ),
    "granite": Family(
        name="Granite",
        model_class="GraniteModel",
        generating_class="GraniteForCausalLM",
        logit_scale=_granite_logit_scale,
        input_scale="embedding_multiplier",
        branch_scale="residual_multiplier",
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM,
        name="GLM-4",
        model_class="Glm4Model",
        generating_class="Glm4ForCausalLM",
        attention_output_norm="post_self_attn_layernorm",
        mlp_output_norm="post_mlp_layernorm",
    ),
    "ministral3": Family(
        name="Ministral 3",
        model_class="Ministral3Model",
        generating_class="Ministral3ForCausalLM",
        window="sliding_window",
        query_scale=_ministral_query_scale,
    ),
    "seed_oss": Family(name="Seed-OSS", model_class="SeedOssModel", generating_class="SeedOssForCausalLM"),
}
