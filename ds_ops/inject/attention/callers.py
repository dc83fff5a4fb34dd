"""Finds the layers of a model that call transformers' attention interface, and what they need."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

_HEAD_SIZE_NAMES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_NAME_OUTSIDE_A_LOOK_UP = re.compile(r"\._attn_implementation\b(?!, \w*eager_attention_forward)")
# GPT-2 asks only whether to compute its scores in float32, as the op always does.
_NO_BRANCH_THAT_MATTERS = ("torch.", "transformers.models.gpt2.")


def callers(model: Any) -> list[Any]:
    """The modules that look their attention function up by the name in their config."""
    return [module for module in model.modules() if _look_up(module.__class__) and hasattr(module, "config")]


def eager_function(kind: type) -> Callable[..., Any] | None:
    """The function that a class of `callers` runs as "eager": each model's file has its own."""
    method = _look_up(kind)
    found = [] if method is None else [method.__globals__.get(name) for name in method.__code__.co_names]
    return next((value for value in found if inspect.isfunction(value) and "eager" in value.__name__), None)


def options_read(function: Callable[..., Any] | None) -> set[str]:
    """The keywords that an attention function may read: its parameters after the mask, and the names that it quotes."""
    if function is None:
        return set()
    code = inspect.unwrap(function).__code__
    parameters = code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount]
    return {*parameters, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())}


def branches_on_the_name(model: nn.Module) -> bool:
    """Whether a model's code may read the name of its attention implementation for more than the look-up."""
    return any(map(_reads_the_name, {type(module).__module__ for module in model.modules()}))


def has_head_sinks(layer: nn.Module) -> bool:
    """Whether a layer keeps a sink for each head, and its eager attention reads them there, as gpt-oss's does."""
    eager = eager_function(layer.__class__)
    reads_them = eager is not None and "sinks" in inspect.unwrap(eager).__code__.co_names
    return reads_them and getattr(layer, "sinks", None) is not None


def has_other_sinks(layer: nn.Module) -> bool:
    """Whether a layer has sinks of any other kind, which the op does not compute."""
    return hasattr(layer, "sink_proj") or (getattr(layer, "sinks", None) is not None and not has_head_sinks(layer))


def stated_head_size(layer: nn.Module) -> int | None:
    """The head size, if the layer has it under a usual name. Only a call tells for sure."""
    return next((size for name in _HEAD_SIZE_NAMES if isinstance(size := getattr(layer, name, None), int)), None)


@functools.cache
def _look_up(kind: type) -> FunctionType | None:
    """The method that reads the interface. A subclass is taken to call the methods that it overrides."""
    for owner in kind.__mro__:
        if owner.__module__.startswith("torch.") or owner.__module__ == "transformers.modeling_utils":
            continue
        for member in vars(owner).values():
            method = inspect.unwrap(member) if inspect.isfunction(member) else None
            if inspect.isfunction(method) and "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names:
                return method
    return None


@functools.cache
def _reads_the_name(python_module: str) -> bool:
    if python_module.startswith(_NO_BRANCH_THAT_MATTERS):
        return False
    try:
        file = sys.modules[python_module]
        source = inspect.getsource(file)
    except (KeyError, OSError, TypeError):  # no source, as in a notebook
        return True
    return bool(_NAME_OUTSIDE_A_LOOK_UP.search(source)) or any(map(_is_a_helper_that_branches, vars(file).values()))


def _is_a_helper_that_branches(function: Any) -> bool:
    """Such as transformers' builder of sparse masks, which gives only "sdpa" a bool one."""
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code is not None and "_attn_implementation" in code.co_names and "sdpa" in code.co_consts
