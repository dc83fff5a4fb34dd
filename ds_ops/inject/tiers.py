"""Which tier a model can run on, and why."""

from typing import Any

import transformers
from torch import nn

from ds_ops.inject.fused.forward import FusedForward
from ds_ops.loading.families import family_of, stated_family
from ds_ops.loading.families.vision_language import VISION_LANGUAGE
from ds_ops.loading.patches import is_replaced


def transformers_models(wrapper: Any) -> list[Any]:
    """The transformers model itself, or the outermost ones in a wrapper such as PEFT's."""
    if isinstance(wrapper, transformers.PreTrainedModel):
        return [wrapper]
    children = wrapper.children() if isinstance(wrapper, nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in transformers_models(child)))


def fused_forward(model: Any) -> FusedForward | None:
    forwards = (vars(module).get("forward") for module in model.modules())
    return next((forward for forward in forwards if isinstance(forward, FusedForward)), None)


def why_no_fused_forward(model: Any) -> str | None:
    """Names what keeps a model from being given a `FusedForward`."""
    model_type = model.config.model_type
    if (stated := stated_family(model.config)) is None:
        if model_type in VISION_LANGUAGE:
            return f"a language model of type {model.config.text_config.model_type!r} is not fused in {model_type!r}"
        return f"model type {model_type!r} is not a fused family"
    family = family_of(model)
    if family is None:
        return f"{type(model.base_model).__name__} is not transformers' own {stated.name} base model"
    body = family.body_of(model)
    if isinstance(body.forward, FusedForward) or not is_replaced(body, "forward"):
        return None
    return f"{type(body).__name__}.forward was replaced: remove the patch, or load the model without a device_map"
