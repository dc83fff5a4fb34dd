"""Keeps the names under which earlier releases pickled an injected model, so that such a file still loads."""

import sys

from ds_ops.inject import attention, whisper
from ds_ops.inject.attention import interface, layers, limits
from ds_ops.inject.fused import drafting, forward, generate, own_loop
from ds_ops.inject.whisper import methods, steps
from ds_ops.loading import family
from ds_ops.loading.families import experts

MOVED_MODULES = {
    "ds_ops.inject.attention_limits": limits,
    "ds_ops.inject.drafting": drafting,
    "ds_ops.inject.forward": forward,
    "ds_ops.inject.generate": generate,
    "ds_ops.inject.interface": interface,
    "ds_ops.inject.own_loop": own_loop,
    "ds_ops.inject.whisper_steps": steps,
    "ds_ops.models.family": family,
}


def register() -> None:
    sys.modules.update(MOVED_MODULES)
    # These two modules have become packages.
    vars(attention).update(LayerTally=layers.LayerTally)
    vars(whisper).update(_generate=methods._generate, _encode=methods._encode)
    routings = experts.renormalized, experts.renormalized_by_choice, experts.in_groups
    vars(experts).update({f"_{each.__name__}": each for each in routings})
