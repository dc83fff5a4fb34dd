"""Puts ds_ops in the place of a method of one model. Its signature shows through, and the model can be copied.

Like the bound method that it replaces, whatever stands there keeps the model alive. That is a reference cycle, which
`restore` or Python's collector ends.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

_METHODS = ("forward", "generate", "_apply")
_SHOWN = ("__module__", "__name__", "__qualname__", "__doc__")  # not the annotations, of which some do not pickle


class StandIn:
    """A replacement that has state. It passes calls on to the method of the model's class."""

    method: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self.model = model
        self.__name__ = self.method
        parameters = list(inspect.signature(getattr(type(model), self.method)).parameters.values())[1:]
        has_unnamed = any(each.kind is each.POSITIONAL_ONLY for each in parameters)
        self._names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and not has_unnamed]

    @property
    def original(self) -> Callable[..., Any]:
        return getattr(type(self.model), self.method).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads from the signature which arguments a model takes."""
        return inspect.signature(self.original)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """None if an argument has no name, or comes twice."""
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        return arguments if len(arguments) == len(args) + len(kwargs) else None

    def release(self) -> None:
        """Lets go of all that holds memory on a device."""


class _Wrapped(functools.partial):
    """Known by its class, because another wrapper around it may copy its attributes."""


def wrap(model: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the method call `wrapper(model, the present method, *args, **kwargs)`."""
    method = getattr(model, name)
    setattr(model, name, functools.update_wrapper(_Wrapped(wrapper, model, method), method, _SHOWN, ()))


def restore(model: nn.Module) -> None:
    """Takes ds_ops' methods off a model and its parts. The user's own patches stay."""
    for module in model.modules():
        for name in vars(module).keys() & _METHODS:
            method = vars(module).pop(name)
            while isinstance(method, _Wrapped):
                method = method.args[1]
            if isinstance(owner := getattr(method, "__self__", method), StandIn):
                owner.release()
            elif method != getattr(module, name, None):
                setattr(module, name, method)
