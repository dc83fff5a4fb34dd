"""Tells whether a model has changed, cheaply enough to ask for every token."""

from typing import Any

from torch.nn import Parameter
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


class Snapshot:
    """A model's modules, hooks, settings and weight addresses. The weights' values may change freely."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.modules())
        self._classes = list({type(module) for module in self._modules})
        self._parameters = [module._parameters for module in self._modules if module._parameters]
        # A rotary module rewrites its own attributes as it runs, and the decoder reads them afresh.
        self._rotaries = [module for module in self._modules if hasattr(module, "inv_freq")]
        self._tables: list[dict[Any, Any]] = [vars(model.config), _global_forward_hooks, _global_forward_pre_hooks]
        self._tables += [vars(module) for module in self._modules if module not in self._rotaries]
        for module in self._modules:
            self._tables += [module._modules, module._forward_hooks, module._forward_pre_hooks]
        self._copies = [dict(table) for table in self._tables]
        self._identities = self._identify()

    def is_current(self) -> bool:
        try:
            # One comparison in C, which passes over values that are the same object.
            return self._tables == self._copies and self._identify() == self._identities
        except (RuntimeError, ValueError):  # an attribute holds another tensor or array, and `==` gave no one answer
            return False

    def _identify(self) -> tuple[list[Any], ...]:
        parameters = [parameter for table in self._parameters for parameter in table.values()]
        return (
            list(map(id, parameters)),
            [parameter.data_ptr() for parameter in parameters if type(parameter) is Parameter],
            list(map(type, self._modules)),
            [owner.forward for owner in self._classes + self._rotaries],
        )
