"""Finds the compilers and ninja. Each finder raises `Unavailable` with the cure.

`torch.utils.cpp_extension` is not asked: importing it is slow, initialises the CUDA driver (which breaks a later
fork), and finds no toolkit beside a CPU build of torch.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from typing import NamedTuple

import torch

from ds_ops.jit.errors import Unavailable

_DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
_NVCC_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # nvcc reads these itself
# A library's kernels are assembled side by side, to the same code. nvcc's own flag of this name would change the code.
_ASSEMBLER_THREADS = ("-Xptxas", "--split-compile=4")


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str  # one line, for people
    identity: str  # all that tells its output from another compiler's


def gpu_present() -> bool:
    """Whether torch sees an NVIDIA GPU. Unlike `torch.cuda.is_available`, this leaves the driver uninitialised."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def nvcc() -> Compiler:
    """The CUDA compiler: CUDA_HOME's if that is set, else the one on PATH, else the default installation's."""
    wanted = torch.version.cuda and torch.version.cuda.split(".")[0]
    cure = f"install the CUDA {wanted or '12 or 13'} toolkit and set CUDA_HOME to its folder"
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        path, searched = shutil.which(os.path.join(home, "bin", "nvcc")), f"in {os.path.join(home, 'bin')}"
    else:
        path, searched = shutil.which("nvcc") or shutil.which(_DEFAULT_NVCC), "on PATH"
    if path is None:
        raise Unavailable(f"there is no nvcc {searched}: {cure}")

    command = (os.path.abspath(path),)
    banner = _banner(command, cure)
    release = re.search(r"release (\d+)\.(\d+), V(\S+)", banner)
    if release is None:
        raise Unavailable(f"{path} does not name its CUDA release: {cure}")
    major, minor, version = release.groups()
    if wanted and major != wanted:
        raise Unavailable(f"{path} is from CUDA {version}, and torch was built for CUDA {torch.version.cuda}: {cure}")
    threads = _ASSEMBLER_THREADS if (int(major), int(minor)) >= (12, 8) else ()
    return Compiler((*command, *threads), f"CUDA {version}", repr([banner, *map(os.environ.get, _NVCC_SETTINGS)]))


def cxx() -> Compiler:
    """The extension's C++ compiler: CXX if that is set, which may hold a launcher or flags too."""
    cure = "install g++, or set CXX to a C++17 compiler"
    try:
        program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise Unavailable(f"CXX is no command line ({error}): {cure}") from error
    path = shutil.which(program)
    if path is None:
        raise Unavailable(f"there is no C++ compiler named {program}: {cure}")
    command = (os.path.abspath(path), *arguments)
    banner = _banner(command, cure)
    if not os.path.isfile(header := os.path.join(sysconfig.get_path("include"), "Python.h")):
        package = f"python{sysconfig.get_python_version()}-dev"
        raise Unavailable(f"{path} needs {header}, which is missing: install Python's headers ({package} on Debian)")
    return Compiler(command, banner.partition("\n")[0], repr([banner, *arguments]))


def ninja() -> str:
    """The path of ninja. Its Python package is asked first, since a virtual environment need not be on PATH."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    path = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if path is None:
        raise Unavailable("there is no ninja: run `pip install ninja`")
    return os.path.abspath(path)


def _banner(command: tuple[str, ...], cure: str) -> str:
    try:
        environment = {**os.environ, "LC_ALL": "C"}  # a translated banner would be another cache key
        return subprocess.check_output(
            [*command, "--version"], stderr=subprocess.DEVNULL, env=environment, text=True, errors="replace"
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"`{shlex.join(command)} --version` fails: {cure}") from error
