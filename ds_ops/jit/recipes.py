"""What each library is compiled from, with which flags, and the cache key that follows from them."""

import hashlib
import platform
import re
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from ds_ops.jit import environment
from ds_ops.jit.errors import Unavailable
from ds_ops.jit.variants import HOPPER

BINDING = "ds_ops_binding"
STAND_IN = (8, 0)  # the compute capability that any GPU has under DS_OPS_TEST_GPU

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_BINDING_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-ldl")
_KERNEL_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-Xcompiler", "-fPIC,-fvisibility=hidden"),
    "-lineinfo",  # source lines for profilers and sanitizers, at no cost in speed
    *("-Xptxas", "-v"),  # registers and spills, for the build log
)
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)


class KernelSpec(Protocol):
    """What a kernel's build reads of a `Variant`. To compare tunings, pass any such object with more `defines`."""

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def defines(self) -> Mapping[str, str | int]: ...


class Recipe(NamedTuple):
    """One source file that becomes one shared library."""

    name: str
    target: str  # "host", or a GPU architecture such as "sm_90a"
    key: str  # hashes all but the compiler. No path goes into it, so a cache serves a package that has moved.
    arguments: tuple[str, ...]  # the compiler's, less the output


def digest(data: bytes) -> str:
    """A hash that is short enough for a file name."""
    return hashlib.sha256(data).hexdigest()[:16]


def binding() -> Recipe:
    """The extension module, for this Python and this torch."""
    headers = (sysconfig.get_path("include"), str(Path(torch.__file__).parent / "include"))
    versions = (str(torch.__version__), sysconfig.get_config_var("SOABI"))
    return _recipe(BINDING, "host", "bindings/module.cpp", _BINDING_FLAGS, headers, versions)


def kernel(variant: KernelSpec, arch: tuple[int, int]) -> Recipe:
    """A variant, for one compute capability. It sees no header of torch or Python, so it outlives their versions."""
    code = f"{arch[0]}{arch[1]}{'a' if arch == HOPPER else ''}"  # wgmma and setmaxnreg exist only in sm_90a
    defines = (f"-D{macro}={value}" for macro, value in sorted(variant.defines.items()))
    target = f"sm_{code}"
    machine: tuple[str, ...] = ("-gencode", f"arch=compute_{code},code={target}")
    if arch == STAND_IN and (kilobytes := environment.stand_in_kilobytes()):
        # Hopper gets that PTX assembled ahead, and the driver assembles it for any other GPU.
        target = f"compute_{code}"
        machine = ("-gencode", f"arch={target},code=[sm_90,{target}]", f"-DDS_OPS_SHARED_KB={kilobytes}")
    return _recipe(variant.name, target, variant.source, (*_KERNEL_FLAGS, *machine, *defines))


def _recipe(
    name: str,
    target: str,
    source: str,
    flags: tuple[str, ...],
    headers: tuple[str, ...] = (),
    versions: tuple[str, ...] = (),
) -> Recipe:
    try:
        texts = _with_includes(SOURCES / source)
    except OSError as error:
        raise Unavailable(f"the source {error.filename} cannot be read ({error.strerror}): reinstall ds_ops") from error
    key = digest(repr(([digest(text) for text in texts], flags, versions, platform.machine())).encode())
    includes = (f"-I{folder}" for folder in (SOURCES, *headers))
    return Recipe(name, target, key, (str(SOURCES / source), *includes, *flags))


def _with_includes(source: Path) -> list[bytes]:
    """The text of a source file and of each header of ours that it reaches, so that an edit rebuilds only its users."""
    files, texts = [source.resolve()], []
    for file in files:  # grows as headers are found
        texts.append(file.read_bytes())
        for name in _INCLUDE.findall(texts[-1]):
            for header in (file.parent / name.decode(), SOURCES / name.decode()):
                if header.is_file() and header.resolve() not in files:
                    files.append(header.resolve())
    return texts
