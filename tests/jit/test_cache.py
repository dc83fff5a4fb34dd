"""When a library comes from the cache, and when it is built again."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ds_ops import jit
from ds_ops.jit import recipes, store
from tests.jit.sandbox import ANSWER, ARCH, CUDA_MAJOR, answer, needs_cxx, variant

pytestmark = needs_cxx


def library(spec=None, arch=ARCH):
    (path,) = jit.libraries([spec or variant()], arch)
    return path


def test_libraries_come_in_the_order_asked_and_each_is_compiled_once(sandbox):
    sizes = [64, 16, 64, 128]
    for _ in range(2):
        paths = jit.libraries([variant(head_size=size) for size in sizes], ARCH)
        assert [answer(path) for path in paths] == [ANSWER + size for size in sizes]
    assert len(sandbox.compiled()) == 3


@pytest.mark.parametrize(
    ("file", "old", "new", "change"),
    [
        ("attention/decode.cu", "return ", "return 5 + ", 5),
        ("attention/near.cuh", "1000", "1007", 7),
        ("ptx/far.cuh", "20000", "20009", 9),
    ],
    ids=["source", "header", "header of a header"],
)
def test_an_edit_is_compiled(sandbox, file, old, new, change):
    assert answer(library()) == ANSWER
    sandbox.write(file, (sandbox.sources / file).read_text().replace(old, new))
    assert answer(library()) == ANSWER + change


def test_an_edit_to_a_file_that_a_kernel_does_not_include_costs_no_build(sandbox):
    before = library()
    sandbox.write("ptx/unused.cuh", "// edited")
    sandbox.write("attention/append.cu", "// edited")
    assert library() == before
    assert sandbox.compiled() == ["decode"]


def test_extra_defines_give_a_library_of_their_own(sandbox):
    plain = variant()
    tuned = SimpleNamespace(name=plain.name, source=plain.source, defines={**plain.defines, "EXTRA": 3})
    assert [answer(path) for path in jit.libraries([plain, tuned], ARCH)] == [ANSWER, ANSWER + 3]


def test_another_flag_architecture_or_compiler_is_another_build(sandbox, monkeypatch):
    paths = {library(), library(arch=(8, 6))}
    monkeypatch.setattr(recipes, "_KERNEL_FLAGS", (*recipes._KERNEL_FLAGS, "-g"))
    paths.add(library())
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    paths.add(library())
    sandbox.install_nvcc(f"{CUDA_MAJOR}.9")
    paths.add(library())
    assert len(paths) == len(sandbox.compiled()) == 5


def test_another_torch_rebuilds_the_binding_and_no_kernel(sandbox, monkeypatch):
    binding, kernel = recipes.binding(), recipes.kernel(variant(), ARCH)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert recipes.binding().key != binding.key
    assert recipes.kernel(variant(), ARCH).key == kernel.key


def test_a_cache_still_serves_after_it_and_the_package_have_moved(sandbox, monkeypatch):
    library()
    monkeypatch.setattr(recipes, "SOURCES", sandbox.sources.rename(sandbox.folder / "moved sources"))
    monkeypatch.setenv("DS_OPS_CACHE", str(sandbox.cache.rename(sandbox.folder / "moved cache")))
    assert answer(library()) == ANSWER
    assert sandbox.compiled() == ["decode"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        Path.unlink,
    ],
    ids=["truncated", "zeroed", "deleted"],
)
def test_a_damaged_library_is_rebuilt(sandbox, damage):
    damage(library())
    assert answer(library()) == ANSWER
    assert len(sandbox.compiled()) == 2


def test_a_cache_that_cannot_be_made_is_an_error_with_the_cure(sandbox):
    sandbox.cache.write_text("a file")
    with pytest.raises(jit.Unavailable, match=r"build cache, and it cannot be built there .*set DS_OPS_CACHE"):
        library()


@pytest.mark.parametrize("complaint", ["No space left on device", "Disk quota exceeded"])
def test_a_compiler_that_runs_out_of_space_is_not_blamed_and_leaves_no_entry(sandbox, complaint):
    sandbox.write("attention/decode.cu", f"#error {complaint}")
    with pytest.raises(jit.Unavailable, match=rf"{complaint}.*TMPDIR.*set DS_OPS_CACHE"):
        library()
    assert [path.name for path in sandbox.cache.glob("*/*/*")] == ["lock"]


def test_a_compile_error_is_quoted_and_not_tried_again_until_the_next_process(sandbox):
    sandbox.write("attention/decode.cu", "#error the kernel is broken")
    for _ in range(2):
        with pytest.raises(jit.Unavailable, match=r"(?s)decode-bfloat16 does not compile.*the kernel is broken"):
            library()
    assert sandbox.compiled() == ["decode"]
    assert store.kernel_count() == 0
    assert answer(library(variant("append"))) == ANSWER


def test_missing_sources_are_an_error_with_the_cure(sandbox):
    shutil.rmtree(sandbox.sources)
    with pytest.raises(jit.Unavailable, match=r"decode\.cu cannot be read .*reinstall"):
        library()


@pytest.mark.parametrize(("kernel", "arch"), [("decode", (7, 5)), ("prefill_hopper", (8, 0))])
def test_a_variant_is_refused_for_an_architecture_that_lacks_its_instructions(sandbox, kernel, arch):
    with pytest.raises(jit.Unavailable, match=rf"does not run on compute capability {arch[0]}\.{arch[1]}"):
        library(variant(kernel), arch)
    assert sandbox.compiled() == []
