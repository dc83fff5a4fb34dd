"""The families in which most layers have a gated delta net, and the others attention with gated heads."""

from dataclasses import replace
from typing import Any

from transformers.modeling_outputs import MoeModelOutputWithPast

from ds_ops.loading.families.experts import renormalized, renormalized_by_choice
from ds_ops.loading.family import Family, Mixture


def unknown_delta_net(body: Any) -> str | None:
    nets = [layer.linear_attn for layer in body.layers if hasattr(layer, "linear_attn")]
    if len(nets) == len(body.layers):
        return "no layer has attention, by which the decoder counts a cache's tokens: use a model with such a layer"
    if any(net.activation not in ("silu", "swish") for net in nets):
        return "config.hidden_act is not 'silu', which the decoder's delta nets apply: use a model that has it"
    return None


_QWEN3_5 = Family(
    name="Qwen3.5",
    model_class="Qwen3_5TextModel",
    generating_class="Qwen3_5ForCausalLM",
    norm="rms_from_one",
    has_plain_attention=False,
    gates_attention=True,
    unrounded=("in_proj_a", "in_proj_b", "in_proj_ba"),
    obstacle=unknown_delta_net,
    layer_types="layer_types",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    delta_inputs=tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
)
_MIXTURE = Mixture(routing=renormalized, shared="shared_expert", shared_gate="shared_expert_gate")

WITH_DELTA_NETS = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        name="Qwen3.5-MoE",
        model_class="Qwen3_5MoeTextModel",
        generating_class="Qwen3_5MoeForCausalLM",
        output=MoeModelOutputWithPast,
        mixture=_MIXTURE,
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        name="Qwen3-Next",
        model_class="Qwen3NextModel",
        generating_class="Qwen3NextForCausalLM",
        output=MoeModelOutputWithPast,
        delta_inputs=("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
        mixture=replace(_MIXTURE, routing=renormalized_by_choice),
    ),
}
