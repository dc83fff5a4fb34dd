"""`python -m ds_ops`."""

import pytest

from ds_ops import jit
from ds_ops.__main__ import main
from ds_ops.jit import store, toolchain
from ds_ops.jit.variants import model_variants
from tests.jit.conftest import sandbox as sandbox
from tests.jit.sandbox import finish, needs_cxx


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(toolchain, "gpu_present", lambda: False)


@needs_cxx
def test_build_fills_a_cache_that_then_serves_without_nvcc(sandbox, capsys):
    assert main(["build", "--arch", "8.6,9.0", "--dtype", "bfloat16", "--head-size", "72,80"]) == 0
    assert capsys.readouterr().out.count(f"are ready in {sandbox.cache}") == 2
    assert len(list(sandbox.cache.glob("host/*/*/*.so"))) == 1

    sandbox.remove_nvcc()
    served = [jit.libraries(model_variants(arch, "bfloat16", 80), arch) for arch in [(8, 6), (9, 0)]]
    assert sum(map(len, served)) == store.kernel_count() == len(sandbox.compiled())


def test_build_with_no_gpu_and_no_options_asks_for_the_default_set(no_gpu, monkeypatch):
    asked = {}
    monkeypatch.setattr(jit, "extension", lambda: None)
    monkeypatch.setattr(jit, "libraries", lambda variants, arch: asked.setdefault(arch, set(variants)))
    assert main(["build"]) == 0
    models = [("float16", 64), ("float16", 128), ("bfloat16", 64), ("bfloat16", 128)]
    assert asked == {
        arch: {variant for model in models for variant in model_variants(arch, *model)} for arch in [(8, 0), (9, 0)]
    }


def test_build_without_nvcc_fails_with_the_cure(sandbox, capsys):
    sandbox.remove_nvcc()
    assert main(["build", "--arch", "9.0"]) == 1
    assert "set CUDA_HOME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("compile", "invalid choice"),
        ("build --arch 7.5", "'7.5' is not a compute capability of 8.0 or later"),
        ("build --arch 8.0,sm_90", "'sm_90' is not a compute capability"),
        ("build --dtype int8", "'int8' is none of float16, bfloat16, float32"),
        ("build --head-size 60", "'60' is not a multiple of 8 from 8 to 256"),
        ("build --head-size 264", "'264' is not a multiple of 8 from 8 to 256"),
        ("build --head-size 64,", "'' is not a multiple of 8"),
    ],
)
def test_a_mistake_is_named_and_exits_with_an_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "report", "build"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m ds_ops {command}")


def test_report_gives_the_cure_for_each_thing_that_is_wrong(sandbox, no_gpu, capsys):
    sandbox.remove_nvcc()
    sandbox.cache.mkdir()
    sandbox.cache.chmod(0o777)
    assert main(["report"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert "set CUDA_HOME" in lines["nvcc"]
    assert "set DS_OPS_CACHE" in lines["cache"]
    assert lines["path"].startswith("fallback: ") and "GPU" in lines["path"]


@pytest.mark.parametrize(("backend", "message"), [("gpu", "set it to auto"), ("cuda", "need an NVIDIA GPU")])
def test_report_fails_where_calls_would(no_gpu, monkeypatch, capsys, backend, message):
    monkeypatch.setenv("DS_OPS_BACKEND", backend)
    assert main(["report"]) == 1
    assert message in capsys.readouterr().err


@needs_cxx
def test_report_runs_as_a_module(sandbox):
    code = "import runpy, sys; sys.argv[1:] = ['report']; runpy.run_module('ds_ops', run_name='__main__')"
    output, _ = finish(sandbox.start(code))
    assert f"{sandbox.cache}, with 0 kernels" in output
    assert f"path     {'cuda' if toolchain.gpu_present() else 'fallback'}: " in output
