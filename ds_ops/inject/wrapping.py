"""Wraps a method of one model, so that its signature shows through, and the model can be copied and pickled."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(model: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the method call `wrapper(model, the present method, *args, **kwargs)`, unless it does so already."""
    method = getattr(model, name)
    wrappers = getattr(method, "_ds_ops_wrappers", ())
    if wrapper not in wrappers:
        wrapped: Any = functools.update_wrapper(functools.partial(wrapper, model, method), method)
        wrapped._ds_ops_wrappers = (*wrappers, wrapper)
        setattr(model, name, wrapped)
