"""Imports and builds in real processes: first imports, races, kills and read-only caches."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from ds_ops import jit
from ds_ops.jit import toolchain
from tests.jit.sandbox import ANSWER, ARCH, CUDA_MAJOR, answer, finish, needs_cxx, variant

pytestmark = needs_cxx

WITH_GPU = f"""
import torch
if not torch.cuda.device_count():
    torch.version.cuda, torch.cuda.device_count = "{CUDA_MAJOR}.0", lambda: 1
"""


def building(*kernels):
    return f"""
import ctypes
from ds_ops import jit
paths = jit.libraries([jit.Variant(kernel, "bfloat16") for kernel in {kernels}], {ARCH})
print(*(ctypes.CDLL(str(path)).answer() for path in paths))
"""


def test_the_first_import_builds_the_extension_and_says_so_once_and_later_ones_are_silent(sandbox):
    code = (
        WITH_GPU
        + "import ds_ops, sys; print({'deepspeed', 'transformers', 'torch.utils.cpp_extension'} & {*sys.modules})"
    )
    imported, messages = finish(sandbox.start(code))
    assert imported == "set()"
    assert len(messages) == 1 and f"compiling the extension into {sandbox.cache}" in messages[0]
    (library,) = sandbox.cache.rglob("*.so")
    built = library.stat().st_mtime_ns

    assert finish(sandbox.start(code)) == ("set()", [])
    assert library.stat().st_mtime_ns == built


@pytest.mark.skipif(not toolchain.gpu_present(), reason="there is no GPU")
def test_the_first_import_leaves_the_cuda_driver_uninitialised(sandbox):
    # Once the driver is initialised, a forked child cannot use CUDA. Until then its calls fail with code 3.
    code = """
import ctypes, torch
status = lambda: ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
before = status()
import ds_ops
print(status() == before, torch.cuda.is_initialized())
"""
    output, messages = finish(sandbox.start(code))
    assert output == "True False"
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("gpu", "backend"),
    [(False, "auto"), (True, "fallback"), (True, "misspelt")],
    ids=["no GPU", "fallback", "misspelt"],
)
def test_an_import_builds_nothing_unless_the_kernels_can_be_used(sandbox, monkeypatch, gpu, backend):
    monkeypatch.setattr(toolchain, "gpu_present", lambda: gpu)
    monkeypatch.setenv("DS_OPS_BACKEND", backend)
    jit.preload()
    assert not sandbox.cache.exists()


def test_of_eight_ranks_that_start_at_once_one_builds_each_library_and_all_load_it(sandbox):
    barrier = """
import glob, os, time
open(f"rank-{os.getpid()}", "w").close()
while len(glob.glob("rank-*")) < 8:
    time.sleep(0.01)
"""
    orders = [("append", "decode", "softmax"), ("softmax", "decode", "append")] * 4
    ranks = [
        sandbox.start(WITH_GPU + barrier + building(*order) + "print(jit.extension().__doc__)") for order in orders
    ]
    outputs, messages = zip(*map(finish, ranks), strict=True)
    assert set(outputs) == {f"{ANSWER} {ANSWER} {ANSWER}\ntiny"}
    assert sum(map(len, messages)) == 1
    assert sandbox.compiled() == ["append", "decode", "softmax"]


def test_two_processes_compile_different_variants_at_the_same_time(sandbox):
    sandbox.hold.touch()
    processes = [sandbox.start(building(kernel)) for kernel in ("append", "decode")]
    sandbox.wait_until(lambda: sandbox.compiled() == ["append", "decode"])
    sandbox.hold.unlink()
    assert [finish(process)[0] for process in processes] == [str(ANSWER)] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")
def test_one_process_compiles_its_variants_at_the_same_time(sandbox):
    sandbox.hold.touch()
    process = sandbox.start(building("append", "decode"))
    sandbox.wait_until(lambda: sandbox.compiled() == ["append", "decode"])
    sandbox.hold.unlink()
    assert finish(process)[0] == f"{ANSWER} {ANSWER}"


def test_a_build_killed_half_way_neither_blocks_nor_spoils_the_next(sandbox):
    sandbox.hold.touch()
    victim = sandbox.start(building("decode"))
    sandbox.wait_until(sandbox.compiled)
    os.kill(victim.pid, signal.SIGKILL)  # its compiler lives on, and is still at work during the next build
    victim.wait()

    successor = sandbox.start(building("decode"))
    sandbox.wait_until(lambda: len(sandbox.compiled()) == 2)
    sandbox.hold.unlink()
    assert finish(successor)[0] == str(ANSWER)
    assert not list(sandbox.cache.glob("sm_*/*/.*"))
    assert answer(*jit.libraries([variant()], ARCH)) == ANSWER


def test_a_read_only_cache_serves_what_it_has_and_names_the_cure_for_the_rest(sandbox):
    jit.libraries([variant()], ARCH)
    sandbox.install_nvcc(f"{CUDA_MAJOR}.9")  # an entry from this compiler cannot be written, so the old one serves
    code = f"""
import ctypes, os
from ds_ops import jit
compiler = jit.toolchain.nvcc()
wanted = [jit.recipes.kernel(jit.Variant(kernel, "bfloat16"), {ARCH}) for kernel in ("decode", "append")]
if os.getuid() == 0:
    os.setuid(65534)  # root writes to any folder
print(ctypes.CDLL(str(*jit.builder.obtain(wanted[:1], lambda: compiler))).answer())
try:
    jit.builder.obtain(wanted[1:], lambda: compiler)
except jit.Unavailable as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as cache:  # unlike pytest's folders, one that another user can reach
        shutil.copytree(sandbox.cache, cache, dirs_exist_ok=True)
        for path in [*Path(cache).rglob("*"), Path(cache)]:
            path.chmod(0o555)
        output, _ = finish(sandbox.start(code, DS_OPS_CACHE=cache, CUDA_VISIBLE_DEVICES=""))
    served, refused = output.splitlines()
    assert served == str(ANSWER)
    assert "(Permission denied): set DS_OPS_CACHE to a writable folder" in refused
