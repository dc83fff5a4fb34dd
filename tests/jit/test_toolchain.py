"""Missing and mismatched tools."""

import sys
import sysconfig

import pytest
import torch

from ds_ops import jit
from ds_ops.jit import toolchain
from tests.jit.sandbox import ANSWER, ARCH, CUDA_MAJOR, answer, needs_cxx, needs_nvcc, variant

pytestmark = needs_cxx


def test_without_nvcc_any_compilers_entry_serves(sandbox):
    built = jit.libraries([variant()], ARCH)
    sandbox.remove_nvcc()
    assert jit.libraries([variant()], ARCH) == built


def test_another_compilers_entry_serves_where_this_one_fails(sandbox):
    built = jit.libraries([variant()], ARCH)
    (sandbox.cuda_home / "bin" / "nvcc").write_text(
        f'#!/bin/sh\necho "release {CUDA_MAJOR}.9, V{CUDA_MAJOR}.9.0"\n[ "$1" = --version ]\n'
    )
    assert jit.libraries([variant()], ARCH) == built


def test_missing_python_headers_are_named_before_anything_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(jit.Unavailable, match=r"Python\.h, which is missing: install Python's headers"):
        toolchain.cxx()


def test_a_cxx_with_an_open_quote_is_an_error_with_the_cure(monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(jit.Unavailable, match=r"CXX is no command line .*set CXX"):
        toolchain.cxx()


def test_without_nvcc_all_missing_variants_give_one_message_with_the_cure(sandbox):
    sandbox.remove_nvcc()
    messages = set()
    for kernel in ("decode", "append"):
        with pytest.raises(jit.Unavailable, match=r"no nvcc in .*cuda home.*toolkit and set CUDA_HOME") as failure:
            jit.libraries([variant(kernel)], ARCH)
        messages.add(str(failure.value))
    assert len(messages) == 1


def test_without_nvcc_or_a_cached_kernel_the_extension_is_not_built(sandbox):
    sandbox.remove_nvcc()
    with pytest.raises(jit.Unavailable, match="no nvcc"):
        jit.extension()
    assert not sandbox.cache.exists()


def test_without_nvcc_the_extension_is_built_for_cached_kernels(sandbox):
    jit.libraries([variant()], ARCH)
    sandbox.remove_nvcc()
    assert jit.extension().__doc__ == "tiny"


def test_an_nvcc_of_another_cuda_major_than_torchs_is_refused_with_both_versions(sandbox, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    sandbox.install_nvcc("12.8")
    with pytest.raises(jit.Unavailable, match=r"CUDA 12\.8\.1, and torch .* CUDA 13\.0: install the CUDA 13 toolkit"):
        jit.libraries([variant()], ARCH)
    assert sandbox.compiled() == []


@pytest.mark.parametrize(("release", "has_threads"), [("12.6", False), ("12.8", True), ("13.0", True)])
def test_only_an_assembler_that_has_threads_is_asked_for_them(sandbox, monkeypatch, release, has_threads):
    monkeypatch.setattr(torch.version, "cuda", release)
    sandbox.install_nvcc(release)
    assert ("--split-compile=4" in toolchain.nvcc().command) == has_threads


def test_nvcc_is_taken_from_path_when_cuda_home_is_unset(sandbox, monkeypatch):
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("PATH", str(sandbox.cuda_home / "bin"), prepend=":")
    assert toolchain.nvcc().version == f"CUDA {CUDA_MAJOR}.0.1"


@pytest.mark.parametrize(
    ("script", "message"), [("exit 1", "--version` fails"), ("echo hello", "does not name its CUDA release")]
)
def test_a_broken_nvcc_is_an_error_with_the_cure(sandbox, script, message):
    (sandbox.cuda_home / "bin" / "nvcc").write_text(f"#!/bin/sh\n{script}\n")
    with pytest.raises(jit.Unavailable, match=f"{message}: install the CUDA"):
        jit.libraries([variant()], ARCH)


def test_the_extensions_failure_is_remembered(sandbox, monkeypatch):
    for compiler in ("no-such-compiler", "c++"):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(jit.Unavailable, match=r"no C\+\+ compiler named no-such-compiler: install g\+\+"):
            jit.extension()


def test_an_extension_that_does_not_load_is_an_error_with_the_cure(sandbox):
    sandbox.write("bindings/module.cpp", "int not_a_module;")
    with pytest.raises(jit.Unavailable, match=r"does not load .*PyInit_ds_ops_binding.*delete"):
        jit.extension()


def test_ninja_is_found_beside_python_when_it_is_not_on_path(monkeypatch, tmp_path):
    package = pytest.importorskip("ninja")
    monkeypatch.setenv("PATH", str(tmp_path))
    if package.BIN_DIR:
        assert toolchain.ninja() == f"{package.BIN_DIR}/ninja"
    monkeypatch.setitem(sys.modules, "ninja", None)
    with pytest.raises(jit.Unavailable, match="pip install ninja"):
        toolchain.ninja()


@needs_nvcc
@pytest.mark.slow
def test_the_real_nvcc_builds_in_paths_with_spaces(request, monkeypatch):
    real = toolchain.nvcc()
    sandbox = request.getfixturevalue("sandbox")
    monkeypatch.setattr(toolchain, "nvcc", lambda: real)
    (library,) = jit.libraries([variant(head_size=64)], ARCH)
    assert answer(library) == ANSWER + 64
    assert sandbox.compiled() == []
