"""The families with latent attention."""

from dataclasses import replace
from typing import Any

from ds_ops.expert_options import Routing
from ds_ops.loading.families.experts import in_groups
from ds_ops.loading.family import Family, Mixture, output_beside

_METHODS = ("greedy", "group_limited_greedy")


def _deepseek_v2_routing(router: Any) -> Routing:
    routing = Routing(router.top_k, renormalizes=False, scale=float(router.routed_scaling_factor))
    if router.topk_method == "greedy":
        return routing
    return routing._replace(groups=router.num_group, kept_groups=router.topk_group)


def _unknown_attention(body: Any) -> str | None:
    attention = body.layers[0].self_attn
    if attention.num_key_value_groups != 1:
        return "config.num_key_value_heads is not num_attention_heads, as latent attention needs: make them agree"
    if 2 * len(body.rotary_emb.inv_freq) != attention.qk_rope_head_dim:
        return "the rope does not turn all of config.qk_rope_head_dim: make head_dim agree with it"
    return None


def _unknown_in_v2(body: Any) -> str | None:
    if any(vars(module).get("topk_method", _METHODS[0]) not in _METHODS for module in body.modules()):
        return f"config.topk_method is neither {' nor '.join(map(repr, _METHODS))}: choose one of them"
    return _unknown_attention(body)


def _adjacent_pairs(_: Any) -> str:
    return "adjacent"


def _configured_pairs(attention: Any) -> str:
    return "adjacent, then split" if attention.config.rope_interleave else "halves"


_DEEPSEEK_V3 = Family(
    name="DeepSeek-V3",
    model_class="DeepseekV3Model",
    generating_class="DeepseekV3ForCausalLM",
    output=output_beside,
    has_plain_attention=False,
    unrounded=("kv_b_proj",),
    obstacle=_unknown_attention,
    head_size="self_attn.qk_head_dim",
    qkv=("self_attn.q_proj", "self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
    latent_pairs=_configured_pairs,
    mixture=Mixture(routing=in_groups, routes_in_float32=True, shared="shared_experts"),
)

WITH_LATENTS = {
    "deepseek_v2": replace(
        _DEEPSEEK_V3,
        name="DeepSeek-V2",
        model_class="DeepseekV2Model",
        generating_class="DeepseekV2ForCausalLM",
        obstacle=_unknown_in_v2,
        latent_pairs=_adjacent_pairs,
        mixture=Mixture(routing=_deepseek_v2_routing, routes_in_float32=True, shared="shared_experts"),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe_lite": replace(
        _DEEPSEEK_V3,
        name="GLM-4.7-Flash",
        model_class="Glm4MoeLiteModel",
        generating_class="Glm4MoeLiteForCausalLM",
    ),
}
