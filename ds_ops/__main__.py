"""The command line: `python -m ds_ops report`, `build` and `train-drafter`."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Sequence

import torch

from ds_ops import jit, ops
from ds_ops.jit import store, toolchain
from ds_ops.jit.variants import HOPPER, model_variants
from ds_ops.training import command as training

_DTYPES = ("float16", "bfloat16", "float32")
_ARCHES_WITHOUT_GPU = [(8, 0), HOPPER]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "report":
            _report()
        elif arguments.command == "train-drafter":
            return training.run(arguments)
        else:
            _build(arguments.arch or _arches_present() or _ARCHES_WITHOUT_GPU, arguments.dtype, arguments.head_size)
    except (jit.Unavailable, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ds_ops", description="CUDA attention kernels for DeepSpeed.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "show the toolchain, the build cache, the devices, and the path that calls take on each"
    commands.add_parser("report", help=about, description=about)
    about = "compile the extension and the kernels that generation needs into the build cache; needs nvcc, but no GPU"
    build = commands.add_parser("build", help=about, description=about, epilog="Each option is a comma-separated list.")
    build.add_argument(
        "--arch", type=_list_of(_arch), help="compute capabilities (default: those of the GPUs here, else 8.0,9.0)"
    )
    build.add_argument(
        "--dtype", type=_list_of(_dtype), default="float16,bfloat16", help="models' dtypes (default: %(default)s)"
    )
    build.add_argument(
        "--head-size", type=_list_of(_head_size), default="64,128", help="models' head sizes (default: %(default)s)"
    )
    training.add_arguments(commands.add_parser("train-drafter", help=training.ABOUT, description=training.ABOUT))
    return parser


def _list_of(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _arch(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,2})\.(\d)", text)
    if match is None or int(match[1]) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability of 8.0 or later, such as 8.6 or 9.0")
    return int(match[1]), int(match[2])


def _dtype(text: str) -> str:
    if text not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(_DTYPES)}")
    return text


def _head_size(text: str) -> int:
    if not text.isdecimal() or int(text) not in range(8, ops.MAX_HEAD_SIZE + 1, 8):
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 8 from 8 to {ops.MAX_HEAD_SIZE}")
    return int(text)


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count() if toolchain.gpu_present() else 0)]


def _arches_present() -> list[tuple[int, int]]:
    return sorted({torch.cuda.get_device_capability(gpu) for gpu in _gpus()})


def _build(arches: list[tuple[int, int]], dtypes: list[str], head_sizes: list[int]) -> None:
    jit.extension()
    for arch in arches:
        wanted = (variant for dtype in dtypes for size in head_sizes for variant in model_variants(arch, dtype, size))
        libraries = jit.libraries(list(dict.fromkeys(wanted)), arch)
        print(f"{len(libraries)} kernels for compute capability {arch[0]}.{arch[1]} are ready in {store.root()}")


def _report() -> None:
    _show("torch", lambda: f"{torch.__version__}, for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPUs'}")
    _show("nvcc", lambda: _describe(toolchain.nvcc()))
    _show("c++", lambda: _describe(toolchain.cxx()))
    _show("ninja", toolchain.ninja)
    _show("cache", lambda: f"{store.root()}, with {store.kernel_count()} kernels")
    _show("backend", jit.backend)
    for device in _gpus() or [torch.device("cpu")]:
        print(f"{'device':8} {_describe_device(device)}")
        path = ops.path(device)
        print(f"{'path':8} {path.name}: {path.reason}")


def _show(label: str, fact: Callable[[], str]) -> None:
    try:
        print(f"{label:8} {fact()}")
    except jit.Unavailable as error:
        print(f"{label:8} UNUSABLE: {error}")


def _describe(compiler: toolchain.Compiler) -> str:
    return f"{' '.join(compiler.command)}, {compiler.version}"


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu (torch sees no NVIDIA GPU)"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 30} GiB"


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ds_ops").setLevel(logging.INFO)  # a build names each kernel that it compiles
    sys.exit(main())
