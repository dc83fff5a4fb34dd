"""The families whose MLPs are mixtures of experts."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import MoeModelOutputWithPast

from ds_ops.expert_options import Routing
from ds_ops.loading.family import Family, Mixture


def renormalized(router: Any) -> Routing:
    return Routing(router.top_k)


def renormalized_by_choice(router: Any) -> Routing:
    return Routing(router.top_k, renormalizes=bool(router.norm_topk_prob))


def in_groups(router: Any) -> Routing:
    return renormalized_by_choice(router)._replace(
        is_sigmoid=True,
        scale=float(router.routed_scaling_factor),
        choice_bias=router.e_score_correction_bias,
        groups=router.num_group,
        kept_groups=router.topk_group,
    )


def _optional_query_norm(layer: Any) -> Any:
    return layer.self_attn.q_norm if layer.self_attn.use_qk_norm else None


def _optional_key_norm(layer: Any) -> Any:
    return layer.self_attn.k_norm if layer.self_attn.use_qk_norm else None


def _clipping(body: Any) -> str | None:
    if body.config.clip_qkv is None:
        return None
    return "config.clip_qkv is set, and the decoder does not clip Q, K and V: use a model without it"


_QWEN3_MOE = Family(
    name="Qwen3-MoE",
    model_class="Qwen3MoeModel",
    generating_class="Qwen3MoeForCausalLM",
    output=MoeModelOutputWithPast,
    window="sliding_window",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    mixture=Mixture(routing=renormalized_by_choice),
)

WITH_EXPERTS = {
    "mixtral": Family(
        name="Mixtral",
        model_class="MixtralModel",
        generating_class="MixtralForCausalLM",
        output=MoeModelOutputWithPast,
        window="sliding_window",
        mixture=Mixture(routing=renormalized, stored_names=("w1", "w3", "w2")),
    ),
    "qwen2_moe": Family(
        name="Qwen2-MoE",
        model_class="Qwen2MoeModel",
        generating_class="Qwen2MoeForCausalLM",
        output=MoeModelOutputWithPast,
        window="sliding_window",
        layer_types="layer_types",
        mixture=Mixture(routing=renormalized_by_choice, shared="shared_expert", shared_gate="shared_expert_gate"),
    ),
    "qwen3_moe": _QWEN3_MOE,
    "glm4_moe": Family(
        name="GLM-4.5",
        model_class="Glm4MoeModel",
        generating_class="Glm4MoeForCausalLM",
        output=MoeModelOutputWithPast,
        query_norm=_optional_query_norm,
        key_norm=_optional_key_norm,
        mixture=Mixture(routing=in_groups, routes_in_float32=True, shared="shared_experts"),
    ),
    "olmoe": replace(
        _QWEN3_MOE,
        name="OLMoE",
        model_class="OlmoeModel",
        generating_class="OlmoeForCausalLM",
        norms_span_heads=True,
        runs_split=False,
        obstacle=_clipping,
        window=None,
    ),
    "gpt_oss": Family(
        name="gpt-oss",
        model_class="GptOssModel",
        generating_class="GptOssForCausalLM",
        output=MoeModelOutputWithPast,
        runs_split=False,  # AutoTP leaves each rank the sinks of all heads
        window="sliding_window",
        layer_types="layer_types",
        sinks="self_attn.sinks",
        mixture=Mixture(routing=renormalized, router="router", stored_names=("gate_up_proj", "down_proj")),
    ),
}
