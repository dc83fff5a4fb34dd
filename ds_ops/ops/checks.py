"""The limits of the kernels, and the checks of one argument.

With `attention_checks` and `cache_checks`, this is the only guard before the kernels: whatever passes cannot reach a
CUDA fault. Checks run in every decode step, so a passing one reads each attribute once and formats nothing.
"""

from itertools import pairwise
from numbers import Real
from typing import NoReturn

import torch
from torch import Tensor

from ds_ops.options import Choice

# The kernels count in int32: sums and differences of two token counts must fit, and so must the rows of a call.
TOKEN_LIMIT = 2**30
ROW_LIMIT = 2**30
MAX_BLOCK_SIZE = 2**20

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MASK_DTYPES = (torch.bool, *DTYPES)
LEAST_FACTOR, MOST_FACTOR = 1e-18, 1e18  # the product or the quotient of two still fits float32


def check_is_tensor(name: str, value: object) -> None:
    """Checks an argument before its first attribute is read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_rank(name: str, tensor: Tensor, layout: str, rank: int) -> None:
    """Checks an argument before one of its sizes is read."""
    if not isinstance(tensor, Tensor) or tensor.dim() != rank:
        check_is_tensor(name, tensor)
        refuse_rank(name, tensor, layout, rank)


def check_kind(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if tensor.dtype not in dtypes:
        refuse_dtype(name, tensor, dtypes)
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and the call runs on {device}: move it there")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not LEAST_FACTOR <= value <= MOST_FACTOR:
        raise ValueError(f"{name} must be above 0, from {LEAST_FACTOR} to {MOST_FACTOR}, not {value}")


def check_bounds(name: str, bounds: Tensor, total: int | None, device: torch.device) -> None:
    """Checks the running sum of some lengths, and its values if they are on the host."""
    check_kind(name, bounds, (torch.int32,), bounds.device if bounds.is_cpu else device)
    least = 2 if total else 1
    if bounds.dim() != 1 or not least <= len(bounds) <= TOKEN_LIMIT:
        raise ValueError(f"{name} must be [B + 1], with {least} to {TOKEN_LIMIT} entries, not {list(bounds.shape)}")
    if bounds.is_cpu:
        entries = bounds.tolist()
        if entries[0] != 0:
            raise ValueError(f"{name} must start at 0, not {entries[0]}")
        for start, stop in pairwise(entries):
            if stop < start:
                raise ValueError(f"{name} falls from {start} to {stop}: give the running sum of the lengths")
        if total is not None and entries[-1] != total:
            raise ValueError(f"{name} must end at the total of {total} tokens, not {entries[-1]}")


def check_choices(choices: Tensor, logits: Tensor) -> None:
    """Checks `Progress.choice` against logits [B, V]."""
    check_kind("the choice", choices, (torch.float64,), logits.device)
    rows, fields = len(logits), len(Choice._fields)
    if choices.shape not in ((fields,), (1, fields), (rows, fields)) or choices.stride(-1) != 1:
        raise ValueError(
            f"the choice must be [B or 1, fields] = [{rows} or 1, {fields}] with dense rows, not "
            f"{list(choices.shape)} with strides {list(choices.stride())}"
        )


def refuse_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> NoReturn:
    raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}: convert it")


def refuse_rank(name: str, tensor: Tensor, layout: str, rank: int) -> NoReturn:
    raise ValueError(f"{name} must have {rank} dimensions, [{layout}], not {tensor.dim()}: {list(tensor.shape)}")
