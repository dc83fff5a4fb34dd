"""The engine that `init_inference` returns."""

from typing import Any
from weakref import WeakValueDictionary

from deepspeed.inference.engine import InferenceEngine

from ds_ops.inject.wrapping import restore

latest_engines: WeakValueDictionary[int, InferenceEngine] = WeakValueDictionary()  # by the id of the model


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

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own keys too, beside the engine's, which begin with "module."."""
        if any(key.startswith("module.") for key in state_dict):
            return super().load_state_dict(state_dict, *args, **kwargs)
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def destroy(self) -> None:
        """Frees the graphs and the drafter, and gives the model its own methods back.

        The weights then go with the last reference to the model, and do not wait for Python's collector.
        A model that a later engine has injected stays that engine's.
        """
        if latest_engines.get(id(self.module), self) is self:
            restore(self.module)
