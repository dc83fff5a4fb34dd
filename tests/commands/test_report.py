"""`python -m ds_ops report`."""

import functools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from ds_ops import jit
from ds_ops.__main__ import main
from ds_ops.jit import toolchain
from ds_ops.ops import choice
from tests.jit.sandbox import CUDA_MAJOR, needs_cxx


@pytest.fixture
def report(capsys):
    def run():
        status = main(["report"])
        return status, dict(line.partition(" ")[::2] for line in capsys.readouterr().out.splitlines())

    return run


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for a GPU, on which nothing is launched."""
    card = SimpleNamespace(name="A100", major=8, minor=0, total_memory=40 << 30)
    monkeypatch.setattr(torch.version, "cuda", f"{CUDA_MAJOR}.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (card.major, card.minor))
    monkeypatch.setattr(choice, "_hardware_obstacle", functools.cache(choice._hardware_obstacle.__wrapped__))
    monkeypatch.setattr(choice, "_missing", {})
    monkeypatch.setattr(choice, "_warned", set())
    return card


def test_with_no_gpu_it_gives_each_cure_and_passes(sandbox, no_gpu, report, monkeypatch):
    sandbox.remove_nvcc()
    sandbox.cache.mkdir()
    sandbox.cache.chmod(0o777)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("MAX_JOBS", "x")
    status, lines = report()
    assert status == 0 and "MAX_JOBS is 'x': set it" in lines["ninja"]
    assert "set CUDA_HOME" in lines["nvcc"] and "set CXX" in lines["c++"] and "set DS_OPS_CACHE" in lines["cache"]
    assert lines["path"].strip().startswith("fallback: ")


def test_a_cache_that_cannot_be_made_has_its_cure(sandbox, no_gpu, report):
    sandbox.cache.write_text("a file")
    assert "set DS_OPS_CACHE to a writable folder" in report()[1]["cache"]


@pytest.mark.parametrize(
    ("cuda", "visible", "cure"),
    [(None, None, "install one that is"), ("13.0", "", "unset that"), ("13.0", None, "--gpus all")],
)
def test_it_says_how_to_get_a_gpu_that_torch_does_not_see(no_gpu, report, monkeypatch, cuda, visible, cure):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert cure in report()[1]["device"]


@pytest.mark.parametrize(
    ("backend", "line", "message"), [("gpu", "backend", "set it to auto"), ("cuda", "path", "need an NVIDIA GPU")]
)
def test_it_fails_where_calls_would(no_gpu, report, monkeypatch, backend, line, message):
    monkeypatch.setenv("DS_OPS_BACKEND", backend)
    status, lines = report()
    assert status == 1 and message in lines[line]


@needs_cxx
def test_a_gpu_passes_with_nvcc_and_later_without_it(sandbox, gpu, report):
    for _ in range(2):
        status, lines = report()
        assert (status, lines["path"].strip()) == (0, "cuda: the CUDA kernels run on A100")
        (sandbox.cuda_home / "bin" / "nvcc").unlink(missing_ok=True)


@pytest.mark.parametrize(("backend", "expected"), [("auto", 1), ("cuda", 1), ("fallback", 0)])
def test_a_gpu_that_takes_the_fallback_unasked_fails_it(sandbox, gpu, report, monkeypatch, backend, expected):
    sandbox.remove_nvcc()
    monkeypatch.setenv("DS_OPS_BACKEND", backend)
    status, lines = report()
    assert status == expected and ("set CUDA_HOME" in lines["path"]) == bool(expected)


@needs_cxx
def test_a_cache_for_another_gpu_fails_it_with_the_command_that_fills_it(sandbox, gpu, report):
    jit.libraries([jit.Variant("normalize", "float16")], (8, 0))
    sandbox.remove_nvcc()
    gpu.minor = 6
    status, lines = report()
    assert status == 1 and "python -m ds_ops build --arch 8.6" in lines["path"]


def test_a_driver_that_is_too_old_fails_it_with_the_cure(gpu, report, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(side_effect=RuntimeError("The driver is too old")))
    status, lines = report()
    assert status == 1 and "(The driver is too old): install a driver" in lines["device"]


@pytest.mark.skipif(not toolchain.gpu_present(), reason="there is no GPU")
def test_it_passes_on_this_machines_gpu(report, monkeypatch):
    monkeypatch.setattr(choice, "_missing", {})
    status, lines = report()
    assert status == 0 and lines["path"].strip().startswith("cuda: ")
