"""The engine that `init_inference` returns."""

import copy
import sys
from typing import Any
from weakref import WeakValueDictionary

from deepspeed.inference.engine import InferenceEngine
from torch import nn

from ds_ops.inject.wrapping import plain_copy, restore

_latest_engines: WeakValueDictionary[int, InferenceEngine] = WeakValueDictionary()  # by `_identity` of the model


def note_injection(engine: InferenceEngine) -> None:
    """From now on only this engine's `destroy` takes ds_ops off its model."""
    _latest_engines[_identity(engine.module)] = engine


def register_peft_hook() -> None:
    nn.modules.module.register_module_module_registration_hook(_model_for_peft)  # type: ignore[arg-type]


class InjectedEngine(InferenceEngine):
    """An engine that also has its model's attributes, such as `device` and `generate`, so that it stands in for it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config":  # the model's `generate` reads it
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> "InjectedEngine":
        """An engine around a shallow copy of the model, so that it can have a generation config of its own."""
        twin = plain_copy(self)
        vars(twin)["_modules"] = self._modules | {"module": copy.copy(self.module)}
        return twin

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own keys too, beside the engine's, which begin with "module."."""
        if any(key.startswith("module.") for key in state_dict):
            return super().load_state_dict(state_dict, *args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("peft."):
            # PEFT has looked for the adapter's layers under the engine's names, found none, and would load nothing.
            raise ValueError("PEFT cannot match an adapter's weights to an engine: pass it engine.module")
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def destroy(self) -> None:
        """Frees the graphs and the drafter, and gives the model its own methods back.

        The weights then go with the last reference to the model, and do not wait for Python's collector.
        A model that a later engine has injected stays that engine's.
        """
        if _latest_engines.get(_identity(self.module), self) is self:
            restore(self.module)


def _identity(model: nn.Module) -> int:
    """The same for a model and its shallow copies, which share their layers."""
    return id(model._modules)


def _model_for_peft(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """Makes a PEFT wrapper that is given an engine hold the engine's model.

    In an engine every weight's name begins with "module.", so PEFT would match none of an adapter's weights.
    """
    if isinstance(child, InjectedEngine) and name in ("model", "base_model"):
        is_peft = any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__)
        return child.module if is_peft else None
    return None
