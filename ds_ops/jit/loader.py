"""What the layers below ask for: the extension module, and the variants' libraries."""

import functools
import importlib.util
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

from ds_ops.jit import builder, environment, recipes, store, toolchain
from ds_ops.jit.errors import Unavailable
from ds_ops.jit.variants import Variant

_EXCHANGE_API = "__dlpack_c_exchange_api__"
_loading = threading.Lock()
_failed_requests: dict[str, str] = {}


def extension() -> ModuleType:
    """The extension module, built or loaded once in a process. A failure is remembered too."""
    with _loading:
        outcome = _extension_or_cause()
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    return outcome


def capability(device: "torch.device | int | None" = None) -> tuple[int, int]:
    """The compute capability that a GPU's kernels are built for."""
    return recipes.STAND_IN if environment.stand_in_kilobytes() else torch.cuda.get_device_capability(device)


def libraries(variants: Sequence[recipes.KernelSpec], arch: tuple[int, int]) -> list[Path]:
    """Each variant's shared library for a compute capability. The missing ones are compiled in parallel.

    A failure is remembered, because a caller that falls back asks again at every step.
    """
    for variant in variants:
        if isinstance(variant, Variant) and not variant.runs_on(arch):
            raise Unavailable(
                f"{variant.name} does not run on compute capability {arch[0]}.{arch[1]}: "
                "the kernels need 8.0 (Ampere) or later, and the Hopper prefill needs 9.0"
            )
    request = repr(
        [arch, environment.stand_in_kilobytes(), *((variant.source, variant.defines) for variant in variants)]
    )
    if request in _failed_requests:
        raise Unavailable(_failed_requests[request])
    try:
        return builder.obtain([recipes.kernel(variant, arch) for variant in variants], toolchain.nvcc)
    except Unavailable as error:
        _failed_requests[request] = str(error)
        raise


def preload() -> None:
    """Builds or loads the extension if there is a GPU to use it on. Creates no CUDA context."""
    # An import never fails here: the first call meets the same error, and warns or raises as DS_OPS_BACKEND says.
    with suppress(Unavailable, ValueError):
        if environment.backend() != "fallback" and toolchain.gpu_present():
            extension()


@functools.cache
def _extension_or_cause() -> ModuleType | str:
    try:
        _require_kernels()
        return _import(*builder.obtain([recipes.binding()], toolchain.cxx))
    except Unavailable as error:
        return str(error)


def _require_kernels() -> None:
    """The extension is of no use unless nvcc can make kernels for it, or the cache has some."""
    try:
        toolchain.nvcc()
    except Unavailable:
        if store.kernel_count() == 0:
            raise


def _import(library: Path) -> ModuleType:
    loader = ExtensionFileLoader(recipes.BINDING, str(library))
    try:
        module = importlib.util.module_from_spec(ModuleSpec(recipes.BINDING, loader, origin=str(library)))
        loader.exec_module(module)
    except Exception as error:  # the loader's, or whatever its first look at torch raises
        if not hasattr(torch.Tensor, _EXCHANGE_API):
            raise Unavailable(
                f"torch {torch.__version__} has no Tensor.{_EXCHANGE_API}, through which the extension reads tensors: "
                "install another release of torch, or a later ds_ops"
            ) from error
        raise Unavailable(
            f"the extension does not load ({error}): delete {library.parent} to have it rebuilt, "
            "or set DS_OPS_CACHE to a folder from which programs may run"
        ) from error
    return module
