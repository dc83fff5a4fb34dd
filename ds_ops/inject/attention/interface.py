"""Puts a model on the attention tier, through transformers' attention and mask interfaces."""

import copy
from functools import partial
from typing import Any

import transformers
from torch import nn

from ds_ops.inject import empty, generate_arguments
from ds_ops.inject.attention.callers import branches_on_the_name, callers, eager_function, has_other_sinks
from ds_ops.inject.attention.layers import LayerTally, adopt, attend
from ds_ops.inject.attention.masks import make_mask
from ds_ops.inject.whisper import methods as whisper
from ds_ops.inject.wrapping import wrap
from ds_ops.loading.families import FAMILIES, family_of
from ds_ops.loading.families.vision_language import towers
from ds_ops.loading.inspection import OWN_ATTENTION
from ds_ops.loading.patches import is_stock
from ds_ops.models.compat import CALLERS_IN_5_27

# Maps each of our names to the implementation that it replaces. That one defines the masks, and runs what we cannot.
_ORIGINALS = {f"{OWN_ATTENTION}_{original}": original for original in ("sdpa", "eager")}

# At import, so that an unpickled model finds them.
for _ours, _theirs in _ORIGINALS.items():
    transformers.AttentionInterface.register(_ours, partial(attend, _theirs))
    transformers.AttentionMaskInterface.register(_ours, partial(make_mask, _theirs))


class Alias(str):
    """A name that the interfaces look up as ours, and that also equals the name that it replaces.

    Some models ask whether their implementation is "sdpa" or "eager", and take any other for a flash or sparse
    kernel, which gets another mask or none. Under this name they take the branches that they always took.
    Other models get a plain string, because this one breaks torch.compile's graph.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), _ORIGINALS[str(self)])

    def __ne__(self, other: object) -> bool:
        return not self == other


def obstacle(model: Any) -> str | None:
    """Names what keeps a model from the attention tier, with the cure."""
    layers = callers(model)
    if not layers:
        cure = ": upgrade to transformers 5.27" if model.config.model_type in CALLERS_IN_5_27 else ""
        return f"its layers do not call the attention interface of transformers {transformers.__version__}{cure}"
    for layer in layers:
        name = original_name(layer.config)
        if name not in _ORIGINALS.values():
            return f"attn_implementation is {name!r}, and ds_ops stands in for 'sdpa' and 'eager': choose one of them"
        if name == "eager" and not is_stock(eager_function(type(layer))):
            return (
                f"the eager attention of {type(layer).__name__} is not transformers' own, and may compute anything: "
                "choose attn_implementation='sdpa'"
            )
    if all(map(has_other_sinks, layers)):
        return "every layer has attention sinks other than one for each head, which ds_ops does not compute"
    return None


def attach(model: nn.Module, *, warns: bool) -> None:
    """Switches the layers of a model that has no `obstacle`, and has had `own_configs`."""
    layers = callers(model)
    models = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    # Nothing else tells of a tower's calls, so it has a tally of its own, which warns.
    tally, tower_tally, in_tower = LayerTally(warns), LayerTally(), set(tower_layers(models[0]))
    branches = branches_on_the_name(model)
    for layer in layers:
        kind = Alias if branches or layer.config.output_attentions else str  # that flag is valid only with "eager"
        # The public setter would also switch sub-configs, whose layers may know nothing of the interface.
        layer.config._attn_implementation_internal = kind(f"{OWN_ATTENTION}_{original_name(layer.config)}")
        adopt(layer, tally if warns or layer not in in_tower else tower_tally)
    # A fused family's `forward` must stay its class's own.
    fused = {each for part in models if (family := family_of(part)) for each in (part, family.body_of(part))}
    for part in models:
        if part.config.model_type not in FAMILIES and part not in fused and callers(part):
            wrap(part, "forward", empty.forward)
            if hasattr(part, "generate"):
                wrap(part, "generate", generate_arguments.generate)
            if part.config.model_type == "whisper":
                whisper.adapt(part)


def tower_layers(model: Any) -> list[Any]:
    """The `callers` of a vision-language model that lie outside its language model."""
    return [layer for tower in towers(model).values() for layer in callers(tower)]


def is_switched(layer: Any) -> bool:
    return str(layer.config._attn_implementation) in _ORIGINALS


def original_name(config: Any) -> Any:
    """The `attn_implementation` that a config would have without ds_ops."""
    return _ORIGINALS.get(str(config._attn_implementation), config._attn_implementation)


def own_configs(model: nn.Module) -> None:
    """Gives a model copies of its configs, since every model that was built from a config shares it."""
    if (layers := callers(model)) and all(map(is_switched, layers)):
        return  # an earlier injection gave it them
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, transformers.PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))
