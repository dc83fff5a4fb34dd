"""Tells whether a model has changed, cheaply enough to ask for every token."""

import copy
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ds_ops.loading.adapters.wrappers import CHANGED_IN_PLACE, is_wrapper
from ds_ops.loading.cache_scales import SCALE_NAMES
from ds_ops.loading.patches import helpers
from ds_ops.torch_compat import global_forward_hooks, global_forward_pre_hooks, version_of

# On a GPU, the `generate` of transformers 5.17 switches between these and back in every call. They compute the same.
_EXPERTS_SETTING, _SWITCHED = "_experts_implementation_internal", ("grouped_mm", "batched_mm")


class Snapshot:
    """A model's modules, hooks, settings, and where its weights lie. The weights' values may change freely."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.modules())
        self._classes = list({type(module) for module in self._modules})
        self._helpers = [helper for kind in self._classes for helper in helpers(kind)]
        self._tensor_tables: list[dict[str, Any]] = [
            module._parameters for module in self._modules if module._parameters
        ]
        # A rotary module rewrites its own attributes as it runs, and the decoder reads them afresh.
        self._rotaries = [module for module in self._modules if hasattr(module, "rope_type")]
        self._tensor_tables += [each._buffers for each in self._modules if each._buffers and each not in self._rotaries]
        self._tables: list[Any] = [vars(model.config), global_forward_hooks, global_forward_pre_hooks]
        self._tables += [vars(module) for module in self._modules if module not in self._rotaries]
        for module in self._modules:
            self._tables += [module._modules, module._forward_hooks, module._forward_pre_hooks]
        # An attention module may gain the scales of a cache.
        self._tables += [module._buffers for module in self._modules if module._modules and not module._buffers]
        self._tables += [vars(each)[name] for each in filter(is_wrapper, self._modules) for name in CHANGED_IN_PLACE]
        self._copies = [dict(table) if isinstance(table, dict) else copy.copy(table) for table in self._tables]
        # Of the config's containers only these are read at each call, so that an edit in place counts.
        for name in ("layer_types", "rope_parameters"):
            if isinstance(entries := vars(model.config).get(name), list | dict):
                self._copies[0][name] = entries.copy()
        # The decoder has a copy of these, so a write to one is a change too.
        scales = (module._buffers.get(name) for module in self._modules for name in SCALE_NAMES)
        self._scales = [scale for scale in scales if scale is not None and not scale.is_inference()]
        self._identities = self._identify()
        self._weights = [parameter for parameter in model.parameters() if type(parameter) is Parameter]
        self._places = [weight.detach() for weight in self._weights]

    def is_current(self) -> bool:
        now, then = self._tables[0], self._copies[0]
        if now.get(_EXPERTS_SETTING) in _SWITCHED and then.get(_EXPERTS_SETTING) in _SWITCHED:
            then[_EXPERTS_SETTING] = now[_EXPERTS_SETTING]
        try:
            return (
                self._tables == self._copies  # one loop in C, which passes over values that are the same object
                and self._identify() == self._identities
                and all(map(Tensor.is_set_to, self._weights, self._places))
            )
        except (RuntimeError, ValueError):  # an attribute holds another tensor or array, and `==` gave no one answer
            return False

    def _identify(self) -> tuple[list[Any], ...]:
        return (
            [id(tensor) for table in self._tensor_tables for tensor in table.values()],
            list(map(type, self._modules)),
            [owner.forward for owner in self._classes + self._rotaries],
            [namespace.get(name) for namespace, name in self._helpers],
            [version_of(scale) for scale in self._scales],
        )
