"""Finds hooks and patches: code that a call of a module runs beside, or in place of, the stock code."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

# transformers wraps its functions with the `kernels` package, where that is installed.
_STOCK_PACKAGES = (
    "torch.",
    "transformers.",
    "kernels.",
    "deepspeed.",
    "peft.",
    "ds_ops.models.",
    "ds_ops.ops.",
    "ds_ops.loading.quantized.",
    "ds_ops.loading.weights",
)

Helper = tuple[Mapping[str, Any], str]  # the namespace of a class or a file, and a function's name in it


def interception(name: str, module: nn.Module, has_own_forward: bool = False) -> str | None:
    """Names a patch or a hook that a call of the module would run, with the cure."""
    if is_replaced(module, "forward") and not has_own_forward:
        return f"{name}.forward was replaced: remove the patch, or load the model without a device_map"
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    # transformers leaves its hooks for `output_hidden_states` in place, and they change nothing.
    if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
        return f"{name} has a forward hook: remove it"
    return patched_code(module)


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether the instance has a patch for a method. Removing a patch often leaves the class's own method there."""
    return name in vars(module) and not is_own_method(module, name, vars(module)[name])


def is_own_method(module: nn.Module, name: str, method: Any) -> bool:
    """Whether `method` is the class's method of that name, bound to this module."""
    is_bound = isinstance(method, MethodType) and method.__self__ is module
    return is_bound and method.__func__ is getattr(type(module), name, None)


def patched_code(module: nn.Module) -> str | None:
    """Names a patch of the class's `forward`, or of a function that it calls, with the cure."""
    kind = type(module)
    if not is_stock(kind.forward):
        return f"{kind.__name__}.forward is not the stock one: remove the patch"
    for namespace, name in helpers(kind):
        helper = vars(module).get(name, namespace[name])
        if isinstance(helper, (FunctionType, MethodType, partial)) and not is_stock(helper):
            return f"{name}, which {kind.__name__} calls, is not the stock one: remove the patch"
    return None


def helpers(kind: type[nn.Module]) -> Iterator[Helper]:
    """The class's own methods and the functions of its file that `forward` names, or that those name in turn."""
    pending, seen = [kind.forward], {"forward"}
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType) or function.__module__ != kind.__module__:
            continue
        for name in function.__code__.co_names:
            namespace = vars(kind) if name in vars(kind) else function.__globals__
            if name not in seen and callable(namespace.get(name)) and not isinstance(namespace[name], type):
                seen.add(name)
                pending.append(namespace[name])
                yield namespace, name


def is_stock(function: Any) -> bool:
    """Whether a function and all that it wraps come from a known package.

    Its globals tell, and not its `__module__`, which `functools.wraps` copies to a patch.
    """
    if isinstance(function, partial):  # as DeepSpeed gives a split BLOOM its `build_alibi_tensor`
        return is_stock(function.func)
    if not isinstance(function, (FunctionType, MethodType)):
        return False
    home = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(_STOCK_PACKAGES) and (wrapped is None or is_stock(wrapped))
