"""Replaces methods of one model with ds_ops'. They keep the original's signature, and follow the model into a copy.

A replacement is stored in the model and refers to it. That is a reference cycle, which `restore` or Python's collector
ends.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel

from ds_ops.loading.patches import is_own_method

_METHODS = ("forward", "generate", "generate_batch", "_apply")
_SHOWN = ("__module__", "__name__", "__qualname__", "__doc__")  # not the annotations, of which some do not pickle


def names_after_first(function: Callable[..., Any]) -> list[str]:
    """Those of its other positional parameters. Empty if one of them cannot be given by name."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    has_unnamed = any(each.kind is each.POSITIONAL_ONLY for each in parameters)
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and not has_unnamed]


def by_names(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments by their names, or None if one has no name or comes twice."""
    arguments = dict(zip(names, args, strict=False), **kwargs)
    return arguments if len(arguments) == len(args) + len(kwargs) else None


class StandIn:
    """A replacement for a method that keeps state between calls. `original` is the method of the model's class."""

    method: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self.model = model
        self.__name__ = self.method
        self._names = names_after_first(getattr(type(model), self.method))

    @property
    def original(self) -> Callable[..., Any]:
        return getattr(type(self.model), self.method).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads from the signature which arguments a model takes."""
        return inspect.signature(self.original)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        return by_names(self._names, args, kwargs)

    def release(self) -> None:
        """Lets go of all that holds memory on a device."""


class _Wrapped(functools.partial):
    """What `wrap` makes. A marker attribute would not do, since `functools.wraps` copies it to others' wrappers."""


def wrap(model: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the method call `wrapper(model, the present method, *args, **kwargs)`."""
    setattr(model, name, _wrapped(wrapper, model, getattr(model, name)))


def _wrapped(wrapper: Callable[..., Any], model: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(_Wrapped(wrapper, model, method), method, _SHOWN, ())


def _unwrapped(method: Any) -> Any:
    while isinstance(method, _Wrapped):
        method = method.args[1]
    return method


def restore(model: nn.Module) -> None:
    """Takes ds_ops' methods off a model and its parts. The user's own patches stay."""
    for module in model.modules():
        for name in vars(module).keys() & _METHODS:
            method = _unwrapped(vars(module).pop(name))
            if isinstance(owner := getattr(method, "__self__", method), StandIn):
                owner.release()
            elif method != getattr(module, name, None):
                setattr(module, name, method)


def release(model: nn.Module) -> None:
    """Makes ds_ops' methods on a model and its parts let go of their memory. They read the model again when called."""
    for module in model.modules():
        for name in vars(module).keys() & _METHODS:
            if isinstance(method := _unwrapped(vars(module)[name]), StandIn):
                method.release()


def register_shallow_copy() -> None:
    """`copy.copy` looks for `__copy__` only in the class."""
    PreTrainedModel.__copy__ = _shallow_copy  # type: ignore[attr-defined]


def plain_copy(module: Any) -> Any:
    """What `copy.copy` makes of a module that has no `__copy__`."""
    return copy._reconstruct(module, None, *module.__reduce_ex__(4))  # type: ignore[attr-defined]


def _shallow_copy(model: Any) -> Any:
    """Binds ds_ops' methods to the copy. They would otherwise go on reading the first model's attributes."""
    inherited = getattr(super(PreTrainedModel, model), "__copy__", None)  # of a mixin, which ours would hide
    twin = inherited() if inherited else plain_copy(model)
    stand_ins = {id(each): copy.copy(each) for each in vars(model).values() if isinstance(each, StandIn)}
    for stand_in in stand_ins.values():
        stand_in.model = twin

    def rebound(name: str, method: Any) -> Any:
        if isinstance(method, _Wrapped):
            inner = method.args[1]
            own = is_own_method(model, name, inner)
            return _wrapped(method.func, twin, inner.__func__.__get__(twin) if own else rebound(name, inner))
        if id(owner := getattr(method, "__self__", None)) in stand_ins:
            return getattr(stand_ins[id(owner)], method.__name__)
        return stand_ins.get(id(method), method)

    for name in vars(model).keys() & _METHODS:
        if name in vars(twin):
            vars(twin)[name] = rebound(name, vars(twin)[name])
    return twin
