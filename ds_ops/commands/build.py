"""`python -m ds_ops build`."""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ds_ops import jit, ops
from ds_ops.batching.speculation.settings import KEYWORDS
from ds_ops.commands import options
from ds_ops.commands.console import importing_deepspeed
from ds_ops.jit import store, toolchain
from ds_ops.jit.variants import DTYPES, FEATURES, HOPPER, prebuilt_variants
from ds_ops.ops.choice import Need

ABOUT = "compile the extension and the kernels that generation needs into the build cache; needs nvcc, but no GPU"

_ARCHES_WITHOUT_GPU = [(8, 0), HOPPER]
_FOR_A_MODEL = "weights", "cache", "adapter", *KEYWORDS


class _Default(str):
    """The text of an option that the user has left out."""


class _Chosen(list[Any]):
    """The values of an option that the user has given."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The first four options are comma-separated lists. Those after --for need it, and are the same as serve's. "
        "DS_OPS_CACHE names the cache's folder."
    )
    add = parser.add_argument
    arches, dtypes, features = _list_of(_arch), _list_of(_one_of(DTYPES)), _list_of(_one_of(FEATURES))
    add("--arch", type=arches, help="compute capabilities (default: those of the GPUs here, else 8.0,9.0)")
    about = "models' dtypes (default: %(default)s; with --for, the one that serve takes on a GPU)"
    add("--dtype", type=dtypes, default=_Default("float16,bfloat16"), help=about)
    about = "models' head sizes (default: %(default)s)"
    add("--head-size", type=_list_of(_head_size), default=_Default("64,128"), help=about)
    about = (
        "further kernels: softcap (Gemma 2), alibi (BLOOM), tree (speculation with a tree, or with over "
        f"{ops.MAX_DECODE_TOKENS - 1} drafts), paged (a block_table), ragged (cu_seqlens_q; with paged, a Batcher), "
        "fp8, int8 and int4 (quantised weights), fp8_cache, experts (plain, and in those of the three that are "
        "named), mxfp4 (gpt-oss's experts), adapters (LoRA), delta (delta nets), latent (latent attention)"
    )
    add("--features", type=features, default=[], help=about)
    about = "compile just what this model needs to generate and to be served; only its config.json is read"
    add("--for", dest="model", metavar="MODEL", help=about)
    options.add_format_options(parser)
    options.add_adapter_option(parser, "whose folder is not read")
    options.add_speculation_options(parser)
    for name, kind in {"arch": arches, "dtype": dtypes, "features": features}.items():
        add(f"--{name[0]}", dest=name, type=kind, help=argparse.SUPPRESS)  # abbreviations that later flags would spoil


def run(arguments: argparse.Namespace) -> int:
    needs = _general_needs(arguments) if arguments.model is None else _model_needs(arguments)
    jit.extension()
    for arch in arguments.arch or _arches_present() or _ARCHES_WITHOUT_GPU:
        libraries = jit.libraries(list(dict.fromkeys(variant for need in needs for variant in need(arch))), arch)
        print(f"{len(libraries)} kernels for compute capability {arch[0]}.{arch[1]} are ready in {store.root()}")
    return 0


def _general_needs(arguments: argparse.Namespace) -> list[Need]:
    for name in _FOR_A_MODEL:
        if vars(arguments)[name] is not None:
            raise ValueError(f"--{name.replace('_', '-')} describes one model: give --for MODEL too, or use --features")
    return [
        partial(prebuilt_variants, dtype=dtype, head_size=size, features=arguments.features)
        for dtype in arguments.dtype
        for size in arguments.head_size
    ]


def _model_needs(arguments: argparse.Namespace) -> list[Need]:
    if arguments.features or isinstance(arguments.head_size, _Chosen):
        raise ValueError("--for finds the head sizes and features itself: leave out --head-size and --features")
    with importing_deepspeed():
        from ds_ops.commands.model_needs import model_needs

    dtypes = arguments.dtype if isinstance(arguments.dtype, _Chosen) else [None]
    return [need for dtype in dtypes for need in model_needs(arguments, dtype)]


def _arches_present() -> list[tuple[int, int]]:
    if not (toolchain.gpu_present() and torch.cuda.is_available()):
        return []
    present = sorted(set(map(jit.capability, range(torch.cuda.device_count()))))
    return [arch for arch in present if arch >= (8, 0)] or present  # an old card beside a new one is no failure


def _list_of(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    def parse_all(text: str) -> list[object]:
        values = dict.fromkeys(parse(item.strip()) for item in text.split(","))
        return list(values) if isinstance(text, _Default) else _Chosen(values)

    return parse_all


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
