"""What every launcher needs: a variant's library, the count of launches, and memory for a result."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops import jit
from ds_ops.jit import variants
from ds_ops.options import Norm
from ds_ops.torch_compat import current_gpu, empty_on_current_gpu

launches: Counter[str] = Counter()  # by `Variant.kernel`, so that a test can prove which kernel ran


class Kernel(NamedTuple):
    name: str
    binding: Any
    scratch_bytes: int


def prepare(device: torch.device, variants_for: Callable[[tuple[int, int]], list[jit.Variant]]) -> None:
    """Compiles in parallel the variants that are needed on the device's architecture."""
    jit.extension()
    jit.libraries(list(dict.fromkeys(variants_for(arch_of(device)))), arch_of(device))


@functools.cache
def load(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int = 0,
    rows: int = 0,
    softcap: bool = False,
    alibi: bool = False,
    mask: torch.dtype | None = None,
    key_bias: torch.dtype | None = None,
    paged: bool = False,
    tree: bool = False,
    ragged: bool = False,
    fp8_cache: bool = False,
    teams: bool = False,
    weights: str | None = None,
    group: int = 0,
    latent: bool = False,
) -> Kernel:
    if rows:
        rows = variants.fitting_rows(rows, head_size, paged or tree or ragged, fp8_cache)
    mask_name, bias_name = (None if term is None else dtype_name(term) for term in (mask, key_bias))
    features = softcap, alibi, mask_name, bias_name, paged, tree, ragged, weights, group, fp8_cache, teams, latent
    variant = jit.Variant(name, dtype_name(dtype), variants.padded_head_size(head_size), rows, *features)
    extension = jit.extension()
    (library,) = jit.libraries([variant], arch_of(device))
    try:
        binding = extension.Kernel(str(library))
    except RuntimeError as error:
        raise jit.Unavailable(
            f"a kernel does not load ({error}): delete {library.parent} to have it rebuilt"
        ) from error
    return Kernel(name, binding, binding.scratch_bytes(torch.cuda.get_device_properties(device).multi_processor_count))


def is_hopper(device: torch.device) -> bool:
    return arch_of(device) == variants.HOPPER


@functools.cache
def arch_of(device: torch.device) -> tuple[int, int]:
    return jit.capability(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def empty(like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)` in less time, given the strides that it would have."""
    if like.get_device() == current_gpu():
        return empty_on_current_gpu(shape, strides, like.dtype)
    return like.new_empty(shape)


def dense_norm(norm: Norm) -> Norm:
    centred, weight, bias, eps, offset = norm
    if (weight is None or weight.is_contiguous()) and (bias is None or bias.is_contiguous()):
        return norm
    weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
    return Norm(centred, weight, bias, eps, offset)
