"""The one place that chooses between the CUDA kernels and the fallback, and says why."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeVar

import torch

from ds_ops import jit
from ds_ops.jit import variants
from ds_ops.jit.variants import NARROW_HEAD_SIZE, WIDE_HEAD_SIZE
from ds_ops.ops import kernels

MAX_HEAD_SIZE = WIDE_HEAD_SIZE

Need = Callable[[tuple[int, int]], list[jit.Variant]]  # gives the variants for a compute capability

_Result = TypeVar("_Result")
_noted_needs: ContextVar[list[Need] | None] = ContextVar("noted_needs", default=None)
_logger = logging.getLogger("ds_ops")
_warned: set[str] = set()
_missing: dict[tuple[torch.device, int | None, str], None] = {}  # an ordered set of device, head size and cause


class Path(NamedTuple):
    """What calls run on, and why."""

    name: Literal["cuda", "fallback"]
    reason: str


def path(device: torch.device | str, head_size: int | None = None, *, fp8_cache: bool = False) -> Path:
    """What calls on a device run on. It is "fallback" once a call of this head size (or any) has missed a kernel.

    Under DS_OPS_BACKEND=cuda it raises `jit.Unavailable` in place of that answer, as the calls would.
    The answer is for reports: each call still runs on its own kernel, if that one exists.
    """
    device = _indexed(device)
    cause = _obstacle(device, head_size, fp8_cache)
    if cause is None:
        run(jit.extension, lambda: None, device, head_size)
        causes = [why for where, size, why in list(_missing) if where == device and head_size in (None, size)]
        if not causes:
            return Path("cuda", f"the CUDA kernels run on {torch.cuda.get_device_name(device)}")
        cause = "; ".join(dict.fromkeys(causes))
    _refuse_if_forbidden(cause)
    return Path("fallback", cause)


def has_extension(device: torch.device | str) -> bool:
    """Whether calls on a device try the kernels, whichever variants are missing. It raises as `path` does."""
    return run(jit.extension, lambda: None, _indexed(device), None) is not None


def on_kernels(device: torch.device, head_size: int, fp8_cache: bool) -> bool:
    """Whether no call of this head size, or of none, has fallen back or will. Quicker than `path`, and never raises."""
    missing = any(where == device and size in (None, head_size) for where, size, _ in list(_missing))
    return not missing and _obstacle(device, head_size, fp8_cache) is None


def prepare(
    device: torch.device | str,
    dtype: torch.dtype,
    head_size: int,
    *,
    softcap: bool = False,
    alibi: bool = False,
    is_fused: bool = True,
    fp8_cache: bool = False,
    experts: bool = False,
    adapters: bool = False,
    delta: bool = False,
    latent: bool = False,
) -> None:
    """Compiles in parallel the kernels that a model will need. On the fallback there is nothing to do."""
    name = kernels.dtype_name(dtype)

    def needed(arch: tuple[int, int]) -> list[jit.Variant]:
        own = variants.model_variants(arch, name, head_size, softcap, alibi, is_fused)
        if latent:
            own = [each for each in own if each.kernel != "decode"] + variants.latent_variants(name)
        own += variants.expert_variants(name) if experts else []
        own += variants.adapter_variants(name) if adapters else []
        own += variants.delta_variants(name) if delta else []
        return variants.for_cache(own, arch, fp8_cache)

    _prepare(device, head_size, needed, fp8_cache)


def prepare_batching(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    group: int,
    *,
    softcap: bool,
    alibi: bool,
    fp8_cache: bool,
    adapters: bool = False,
    latent: bool = False,
) -> None:
    """The same for the further ones of a `Batcher`, whose model has `group` query heads to a KV head."""
    name = kernels.dtype_name(dtype)

    def needed(arch: tuple[int, int]) -> list[jit.Variant]:
        own = variants.batching_variants(arch, name, head_size, group, softcap, alibi)
        if latent:
            own = [each for each in own if each.kernel == "choose"] + variants.latent_variants(name, paged=True)
        return variants.for_cache(own + (variants.adapter_variants(name) if adapters else []), arch, fp8_cache)

    _prepare(device, head_size, needed, fp8_cache)


def prepare_quantized(
    device: torch.device | str,
    dtype: torch.dtype,
    kinds: Iterable[tuple[str, int]],
    expert_kinds: Iterable[tuple[str, int]] = (),
) -> None:
    """The same for quantised linear layers and experts. A kind is a `format` and a `group`."""
    name = kernels.dtype_name(dtype)

    def needed(arch: tuple[int, int]) -> list[jit.Variant]:
        own = [each for kind in kinds for each in variants.quantized_variants(arch, name, *kind)]
        return own + [each for kind in expert_kinds for each in variants.expert_variants(name, *kind)]

    _prepare(device, None, needed)


@contextmanager
def noting_needs() -> Iterator[list[Need]]:
    """Makes the functions above list what they would compile on a GPU, for a build ahead of time."""
    needs: list[Need] = []
    token = _noted_needs.set(needs)
    try:
        yield needs
    finally:
        _noted_needs.reset(token)


def _prepare(device: torch.device | str, head_size: int | None, needed: Need, fp8_cache: bool = False) -> None:
    if (needs := _noted_needs.get()) is None:
        device = _indexed(device)
        run(kernels.prepare, lambda *_: None, device, head_size, device, needed, fp8_cache=fp8_cache)
    elif obstacle := _head_obstacle(head_size, fp8_cache):
        warn_once(obstacle)
    else:
        needs.append(needed)


def run(
    kernel: Callable[..., _Result],
    fallback: Callable[..., _Result],
    device: torch.device,
    head_size: int | None,
    *arguments: object,
    fp8_cache: bool = False,
) -> _Result:
    """Calls `kernel` with the arguments where it can run, and `fallback` otherwise."""
    cause = _obstacle(device, head_size, fp8_cache)
    if cause is None:
        try:
            return kernel(*arguments)
        except jit.Unavailable as error:
            if jit.backend() == "cuda":
                raise
            cause = str(error)
            _missing[device, head_size, cause] = None
            warn_once(cause)
    else:
        _refuse_if_forbidden(cause)
    return fallback(*arguments)


def _obstacle(device: torch.device, head_size: int | None, fp8_cache: bool) -> str | None:
    """What rules the kernels out before any is tried."""
    backend = jit.backend()
    if backend == "fallback":
        return "DS_OPS_BACKEND=fallback is set"
    cause = _hardware_obstacle(device, head_size, fp8_cache)
    # Nobody expects CUDA kernels on a CPU, so only a GPU is worth a warning.
    if cause is not None and backend == "auto" and device.type == "cuda":
        warn_once(cause)
    return cause


@functools.cache
def _hardware_obstacle(device: torch.device, head_size: int | None, fp8_cache: bool) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device}, and the kernels need an NVIDIA GPU"
    if torch.version.hip is not None:
        return "this torch is built for ROCm, and the kernels need an NVIDIA GPU"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"{device} has compute capability {major}.{minor}, and the kernels need 8.0 or later"
    return _head_obstacle(head_size, fp8_cache)


def _head_obstacle(head_size: int | None, fp8_cache: bool) -> str | None:
    if head_size is not None and (head_size % 8 or head_size > MAX_HEAD_SIZE):
        return f"the head size is {head_size}, and the kernels take multiples of 8 up to {MAX_HEAD_SIZE}"
    if fp8_cache and head_size and (head_size % 16 or head_size > NARROW_HEAD_SIZE):  # they copy 16 bytes at a time
        takes = f"multiples of 16 up to {NARROW_HEAD_SIZE}"
        return f"the head size is {head_size}, and on an FP8 cache the kernels take {takes}"
    return None


def _indexed(device: torch.device | str) -> torch.device:
    """The device as its tensors name it: "cuda" is the current GPU."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _refuse_if_forbidden(cause: str) -> None:
    if jit.backend() == "cuda":
        raise jit.Unavailable(f"{cause}. DS_OPS_BACKEND=cuda forbids the fallback: unset it to run on PyTorch")


def warn_once(cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        _logger.warning("ds_ops falls back to PyTorch, which is slower: %s", cause)
