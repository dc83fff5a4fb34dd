"""Lets a model take an empty batch, on which transformers' `view(..., -1)` raises."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape)


def forward(model: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of a model's `forward`, which acts only if an argument is an empty tensor."""
    if not torch.compiler.is_compiling():
        for value in (*args, *kwargs.values()):
            if type(value) is Tensor and 0 in value.shape:
                with _InferredSizes():
                    return stock(*args, **kwargs)
    return stock(*args, **kwargs)


class _InferredSizes(TorchFunctionMode):
    """Gives the -1 in an empty shape the size that it would have if each 0 were a 1."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RESHAPES and len(args) > 1:
            tensor, *sizes = args
            shape = sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes
            if 0 in shape and -1 in shape:
                args = tensor, [_inferred(tensor.shape, shape) if size == -1 else size for size in shape]
        return function(*args, **kwargs or {})


def _inferred(old: torch.Size, new: Any) -> int:
    if old.count(0) > new.count(0):
        return 0  # the -1 stands for a dimension that is empty too
    return math.prod(size for size in old if size) // math.prod(size for size in new if size > 0)
