"""Lets `deepspeed.init_inference` take any `os.PathLike`, and a `config=` file as editors save it.

That function refuses both before it reaches the engine's constructor. A script may have imported it by name before
`install()`, so rebinding the name is not enough: the function object itself is given other code.
"""

import inspect
import os
from pathlib import Path
from types import FunctionType
from typing import Any

import deepspeed

from ds_ops.loading.checkpoint.files import read_json

# DeepSpeed's function, and a copy of it that keeps the stock code. Empty until the first `attach`.
_functions: dict[str, Any] = {}


def attach() -> None:
    if not _functions:
        function = inspect.unwrap(deepspeed.init_inference)
        if getattr(function, "__globals__", None) is not vars(deepspeed):
            return  # somebody's replacement, such as a mock, which decides for itself what it takes
        stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        _functions.update(public=function, stock=stock)
    _functions["public"].__code__ = init_inference.__code__


def detach() -> None:
    if _functions:
        _functions["public"].__code__ = _functions["stock"].__code__


def init_inference(model: Any, config: Any = None, **kwargs: Any) -> Any:
    """Only its code is used. That runs with DeepSpeed's globals, and so imports what it needs."""
    from ds_ops.inject.paths import call_stock

    return call_stock(model, config, kwargs)


def call_stock(model: Any, config: Any, settings: dict[str, Any]) -> Any:
    return _functions["stock"](model, settings_in(config), **_with_str_paths(settings))


def settings_in(config: Any) -> Any:
    """A new dict for a `config=` that is a dict or a file. Anything else comes back as it is."""
    if isinstance(config, str | os.PathLike):
        return _read_config(Path(os.fsdecode(config)).expanduser())
    return _with_str_paths(dict(config)) if isinstance(config, dict) else config


def _read_config(file: Path) -> dict[str, Any]:
    if not isinstance(config := read_json(file), dict):
        raise ValueError(f'{file} holds no JSON object: write the settings as in {{"dtype": "bf16"}}')
    return config


def _with_str_paths(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if type(value) is dict:
        return {key: _with_str_paths(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_str_paths, value))
    return value
