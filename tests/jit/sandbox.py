"""A copy of the package with tiny sources, a stand-in for nvcc and an empty cache, all in paths with spaces."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import ds_ops
from ds_ops.jit import Unavailable, Variant, toolchain

ARCH = (8, 0)
CUDA_MAJOR = int((torch.version.cuda or "13").split(".")[0])
PATIENCE = 300  # seconds after which a process is taken to hang

_KERNEL = """
#include "near.cuh"
extern "C" __attribute__((visibility("default"))) int answer() { return NEAR + FAR + DS_OPS_HEAD_SIZE + EXTRA; }
"""
_SOURCES = {
    "attention/append.cu": _KERNEL,
    "attention/decode.cu": _KERNEL,
    "attention/softmax.cu": _KERNEL,
    "attention/prefill_portable.cu": _KERNEL,
    "attention/prefill_hopper.cu": _KERNEL,
    **{
        f"layers/{name}.cu": _KERNEL.replace("near", "attention/near")
        for name in (
            "embed",
            "project",
            "project_hopper",
            "project_tiles_hopper",
            "normalize",
            "activate",
            "choose",
            "offer",
            "tree",
            "move",
            "expand",
            "round_tokens",
        )
    },
    "attention/near.cuh": '#include "ptx/far.cuh"\n#define NEAR 1000\n#ifndef EXTRA\n#define EXTRA 0\n#endif\n',
    "ptx/far.cuh": "#define FAR 20000\n",
    "ptx/unused.cuh": "",
    "bindings/module.cpp": """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ds_ops_binding", "tiny"};
PyMODINIT_FUNC PyInit_ds_ops_binding() { return PyModuleDef_Init(&definition); }
""",
}
ANSWER = 21000  # NEAR + FAR

# Compiles the source as plain C++. It notes each call, and stops half way for as long as the file `hold` exists.
_NVCC = """#!/usr/bin/env bash
if [ "$1" = --version ]; then echo "Cuda compilation tools, release RELEASE, VRELEASE.1"; exit; fi
home=$(dirname "$0")/..
kept=()
for argument; do case $argument in -I* | -D* | *.cu) kept+=("$argument") ;; esac; output=$argument; done
echo half > "$output"
basename "${kept[0]}" .cu >> "$home/calls"
while [ -e "$home/hold" ]; do sleep 0.05; done
exec c++ -x c++ -shared -fPIC "${kept[@]}" -o "$output"
"""

# All that the build asks of torch, on a machine with a GPU. The real one costs each process seconds.
_TORCH = f"""
from types import SimpleNamespace
__version__ = "{torch.__version__}"
version, cuda = SimpleNamespace(cuda="{CUDA_MAJOR}.0"), SimpleNamespace(device_count=lambda: 1)
"""

# Root may read and write anything. It goes after the imports, since Python itself may lie in root's home.
UNPRIVILEGED = """
import os
if os.geteuid() == 0:
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
"""


def has(tool):
    try:
        tool()
    except Unavailable:
        return False
    return True


needs_cxx = pytest.mark.skipif(not has(toolchain.cxx), reason="there is no C++ compiler")
needs_nvcc = pytest.mark.skipif(not has(toolchain.nvcc), reason="there is no usable nvcc")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


def variant(kernel="decode", head_size=0):
    return Variant(kernel, "bfloat16", head_size)


def answer(library):
    return ctypes.CDLL(str(library)).answer()


class Sandbox:
    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory()  # unlike pytest's folders, one that another user can reach
        self.folder = folder = Path(self._temporary.name)
        folder.chmod(0o755)
        self.site = folder / "site packages"
        self.sources = self.site / "ds_ops" / "csrc"
        self.cache = folder / "build cache"
        self.cuda_home = folder / "cuda home"
        self.hold = self.cuda_home / "hold"
        self._processes = []
        shutil.copytree(
            Path(ds_ops.__file__).parent, self.site / "ds_ops", ignore=shutil.ignore_patterns("csrc", "__pycache__")
        )
        for name, text in _SOURCES.items():
            self.write(name, text)
        self.install_nvcc(f"{CUDA_MAJOR}.0")
        (folder / "small torch").mkdir()
        (folder / "small torch" / "torch.py").write_text(_TORCH)

    def write(self, name, text):
        (self.sources / name).parent.mkdir(parents=True, exist_ok=True)
        (self.sources / name).write_text(text)

    def install_nvcc(self, release):
        nvcc = self.cuda_home / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(_NVCC.replace("RELEASE", release))
        nvcc.chmod(0o755)

    def remove_nvcc(self):
        (self.cuda_home / "bin" / "nvcc").unlink()

    def compiled(self):
        """The kernel of each compilation that has started."""
        calls = self.cuda_home / "calls"
        return sorted(calls.read_text().split()) if calls.exists() else []

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the processes hang"
            for process in self._processes:
                assert process.poll() in (None, 0, -signal.SIGKILL), process.communicate()
            time.sleep(0.05)

    def freeze(self):
        """Makes the cache read-only, to all but root."""
        self.cache.mkdir(exist_ok=True)
        for path in (*self.cache.rglob("*"), self.cache):
            path.chmod(0o555)

    def start(self, code, real_torch=False, launcher=(), **environment):
        """Starts a Python that imports this copy of the package."""
        if not real_torch:
            paths = self.folder / "small torch", *filter(None, [os.environ.get("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        return self.launch([*launcher, sys.executable, "-c", code], **environment)

    def launch(self, command, **environment):
        process = subprocess.Popen(
            command,
            cwd=self.site,
            env={**os.environ, "PYTHONSAFEPATH": "", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def close(self):
        self.hold.unlink(missing_ok=True)
        for process in self._processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            with process:
                pass
        self._temporary.cleanup()


def finish(process):
    """The output and the messages of a process that must succeed."""
    output, messages = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, messages
    return output.strip(), messages.splitlines()
