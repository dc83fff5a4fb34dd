"""The dense families with layer norms. Most have an MLP without a gate, and many run it beside the attention."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ds_ops.loading.family import Family
from ds_ops.models.compat import GPTJ_SCALE, GPTJ_SINES


def _phi_query_norm(layer: Any) -> Any:
    return layer.self_attn.q_layernorm if layer.self_attn.qk_layernorm else None


def _phi_key_norm(layer: Any) -> Any:
    return layer.self_attn.k_layernorm if layer.self_attn.qk_layernorm else None


def _cohere_obstacle(body: Any) -> str | None:
    if any(layer.self_attn.use_qk_norm for layer in body.layers):
        return "config.use_qk_norm is set, and the decoder has no norm weights for each head: use a model without it"
    return None


_GPT2 = Family(
    name="GPT-2",
    model_class="GPT2Model",
    generating_class="GPT2LMHeadModel",
    output=BaseModelOutputWithPastAndCrossAttentions,
    norm="layer",
    gated=False,
    embedding="wte",
    position_table="wpe",
    rotary=None,
    layers="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    attention="attn",
    head_size="attn.head_dim",
    qkv=("attn.c_attn",),
    scale="attn.scaling",
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    mlp_input=("mlp.c_fc",),
    activation="mlp.act",
    mlp_output="mlp.c_proj",
)
_COHERE = Family(
    name="Cohere",
    model_class="CohereModel",
    generating_class="CohereForCausalLM",
    norm="layer",
    interleaved_rope=True,
    logit_scale="logit_scale",
    mlp_norm="input_layernorm",
    parallel_residual=True,
)

GPT_LIKE = {
    "gpt2": _GPT2,
    "gpt_neo": replace(
        _GPT2,
        name="GPT-Neo",
        model_class="GPTNeoModel",
        generating_class="GPTNeoForCausalLM",
        output=Family.output,
        attention="attn.attention",
        head_size="attn.attention.head_dim",
        qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        scale=1.0,
        window_mask="attn.attention.bias",
        attention_output="attn.attention.out_proj",
    ),
    "gptj": replace(
        _GPT2,
        name="GPT-J",
        model_class="GPTJModel",
        generating_class="GPTJForCausalLM",
        output=Family.output,
        position_table=None,
        sine_table=GPTJ_SINES,
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        scale=GPTJ_SCALE,
        attention_output="attn.out_proj",
        mlp_norm="ln_1",
        mlp_input=("mlp.fc_in",),
        mlp_output="mlp.fc_out",
        parallel_residual=True,
    ),
    "gpt_neox": Family(
        name="GPT-NeoX",
        model_class="GPTNeoXModel",
        generating_class="GPTNeoXForCausalLM",
        norm="layer",
        qkv_by_head=True,
        gated=False,
        embedding="embed_in",
        final_norm="final_layer_norm",
        attention="attention",
        head_size="attention.head_size",
        qkv=("attention.query_key_value",),
        scale="attention.scaling",
        attention_output="attention.dense",
        mlp_input=("mlp.dense_h_to_4h",),
        activation="mlp.act",
        mlp_output="mlp.dense_4h_to_h",
        parallel_residual="use_parallel_residual",
    ),
    "opt": Family(
        name="OPT",
        model_class="OPTModel",
        generating_class="OPTForCausalLM",
        norm="layer",
        gated=False,
        position_offset=2,
        positions_skip_padding=True,
        body="decoder",
        input_projection="project_in",
        position_table="embed_positions",
        rotary=None,
        final_norm="final_layer_norm",
        output_projection="project_out",
        attention_norm="self_attn_layer_norm",
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_input=("fc1",),
        activation="activation_fn",
        mlp_output="fc2",
        norm_first="do_layer_norm_before",
    ),
    "bloom": Family(
        name="BLOOM",
        model_class="BloomModel",
        generating_class="BloomForCausalLM",
        output=BaseModelOutputWithPastAndCrossAttentions,
        norm="layer",
        qkv_by_head=True,
        gated=False,
        alibi=True,
        runs_split=False,
        embedding="word_embeddings",
        embedding_norm="word_embeddings_layernorm",
        rotary=None,
        layers="h",
        final_norm="ln_f",
        attention="self_attention",
        head_size="self_attention.head_dim",
        qkv=("self_attention.query_key_value",),
        scale="self_attention.inv_norm_factor",
        attention_output="self_attention.dense",
        mlp_input=("mlp.dense_h_to_4h",),
        activation="mlp.gelu_impl",
        mlp_output="mlp.dense_4h_to_h",
        normed_residual="apply_residual_connection_post_layernorm",
    ),
    "starcoder2": Family(
        name="StarCoder2",
        model_class="Starcoder2Model",
        generating_class="Starcoder2ForCausalLM",
        norm="layer",
        gated=False,
        window="sliding_window",
        mlp_input=("mlp.c_fc",),
        activation="mlp.act",
        mlp_output="mlp.c_proj",
    ),
    "phi": Family(
        name="Phi-2",
        model_class="PhiModel",
        generating_class="PhiForCausalLM",
        norm="layer",
        gated=False,
        final_norm="final_layernorm",
        query_norm=_phi_query_norm,
        key_norm=_phi_key_norm,
        attention_output="self_attn.dense",
        mlp_norm="input_layernorm",
        mlp_input=("mlp.fc1",),
        activation="mlp.activation_fn",
        mlp_output="mlp.fc2",
        parallel_residual=True,
    ),
    "cohere": replace(_COHERE, obstacle=_cohere_obstacle),
    "cohere2": replace(
        _COHERE,
        name="Cohere 2",
        model_class="Cohere2Model",
        generating_class="Cohere2ForCausalLM",
        window="sliding_window",
        layer_types="layer_types",
        has_rope="self_attn.sliding_window",
    ),
}
