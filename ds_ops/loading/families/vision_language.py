"""Language models inside vision-language models. The modules around them stay transformers' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ds_ops.loading.families.delta_nets import WITH_DELTA_NETS, unknown_delta_net
from ds_ops.loading.families.gemma4 import GEMMA4
from ds_ops.loading.families.llama_like import LLAMA_LIKE
from ds_ops.loading.family import Family

_BODY = "language_model"


@dataclass(frozen=True, kw_only=True)
class InnerFamily(Family):
    """Its classes are those of the whole model, and its body is the language model."""

    text_class: str  # transformers' class for the body
    has_axes: bool = False  # M-RoPE: a token has a position in time, in height and in width
    has_built_masks: bool = False  # the body is given a mask for each layer type, in which images attend both ways
    ahead_needs_window: bool = False  # they do so in sliding layers alone
    has_deepstack: bool = False  # image features also join the residual stream after the first layers


def _inside(name: str, prefix: str, text: Family, /, **traits: Any) -> InnerFamily:
    whole: dict[str, Any] = {
        "name": f"{text.name} in {name}",
        "model_class": f"{prefix}Model",
        "generating_class": f"{prefix}ForConditionalGeneration",
        "body": _BODY,
        # The whole model's head is a plain product, unless `traits` say otherwise.
        "logit_scale": 1.0,
        "logit_softcap": None,
    }
    return InnerFamily(**vars(text) | whole | traits, text_class=text.model_class)


def _around_any(name: str, prefix: str) -> dict[str, InnerFamily]:
    """For a model that builds whichever language model its config names, and never restarts a sequence."""
    return {kind: _inside(name, prefix, text) for kind, text in LLAMA_LIKE.items() if text.restart_length is None}


def _changing_rope(body: Any) -> str | None:
    kind = body.rotary_emb.rope_type
    if "dynamic" in kind or kind == "longrope":
        return f"rope_type is {kind!r}, and the decoder's M-RoPE has fixed frequencies: choose 'default' or 'yarn'"
    return None


def _unknown_in_qwen3_5(body: Any) -> str | None:
    return unknown_delta_net(body) or _changing_rope(body)


def _around_delta_nets(kind: str, prefix: str) -> dict[str, InnerFamily]:
    text = WITH_DELTA_NETS[kind]
    name = f"multimodal {text.name}"
    return {kind: _inside(text.name, prefix, text, name=name, has_axes=True, obstacle=_unknown_in_qwen3_5)}


_GEMMA4 = _inside(
    "Gemma 4",
    "Gemma4",
    GEMMA4,
    name="multimodal Gemma 4",
    has_built_masks=True,
    ahead_needs_window=True,
    logit_softcap="text_config.final_logit_softcapping",
)
_QWEN2_5 = replace(LLAMA_LIKE["qwen2"], model_class="Qwen2_5_VLTextModel", obstacle=_changing_rope)
_QWEN3 = replace(
    LLAMA_LIKE["qwen3"], model_class="Qwen3VLTextModel", obstacle=_changing_rope, window=None, layer_types=None
)

# By the `model_type` of the config, and then by that of its `text_config`.
VISION_LANGUAGE = {
    "gemma3": {"gemma3_text": _inside("Gemma 3", "Gemma3", LLAMA_LIKE["gemma3_text"], has_built_masks=True)},
    "mistral3": _around_any("Mistral 3", "Mistral3"),
    "llava": _around_any("LLaVA", "Llava"),
    "qwen2_5_vl": {"qwen2_5_vl_text": _inside("Qwen2.5-VL", "Qwen2_5_VL", _QWEN2_5, has_axes=True)},
    "qwen3_vl": {"qwen3_vl_text": _inside("Qwen3-VL", "Qwen3VL", _QWEN3, has_axes=True, has_deepstack=True)},
    "qwen3_5": _around_delta_nets("qwen3_5_text", "Qwen3_5"),
    "qwen3_5_moe": _around_delta_nets("qwen3_5_moe_text", "Qwen3_5Moe"),
    "gemma4": {"gemma4_text": _GEMMA4},
}
# A checkpoint of these may lack the tower, and is then a model of text. This is in the names of the tower's tensors.
OPTIONAL_TOWERS = {"qwen3_5": "visual.", "qwen3_5_moe": "visual."}


def towers(model: Any) -> dict[str, Any]:
    """The modules beside the language model, by their names in the base model. A model of text alone has none."""
    if model.config.model_type not in VISION_LANGUAGE:
        return {}
    return {name: child for name, child in model.base_model.named_children() if name != _BODY}


@contextmanager
def towers_kept_whole(model: Any, device: torch.device) -> Iterator[None]:
    """Hides the towers from AutoTP, which would split their heads by the language model's numbers."""
    hidden = towers(model)
    for name in hidden:
        setattr(model.base_model, name, None)
    try:
        yield
    finally:
        for name, tower in hidden.items():
            setattr(model.base_model, name, tower)
    for tower in hidden.values():
        tower.to(device)
