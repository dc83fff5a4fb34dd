"""Casts a model as `from_pretrained(dtype=...)` would have loaded it. A plain cast also rounds what must stay exact."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn

from ds_ops.loading.families import family_of
from ds_ops.loading.weights import named_tensors


def check_cast(model: Any, dtype: torch.dtype) -> None:
    if getattr(model, "is_quantized", False) and model.dtype != dtype:
        raise ValueError(
            f"ds_ops cannot cast this {type(model).__name__} from {model.dtype} to {dtype}, because it is quantised: "
            f"pass dtype={model.dtype}, load it in {dtype}, or open its checkpoint with ds_ops.load"
        )


def cast(wrapper: nn.Module, model: Any, dtype: torch.dtype) -> None:
    """Casts `wrapper`, which is or holds the transformers model `model`."""
    if getattr(model, "is_quantized", False):
        return  # its scales have the dtypes that its kernels need
    stock = {} if dtype is torch.float32 else _stock_dtypes(model, dtype)
    # The decoder takes no wider norms, which transformers gives gpt-oss in float16 alone.
    kept = kept_in_float32(model, torch.bfloat16 if dtype is torch.float16 and family_of(model) else dtype)
    exact = set()
    for name, tensor in named_tensors(model).items():
        if name in kept or stock.get(name, torch.float32 if name.endswith("inv_freq") else dtype) is torch.float32:
            exact |= {id(tensor), id(tensor.grad)}

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.itemsize == 1:  # 8-bit floats are quantised weights
            return tensor
        return tensor.to(torch.float32 if id(tensor) in exact else dtype)

    wrapper._apply(convert)


def float32_patterns(model: Any, dtype: torch.dtype) -> list[re.Pattern[str]]:
    """They find the names of what `from_pretrained` does not round to `dtype`."""
    return [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(dtype)]


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors of a checkpoint that `from_pretrained` does not round to `dtype`."""
    if not (patterns := float32_patterns(model, dtype)):
        return set()
    computed = {name for name, _ in model.named_non_persistent_buffers(remove_duplicate=False)}
    return {name for name in named_tensors(model).keys() - computed if any(each.search(name) for each in patterns)}


def _stock_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The dtype of each tensor when transformers builds the model in `dtype`."""
    # A user's subclass may take other arguments, so its nearest stock class is built.
    kind: Any
    for kind in type(model).__mro__:
        if kind.__module__.startswith(("transformers.models.", "transformers_modules.")):
            with torch.device("meta"):
                twin = kind._from_config(copy.deepcopy(model.config), dtype=dtype)
            return {name: tensor.dtype for name, tensor in named_tensors(twin).items()}
    return {}
