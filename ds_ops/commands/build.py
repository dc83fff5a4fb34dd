"""`python -m ds_ops build`."""

import argparse
import re
from collections.abc import Callable, Sequence

import torch

from ds_ops import jit, ops
from ds_ops.jit import store, toolchain
from ds_ops.jit.variants import DTYPES, FEATURES, HOPPER, prebuilt_variants

ABOUT = "compile the extension and the kernels that generation needs into the build cache; needs nvcc, but no GPU"

_ARCHES_WITHOUT_GPU = [(8, 0), HOPPER]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each option is a comma-separated list. DS_OPS_CACHE names the cache's folder."
    add = parser.add_argument
    add("--arch", type=_list_of(_arch), help="compute capabilities (default: those of the GPUs here, else 8.0,9.0)")
    about = "models' dtypes (default: %(default)s)"
    add("--dtype", type=_list_of(_one_of(DTYPES)), default="float16,bfloat16", help=about)
    add("--head-size", type=_list_of(_head_size), default="64,128", help="models' head sizes (default: %(default)s)")
    about = (
        "further kernels: softcap (Gemma 2), alibi (BLOOM), tree (speculation with a tree, or with over "
        f"{ops.MAX_DECODE_TOKENS - 1} drafts), paged (a block_table), ragged (cu_seqlens_q; with paged, a Batcher), "
        "fp8, int8 and int4 (quantised weights), fp8_cache, experts (plain, and in those of the three that are "
        "named), mxfp4 (gpt-oss's experts), adapters (LoRA)"
    )
    add("--features", type=_list_of(_one_of(FEATURES)), default=[], help=about)


def run(arguments: argparse.Namespace) -> int:
    jit.extension()
    for arch in arguments.arch or _arches_present() or _ARCHES_WITHOUT_GPU:
        wanted = dict.fromkeys(
            variant
            for dtype in arguments.dtype
            for size in arguments.head_size
            for variant in prebuilt_variants(arch, dtype, size, arguments.features)
        )
        libraries = jit.libraries(list(wanted), arch)
        print(f"{len(libraries)} kernels for compute capability {arch[0]}.{arch[1]} are ready in {store.root()}")
    return 0


def _arches_present() -> list[tuple[int, int]]:
    if not (toolchain.gpu_present() and torch.cuda.is_available()):
        return []
    present = sorted(set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))))
    return [arch for arch in present if arch >= (8, 0)] or present  # an old card beside a new one is no failure


def _list_of(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(choices)}")
        return text

    return parse


def _arch(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,2})\.(\d)", text)
    if match is None or int(match[1]) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability of 8.0 or later, such as 8.6 or 9.0")
    return int(match[1]), int(match[2])


def _head_size(text: str) -> int:
    if not text.isdecimal() or int(text) not in range(8, ops.MAX_HEAD_SIZE + 1, 8):
        raise argparse.ArgumentTypeError(f"{text!r} is not a multiple of 8 from 8 to {ops.MAX_HEAD_SIZE}")
    return int(text)
