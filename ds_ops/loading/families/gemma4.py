"""Gemma 4, whose layers differ in their heads, and may share keys and values."""

from typing import Any

from ds_ops.expert_options import Routing
from ds_ops.loading.family import Family, Mixture, output_beside


def _routing(router: Any) -> Routing:
    scales = router.per_expert_scale.detach()
    return Routing(router.config.top_k_experts, logit_scale=router.scalar_root_size, expert_scales=scales)


def _key_norm(layer: Any) -> Any:
    return getattr(layer.self_attn, "k_norm", None)


def _value_norm(layer: Any) -> Any:
    return getattr(layer.self_attn, "v_norm", None)


GEMMA4 = Family(
    name="Gemma 4",
    model_class="Gemma4TextModel",
    generating_class="Gemma4ForCausalLM",
    output=output_beside,
    has_plain_attention=False,
    unrounded=("router.proj",),
    embedding_scale="embed_tokens.embed_scale",
    has_layer_inputs="hidden_size_per_layer_input",
    window="sliding_window",
    layer_types="layer_types",
    logit_softcap="final_logit_softcapping",
    query_norm="self_attn.q_norm",
    key_norm=_key_norm,
    value_norm=_value_norm,
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    mixture=Mixture(routing=_routing, router="router", is_beside_mlp=True),
    stream_scale="layer_scalar",
)
