"""Imports and builds in real processes: first imports, races, kills, stale entries, and broken machines."""

import os
import shutil
import signal
import subprocess

import pytest

from ds_ops import jit
from ds_ops.jit import toolchain
from tests.jit.sandbox import ANSWER, ARCH, CUDA_MAJOR, UNPRIVILEGED, answer, finish, needs_cxx, needs_root, variant

pytestmark = needs_cxx

WITH_GPU = f"""
import torch
if not torch.cuda.device_count():
    torch.version.cuda, torch.cuda.device_count = "{CUDA_MAJOR}.0", lambda: 1
"""
# Takes the CPU for a GPU, up to the point where a kernel is asked for. The mean of a lone value is that value.
ATTENDING = f"""
{WITH_GPU}
import os
os.environ["DS_OPS_BACKEND"] = "fallback"
import ds_ops, sysconfig
sysconfig.get_config_vars()
from ds_ops.ops import attention_kernels, choice
choice._hardware_obstacle = lambda *_: None
attention_kernels.attend = lambda *_: ds_ops.jit.extension()
value = torch.full((1, 1, 1, 64), 3.0)
ds_ops.attention(value, value, value)
del os.environ["DS_OPS_BACKEND"]
compiler = ds_ops.jit.toolchain.cxx()
ds_ops.jit.toolchain.cxx = lambda: compiler  # Python's headers may be out of the next user's reach
{UNPRIVILEGED}
print(*(ds_ops.attention(value, value, value).mean().item() for _ in range(2)))
"""


def building(*kernels):
    return f"""
import ctypes
from ds_ops import jit
try:
    paths = jit.libraries([jit.Variant(kernel, "bfloat16") for kernel in {kernels}], {ARCH})
    print(*(ctypes.CDLL(str(path)).answer() for path in paths))
except jit.Unavailable as error:
    print(error)
"""


def as_a_user(code):
    return f"""
import ctypes, os
os.environ["DS_OPS_BACKEND"] = "fallback"
import ds_ops, sysconfig
sysconfig.get_config_vars()
del os.environ["DS_OPS_BACKEND"]
{UNPRIVILEGED}
{code}
"""


def ours(messages):
    """Without what the real torch may have to say of the machine."""
    return [line for line in messages if line.startswith("ds_ops")]


def test_the_first_import_builds_the_extension_and_says_so_once_and_later_ones_are_silent(sandbox):
    code = (
        WITH_GPU
        + "import ds_ops, sys; print({'deepspeed', 'transformers', 'torch.utils.cpp_extension'} & {*sys.modules})"
    )
    imported, messages = finish(sandbox.start(code, real_torch=True))
    assert imported == "set()"
    (message,) = ours(messages)
    assert f"compiling the extension into {sandbox.cache}" in message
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
    output, messages = finish(sandbox.start(code, real_torch=True))
    assert output == "True False"
    assert len(ours(messages)) == 1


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
    ranks = [sandbox.start(barrier + building(*order) + "print(jit.extension().__doc__)") for order in orders]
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


def test_the_next_process_compiles_a_changed_header(sandbox):
    assert finish(sandbox.start(building("decode")))[0] == str(ANSWER)
    sandbox.write("ptx/far.cuh", "#define FAR 20009")
    assert finish(sandbox.start(building("decode")))[0] == str(ANSWER + 9)


def test_the_next_process_rebuilds_a_truncated_extension_and_kernel(sandbox):
    code = building("decode") + "print(jit.extension().__doc__)"
    finish(sandbox.start(code))
    for library in sandbox.cache.rglob("*.so"):
        os.truncate(library, library.stat().st_size // 2)  # loading this would be a bus error
    assert finish(sandbox.start(code))[0] == f"{ANSWER}\ntiny"
    assert sandbox.compiled() == ["decode", "decode"]


def test_a_read_only_cache_serves_what_it_has_and_names_the_cure_for_the_rest(sandbox):
    jit.libraries([variant()], ARCH)
    sandbox.install_nvcc(f"{CUDA_MAJOR}.9")  # an entry from this compiler cannot be written, so the old one serves
    sandbox.freeze()
    served, refused = finish(sandbox.start(as_a_user(building("decode") + building("append"))))[0].splitlines()
    assert served == str(ANSWER)
    assert "(Permission denied): set DS_OPS_CACHE to a writable folder" in refused


def test_a_full_cache_is_named_and_builds_once_there_is_room(sandbox):
    sandbox.cache.mkdir()
    mount = 'mount -t tmpfs -o size=256k,mode=700 tmpfs "$DS_OPS_CACHE" && exec "$@"'
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("a process may not mount a disk of its own here")
    code = f"""
import os
os.environ["DS_OPS_BACKEND"] = "fallback"
filler = os.path.join(os.environ["DS_OPS_CACHE"], "filler")
for kernel, room in (("decode", 0), ("append", 16), ("softmax", 256)):
    with open(filler, "wb") as file:
        file.write(bytes((256 - room) << 10))
    exec({building("KERNEL")!r}.replace("KERNEL", kernel))
"""
    *refusals, served = finish(sandbox.start(code, launcher=on_a_small_disk))[0].splitlines()
    assert len(refusals) == 2 and all("No space left" in line and "set DS_OPS_CACHE" in line for line in refusals)
    assert served == str(ANSWER)
    assert sandbox.compiled() == ["append", "softmax"]


@needs_root
def test_an_images_cache_serves_another_user_at_another_path_with_no_tools_once_it_is_opened(sandbox):
    finish(sandbox.start("import os; os.umask(0o077)" + building("decode")))
    sandbox.remove_nvcc()
    sandbox.site = sandbox.site.rename(sandbox.folder / "other packages")
    cache = sandbox.cache.rename(sandbox.folder / "other cache")
    code = "import sys; sys.modules['ninja'] = None" + as_a_user(building("decode") + "print(jit.extension().__doc__)")

    closed = sandbox.start(code, DS_OPS_CACHE=str(cache), PATH="")
    assert f"closed to this user: have its owner run `chmod 755 '{cache}'`" in closed.communicate()[0]
    cache.chmod(0o755)
    assert finish(sandbox.start(code, DS_OPS_CACHE=str(cache), PATH="")) == (f"{ANSWER}\ntiny", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "cure"),
    [
        (lambda box: box.remove_nvcc(), "there is no nvcc", "set CUDA_HOME"),
        (lambda box: box.install_nvcc("11.8"), "is from CUDA 11.8.1", f"install the CUDA {CUDA_MAJOR} toolkit"),
        (lambda box: box.freeze(), "Permission denied", "set DS_OPS_CACHE to a writable folder"),
    ],
    ids=["no nvcc", "mismatched nvcc", "read-only cache"],
)
def test_a_broken_toolchain_costs_one_warning_with_the_cure_and_then_the_fallback_runs(sandbox, fault, cause, cure):
    fault(sandbox)
    output, messages = finish(sandbox.start(ATTENDING, real_torch=True))
    (warning,) = ours(messages)
    assert output == "3.0 3.0"
    assert warning.startswith("ds_ops falls back") and cause in warning and cure in warning
