"""Falcon, whose config chooses among several kinds of layer."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ds_ops.loading.family import Family
from ds_ops.models.compat import FALCON_REPEATS_KV, FALCON_SCALE


def _has_two_norms(config: Any) -> bool:
    return config.new_decoder_architecture and config.num_ln_in_parallel_attn == 2


def _attention_norm(layer: Any) -> Any:
    return layer.ln_attn if _has_two_norms(layer.config) else layer.input_layernorm


def _mlp_norm(layer: Any) -> Any:
    if _has_two_norms(layer.config):
        return layer.ln_mlp
    return layer.input_layernorm if layer.config.parallel_attn else layer.post_attention_layernorm


def _obstacle(body: Any) -> str | None:
    config = body.config
    if config.alibi or body.use_alibi:
        return "config.alibi is set, whose terms Falcon rounds to bfloat16, unlike the decoder: use a model with rope"
    if config.new_decoder_architecture and not config.parallel_attn:
        return "config.new_decoder_architecture is set without parallel_attn, which it needs: set both"
    if FALCON_REPEATS_KV and config.new_decoder_architecture and config.num_kv_heads != config.num_attention_heads:
        return (
            "config.new_decoder_architecture is set, under which this release caches K and V for each query head: "
            "upgrade to transformers 5.27"
        )
    return None


FALCON = Family(
    name="Falcon",
    model_class="FalconModel",
    generating_class="FalconForCausalLM",
    output=BaseModelOutputWithPastAndCrossAttentions,
    norm="layer",
    qkv_by_head=True,
    gated=False,
    obstacle=_obstacle,
    embedding="word_embeddings",
    layers="h",
    final_norm="ln_f",
    attention_norm=_attention_norm,
    attention="self_attention",
    head_size="self_attention.head_dim",
    qkv=("self_attention.query_key_value",),
    scale=FALCON_SCALE,
    attention_output="self_attention.dense",
    mlp_norm=_mlp_norm,
    mlp_input=("mlp.dense_h_to_4h",),
    activation="mlp.act",
    mlp_output="mlp.dense_4h_to_h",
    parallel_residual="config.parallel_attn",
)
