"""`python -m ds_ops report`."""

import argparse
import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import ds_ops
from ds_ops import jit, ops
from ds_ops.jit import environment, store, toolchain
from ds_ops.jit.variants import DTYPES

ABOUT = "show the toolchain, the build cache, the devices, and the path that calls take on each"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 if calls would raise, or if a GPU would take the fallback without "
        "DS_OPS_BACKEND=fallback. Under DS_OPS_BACKEND=cuda it is 0 only where the kernels run."
    )


def run(_: argparse.Namespace) -> int:
    _show("ds_ops", lambda: f"in {Path(ds_ops.__file__).parent}, on Python {platform.python_version()}")
    has_packages = _show("packages", lambda: ", ".join(map(release, ("ds_ops", "deepspeed", "transformers"))))
    _show("torch", lambda: f"{torch.__version__}, for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPUs'}")
    # These need not fail the report: a CPU does without them, and a filled cache without the compilers.
    _show("nvcc", lambda: _describe(toolchain.nvcc()))
    _show("c++", lambda: _describe(toolchain.cxx()))
    _show("ninja", lambda: f"{toolchain.ninja()}, {environment.jobs()} at a time")
    _show("cache", _describe_cache)
    if not _show("backend", jit.backend):
        return 1
    devices = [_show_gpu(index) for index in range(torch.cuda.device_count())] if toolchain.gpu_present() else []
    return 0 if all(devices or [_show_cpu()]) and has_packages else 1


def _show(label: str, fact: Callable[[], str]) -> bool:
    try:
        text, is_sound = fact(), True
    except (jit.Unavailable, ValueError) as error:
        text, is_sound = f"UNUSABLE: {error}", False
    print(f"{label:8} {text}", flush=True)  # the next fact may have to compile
    return is_sound


def _show_cpu() -> bool:
    _show("device", lambda: f"cpu. {_why_no_gpu()}")
    return _show("path", lambda: ": ".join(ops.path("cpu")))


def _show_gpu(index: int) -> bool:
    device = torch.device("cuda", index)
    return _show("device", lambda: _describe_gpu(device)) and _show("path", lambda: _gpu_path(device))


def release(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    if package == "ds_ops":
        return "ds_ops from a checkout"
    raise ValueError(f"{package} is not installed: install ds_ops with its dependencies")


def _describe(compiler: toolchain.Compiler) -> str:
    return f"{' '.join(compiler.command)}, {compiler.version}"


def _describe_cache() -> str:
    folder, kernels = store.root(), store.kernel_count()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return f"{folder}, with {kernels} kernels"
    if kernels:
        return f"{folder}, read-only, with {kernels} kernels"
    raise jit.Unavailable(f"nothing can be written to {folder}: set DS_OPS_CACHE to a writable folder")


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "This torch is not built for CUDA: for an NVIDIA GPU, install one that is"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}: if there is one, unset that"
    if shutil.which("nvidia-smi") is None:
        return "torch sees no GPU: if there is one, install NVIDIA's driver, or start the container with --gpus all"
    return "torch sees no GPU: if there is one, `nvidia-smi` says what is wrong with its driver"


def _describe_gpu(device: torch.device) -> str:
    try:
        gpu = torch.cuda.get_device_properties(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise jit.Unavailable(
            f"CUDA does not start on {device} ({cause}): install a driver that supports CUDA {torch.version.cuda}"
        ) from error
    return f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 30} GiB"


def _gpu_path(device: torch.device) -> str:
    path = ops.path(device)
    if path.name == "cuda":
        _require_a_kernel(jit.capability(device))
    elif jit.backend() != "fallback":
        raise jit.Unavailable(f"calls take the fallback, because {path.reason}")
    return ": ".join(path)


def _require_a_kernel(arch: tuple[int, int]) -> None:
    """The extension loads also where nvcc cannot compile, or the cache is for another GPU. So try a small kernel."""
    for dtype in DTYPES:
        try:
            jit.libraries([jit.Variant("normalize", dtype)], arch)
        except jit.Unavailable as error:
            cause = error
        else:
            return
    raise jit.Unavailable(
        f"there are no kernels for this GPU, because {cause}. "
        f"Or fill the cache elsewhere with `python -m ds_ops build --arch {arch[0]}.{arch[1]}`"
    )
