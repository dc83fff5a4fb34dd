"""`python -m ds_ops build`."""

import pytest
from transformers import AutoConfig

from ds_ops import jit
from ds_ops.__main__ import main
from ds_ops.jit import store
from ds_ops.jit.variants import Variant, model_variants
from tests.jit.sandbox import needs_cxx


def with_speculation(arch, dtype, head_size):
    return [*model_variants(arch, dtype, head_size), Variant("offer", dtype), Variant("tree", "float32")]


@pytest.fixture
def asked(monkeypatch):
    by_arch = {}
    monkeypatch.setattr(jit, "extension", lambda: None)
    monkeypatch.setattr(jit, "libraries", lambda variants, arch: by_arch.setdefault(arch, set(variants)))
    return by_arch


@needs_cxx
def test_it_fills_a_cache_that_then_serves_without_nvcc(sandbox, capsys):
    assert main(["build", "--arch", "8.6,9.0", "--dtype", "bfloat16", "--head-size", "72,80"]) == 0
    assert capsys.readouterr().out.count(f"are ready in {sandbox.cache}") == 2
    assert len(list(sandbox.cache.glob("host/*/*/*.so"))) == 1

    sandbox.remove_nvcc()
    served = [jit.libraries(with_speculation(arch, "bfloat16", 80), arch) for arch in [(8, 6), (9, 0)]]
    assert sum(map(len, served)) == store.kernel_count() == len(sandbox.compiled())


def test_with_no_gpu_and_no_options_it_asks_for_the_default_set(no_gpu, asked):
    assert main(["build"]) == 0
    models = [("float16", 64), ("float16", 128), ("bfloat16", 64), ("bfloat16", 128)]
    assert asked == {
        arch: {variant for model in models for variant in with_speculation(arch, *model)} for arch in [(8, 0), (9, 0)]
    }


def test_features_add_kernels_and_combine(asked):
    assert main(["build", "--arch", "9.0", "--features", "tree,softcap"]) == 0
    kinds = {(variant.softcap, variant.tree, variant.alibi, variant.paged) for variant in asked[9, 0]}
    assert kinds == {(softcap, tree, False, False) for softcap in (False, True) for tree in (False, True)}


@pytest.mark.parametrize(
    ("stored", "flags", "dtypes"),
    [
        ("float16", "", {"float16"}),
        ("float32", "", {"bfloat16"}),
        ("bfloat16", "--dtype float16,bfloat16", {"float16", "bfloat16"}),
    ],
)
def test_for_a_model_it_reads_the_config_alone_and_takes_a_gpus_dtype(asked, tmp_path, stored, flags, dtypes):
    AutoConfig.for_model("llama", num_hidden_layers=1, head_dim=96, dtype=stored).save_pretrained(tmp_path)
    assert main(["build", "--for", str(tmp_path), "--arch", "8.6", *flags.split()]) == 0
    heads = {(variant.dtype, variant.head_size) for variant in asked[8, 6] if variant.head_size}
    assert heads == {(dtype, 96) for dtype in dtypes}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights fp8", "--weights describes one model: give --for MODEL too"),
        ("--for llama --head-size 64,128", "leave out --head-size and --features"),
        ("--for llama --num-assistant-tokens 3", "give --drafter or --prompt-lookup-num-tokens too"),
        ("--for ./absent", "is no folder"),
        ("--for bart", "is an encoder-decoder model"),
        ("--for mamba", "ds_ops cannot inject mamba"),
        ("--for qwen3_next --cache fp8", "there is no FP8 cache"),
    ],
)
def test_what_cannot_be_built_for_a_model_is_named(asked, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    for kind in ("llama", "bart", "mamba", "qwen3_next"):
        AutoConfig.for_model(kind, num_hidden_layers=4).save_pretrained(kind)
    assert main(["build", *flags.split()]) == 1
    assert message in capsys.readouterr().err and not asked


def test_without_nvcc_it_fails_with_the_cure(sandbox, capsys):
    sandbox.remove_nvcc()
    assert main(["build", "--arch", "9.0"]) == 1
    assert "set CUDA_HOME" in capsys.readouterr().err


@needs_cxx
def test_a_cache_that_cannot_be_made_fails_it_with_the_cure(sandbox, capsys):
    sandbox.cache.write_text("a file")
    assert main(["build", "--arch", "9.0"]) == 1
    assert "set DS_OPS_CACHE" in capsys.readouterr().err
