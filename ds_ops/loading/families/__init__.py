"""The model families that the decoder runs."""

from dataclasses import replace
from typing import Any

import transformers
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ds_ops.loading.families.delta_nets import WITH_DELTA_NETS
from ds_ops.loading.families.experts import WITH_EXPERTS
from ds_ops.loading.families.falcon import FALCON
from ds_ops.loading.families.gemma4 import GEMMA4
from ds_ops.loading.families.gpt_like import GPT_LIKE
from ds_ops.loading.families.latent import WITH_LATENTS
from ds_ops.loading.families.llama_like import LLAMA_LIKE
from ds_ops.loading.families.vision_language import VISION_LANGUAGE, InnerFamily
from ds_ops.loading.family import Family, part

# By `config.model_type`.
FAMILIES = {
    **LLAMA_LIKE,
    **GPT_LIKE,
    **WITH_EXPERTS,
    "falcon": FALCON,
    **WITH_DELTA_NETS,
    **WITH_LATENTS,
    "gemma4_text": GEMMA4,
}

# These two run on the decoder too, though not as the whole of an injected model.
GLIDE_DRAFTER = replace(FAMILIES["llama"], name="GLIDE", cross_attention="cross_attn", glimpse="glimpse")
WHISPER_DECODER = Family(
    name="Whisper",
    model_class="WhisperModel",
    generating_class="WhisperForConditionalGeneration",
    output=BaseModelOutputWithPastAndCrossAttentions,
    norm="layer",
    gated=False,
    position_table="embed_positions",
    rotary=None,
    final_norm="layer_norm",
    layer_count="decoder_layers",
    attention_norm="self_attn_layer_norm",
    attention_output="self_attn.out_proj",
    cross_attention="encoder_attn",
    cross_attention_norm="encoder_attn_layer_norm",
    cross_attention_output="out_proj",
    mlp_norm="final_layer_norm",
    mlp_input=("fc1",),
    activation="activation_fn",
    mlp_output="fc2",
)


def family_of(model: transformers.PreTrainedModel) -> Family | None:
    """The family of a model that is built on transformers' own base class, with any head or none."""
    family, base = stated_family(model.config), model.base_model
    if family is None or type(base) is not getattr(transformers, family.model_class):
        return None
    if isinstance(family, InnerFamily) and type(part(base, family.body)) is not getattr(
        transformers, family.text_class
    ):
        return None
    return family


def stated_family(config: Any) -> Family | None:
    """The family that a config names. That of a vision-language model depends on its language model too."""
    if config.model_type in VISION_LANGUAGE:
        return VISION_LANGUAGE[config.model_type].get(config.text_config.model_type)
    return FAMILIES.get(config.model_type)


def named_family(name: str) -> Family:
    inner = (family for by_text in VISION_LANGUAGE.values() for family in by_text.values())
    [family] = [each for each in (*FAMILIES.values(), *inner, WHISPER_DECODER) if each.name == name]
    return family
