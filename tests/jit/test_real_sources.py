"""Catches broken CUDA with no GPU: compiles the real kernels and the binding, and reads what ptxas says of them."""

import re

import pytest

from ds_ops import jit
from ds_ops.jit import Variant, recipes, store, toolchain
from ds_ops.jit.variants import HOPPER, decode_rows
from tests.jit.sandbox import needs_nvcc

pytestmark = needs_nvcc

AMPERE, BLACKWELL = (8, 0), (12, 0)
EVERY_FEATURE = {"softcap": True, "alibi": True, "mask": "float32", "key_bias": "float16"}

# Every kernel on Ampere and Hopper, each head size and dtype, and the corners that need the most registers.
VARIANTS = {
    AMPERE: [
        Variant("append", "float16", paged=True),
        Variant("move", "float16"),
        Variant("partition", "float32"),
        Variant("project", "float16"),
        Variant("project", "float16", weights="fp8", group=128),
        Variant("expand", "float32", weights="int4", group=32),
        Variant("mix", "float16", weights="mxfp4", group=32),
        Variant("adapt", "float16"),
        Variant("choose", "float32"),
        Variant("offer", "float32"),
        Variant("tree", "float32"),
        Variant("softmax", "float32", mask="bool"),
        Variant("decode", "float16", 64, 64, mask="bool"),
        Variant("decode", "bfloat16", 128, 16, paged=True),
        Variant("decode", "bfloat16", 256, decode_rows(256, True)[-1], softcap=True, paged=True, tree=True),
        Variant("prefill_portable", "float16", 64, **EVERY_FEATURE),
        Variant("prefill_portable", "bfloat16", 128, paged=True, ragged=True),
        Variant("prefill_portable", "bfloat16", 256, mask="bool"),
        Variant("prefill_portable", "float32", 64, tree=True),
        Variant("append", "float32", fp8_cache=True),
        Variant("decode", "bfloat16", 256, 16, paged=True, ragged=True, fp8_cache=True),
        Variant("prefill_portable", "bfloat16", 128, fp8_cache=True),
        Variant("delta_step", "float32", 128),
        Variant("delta_chunks", "float16", 128),
        Variant("latent", "float16"),
        Variant("decode", "float16", 512, 16, mask="bool", latent=True),
        Variant("decode", "float16", 512, 16, paged=True, ragged=True),
        Variant("prefill_portable", "bfloat16", 512, tree=True),
    ],
    HOPPER: [
        Variant("append", "bfloat16", ragged=True),
        Variant("project", "bfloat16"),
        Variant("project_hopper", "bfloat16"),
        Variant("project_tiles_hopper", "bfloat16"),
        Variant("project", "bfloat16", weights="int4", group=128),
        Variant("project_hopper", "bfloat16", weights="int4", group=128),
        Variant("project_hopper", "float16", weights="int8"),
        Variant("project_tiles_hopper", "bfloat16", weights="fp8"),
        Variant("round_tokens", "bfloat16"),
        Variant("mix", "bfloat16"),
        Variant("mix", "bfloat16", weights="fp8", group=128),
        Variant("adapt", "bfloat16"),
        Variant("embed", "float16"),
        Variant("normalize", "float16"),
        Variant("activate", "float32"),
        Variant("choose", "bfloat16"),
        Variant("offer", "bfloat16"),
        Variant("tree", "float32"),
        Variant("softmax", "float16", **EVERY_FEATURE),
        Variant("decode", "bfloat16", 64, 16),
        Variant("decode", "float16", 80, 32, **EVERY_FEATURE),
        Variant("decode", "bfloat16", 128, 64, tree=True),
        Variant("decode", "bfloat16", 128, 16, paged=True, ragged=True),
        Variant("decode", "bfloat16", 256, decode_rows(256)[-1]),
        Variant("decode", "bfloat16", 128, 16, paged=True, ragged=True, fp8_cache=True, teams=True),
        Variant("decode", "bfloat16", 128, 16, fp8_cache=True, teams=True),
        Variant("prefill_hopper", "float16", 64),
        Variant("prefill_hopper", "bfloat16", 128),
        Variant("prefill_hopper", "bfloat16", 128, mask="bool", paged=True),
        Variant("prefill_hopper", "bfloat16", 64, paged=True, ragged=True),
        Variant("prefill_hopper", "bfloat16", 128, **EVERY_FEATURE),
        Variant("prefill_hopper", "bfloat16", 256, softcap=True),
        Variant("prefill_hopper", "bfloat16", 256, mask="bool"),
        Variant("prefill_portable", "float32", 128, mask="bool"),
        Variant("move", "float16", fp8_cache=True),
        Variant("decode", "bfloat16", 128, 32, mask="bool", fp8_cache=True),
        Variant("prefill_hopper", "bfloat16", 128, paged=True, ragged=True, fp8_cache=True),
        Variant("gate", "bfloat16"),
        Variant("score", "bfloat16"),
        Variant("delta_step", "bfloat16", 128),
        Variant("delta_chunks", "bfloat16", 128),
        Variant("latent", "bfloat16", paged=True, ragged=True),
        Variant("decode", "bfloat16", 512, 16, paged=True, ragged=True, latent=True),
        Variant("decode", "bfloat16", 512, 16, mask="bool"),
        Variant("prefill_portable", "bfloat16", 512, mask="bool"),
        Variant("prefill_portable", "bfloat16", 512, paged=True, ragged=True),
        Variant("prefill_portable", "float32", 512),
    ],
    BLACKWELL: [Variant("decode", "bfloat16", 128, 16)],  # Hopper's instructions with Ampere's shared memory
}
BUILDS = [(arch, variant) for arch, variants in VARIANTS.items() for variant in variants]
HOT_KERNELS = ("decode", "prefill", "project", "mix", "delta", "latent", "score", "gate")
HOT_BUILDS = [(arch, variant) for arch, variant in BUILDS if variant.kernel.startswith(HOT_KERNELS)]


def each(builds):
    return pytest.mark.parametrize(
        "build", builds, ids=[f"sm_{major}{minor}-{variant.name}" for (major, minor), variant in builds]
    )


@pytest.fixture(scope="module")
def libraries():
    return {
        (arch, variant): library
        for arch, variants in VARIANTS.items()
        for variant, library in zip(variants, jit.libraries(variants, arch), strict=True)
    }


def slowdowns(library):
    """The lines in which ptxas reports a spill, serialised wgmma instructions, or an ignored setmaxnreg."""
    log = library.with_name(store.LOG).read_text()
    assert "bytes spill stores" in log, f"ptxas reported on no function:\n{log}"
    return re.findall(r"(?m)^.*(?:\b[1-9]\d* bytes spill|wgmma.* serialized|setmaxnreg.* ignored).*$", log)


def test_every_kernel_file_is_compiled_here():
    assert {recipes.SOURCES / variant.source for _, variant in BUILDS} == set(recipes.SOURCES.rglob("*.cu"))


def one_of_each_kernel(arch):
    """With the smallest heads, which compile soonest."""
    smallest = {variant.kernel: variant for _, variant in sorted(BUILDS, key=lambda build: -build[1].head_size)}
    return [variant for variant in smallest.values() if variant.runs_on(arch)]


@pytest.mark.slow
@pytest.mark.parametrize("arch", [(8, 0), (8, 6), (8, 9), HOPPER, (10, 0), BLACKWELL], ids=str)
def test_every_kernel_compiles_for_each_architecture(libraries, arch):
    built = {variant.kernel for own, variant in libraries if own == arch}
    lacking = [variant for variant in one_of_each_kernel(arch) if variant.kernel not in built]
    assert all(library.stat().st_size for library in jit.libraries(lacking, arch))
    sources = {path.stem for path in recipes.SOURCES.rglob("*.cu") if arch == HOPPER or "hopper" not in path.stem}
    assert built | {variant.kernel for variant in lacking} == sources


@pytest.mark.slow
def test_a_stand_in_for_ampere_is_built_from_its_ptx_with_less_shared_memory(monkeypatch):
    variant, keys = Variant("partition", "float32"), set()
    for card in ("", "a100", "99kb"):
        monkeypatch.setenv("DS_OPS_TEST_GPU", card)
        keys.add(recipes.kernel(variant, AMPERE).key)
    [library] = jit.libraries([variant], jit.capability())
    assert (
        len(keys) == 3 and "compute_80" in library.parts and "for 'sm_90'" in library.with_name(store.LOG).read_text()
    )
    monkeypatch.setenv("DS_OPS_TEST_GPU", "v100")
    with pytest.raises(ValueError, match="DS_OPS_TEST_GPU is 'v100': set it to a100 or 99kb"):
        jit.capability()


@pytest.mark.slow
@each(BUILDS)
def test_the_binding_loads_the_kernel(libraries, build):
    binding = jit.extension()
    assert isinstance(binding.Kernel(str(libraries[build])), binding.Kernel)


@pytest.mark.slow
@each(HOT_BUILDS)
def test_a_hot_kernel_spills_no_register_and_keeps_its_pipeline(libraries, build):
    assert slowdowns(libraries[build]) == []


@pytest.mark.slow
def test_the_portable_prefill_that_fills_the_registers_spills_at_most_a_dozen():
    (library,) = jit.libraries([Variant("prefill_portable", "bfloat16", 128)], AMPERE)
    spills = re.findall(r"(\d+) bytes spill stores", library.with_name(store.LOG).read_text())
    assert max(map(int, spills)) <= 4 * 12


@pytest.mark.slow
def test_a_spill_and_an_ignored_setmaxnreg_would_be_noticed(request, monkeypatch):
    real = toolchain.nvcc()
    sandbox = request.getfixturevalue("sandbox")
    monkeypatch.setattr(toolchain, "nvcc", lambda: real)
    sandbox.write(
        "attention/decode.cu",
        """
        __global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {
          float held[64];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = data[i];
          _Pragma("unroll") for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
        }
        __global__ void unbounded() { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); }
        """,
    )
    found = "\n".join(slowdowns(*jit.libraries([Variant("decode", "float16")], HOPPER)))
    assert "spill" in found and "setmaxnreg" in found
