"""The choice between kernel and fallback, and what it tells the user."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import ds_ops
from ds_ops import jit, ops
from ds_ops.ops import choice, kernels
from ds_ops.options import Operands, Options
from tests import oracle
from tests.ops.harness import Target, options_for

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def fresh_memory(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(choice, "_missing", {})
    choice._hardware_obstacle.cache_clear()
    yield
    choice._hardware_obstacle.cache_clear()


@pytest.fixture
def pretend_gpu(monkeypatch):
    """torch reports one Hopper GPU, and the extension loads."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a pretend GPU")
    monkeypatch.setattr(jit, "extension", Mock())


def run(kernel=lambda: "kernel", head_size=64):
    return choice.run(kernel, lambda: "fallback", GPU, head_size)


def test_a_supported_gpu_runs_the_kernel_and_says_nothing(pretend_gpu, caplog):
    assert [run(head_size=size) for size in (8, 72, ops.MAX_HEAD_SIZE, None)] == ["kernel"] * 4
    assert ops.path("cuda", 64) == ("cuda", "the CUDA kernels run on a pretend GPU")
    assert not caplog.records


def test_a_cpu_falls_back_without_a_warning_and_path_says_why(caplog):
    q = torch.randn(1, 2, 1, 5)
    assert ds_ops.attention(q, q, q).shape == q.shape
    assert ops.path(q.device) == ("fallback", "the tensors are on cpu, and the kernels need an NVIDIA GPU")
    assert not caplog.records


def test_the_fallback_backend_tries_no_kernel_and_builds_nothing(pretend_gpu, monkeypatch, caplog):
    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    monkeypatch.setattr(kernels, "prepare", Mock())
    ops.prepare(GPU, torch.bfloat16, 64)
    assert run() == "fallback"
    assert ops.path(GPU) == ("fallback", "DS_OPS_BACKEND=fallback is set")
    assert not (jit.extension.called or kernels.prepare.called or caplog.records)


@pytest.mark.parametrize(
    ("capability", "hip", "head_size", "cause"),
    [
        ((7, 5), None, 64, "compute capability 7.5"),
        ((9, 4), "6.2", 64, "ROCm"),
        ((9, 0), None, 20, "head size is 20"),
        ((9, 0), None, 520, "head size is 520"),
    ],
)
def test_what_the_kernels_do_not_serve_warns_once(pretend_gpu, monkeypatch, caplog, capability, hip, head_size, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert [run(head_size=head_size) for _ in range(3)] == ["fallback"] * 3
    path = ops.path(GPU, head_size)
    assert path.name == "fallback"
    assert cause in path.reason
    assert [(record.name, cause in record.message) for record in caplog.records] == [("ds_ops", True)]

    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    with pytest.raises(jit.Unavailable, match=f"{cause}.*DS_OPS_BACKEND=cuda"):
        run(head_size=head_size)


def test_a_wide_head_on_an_fp8_cache_falls_back_and_path_says_why(pretend_gpu):
    ran = [choice.run(lambda: "kernel", lambda: "fallback", GPU, size, fp8_cache=True) for size in (256, 272, 512)]
    assert ran == ["kernel", "fallback", "fallback"]
    assert "on an FP8 cache the kernels take multiples of 16 up to 256" in ops.path(GPU, 512, fp8_cache=True).reason
    assert ops.path(GPU, 512).name == "cuda"


def test_a_missing_variant_warns_once_is_remembered_and_leaves_other_variants_running(pretend_gpu, caplog):
    for cause in ("no nvcc for a", "no nvcc for a", "no nvcc for b"):
        assert run(Mock(side_effect=jit.Unavailable(cause))) == "fallback"
    assert [record.message[-13:] for record in caplog.records] == ["no nvcc for a", "no nvcc for b"]
    assert ops.path("cuda") == ("fallback", "no nvcc for a; no nvcc for b")
    assert run() == "kernel"


def test_a_missing_variant_leaves_the_path_of_other_head_sizes(pretend_gpu):
    run(Mock(side_effect=jit.Unavailable("no nvcc")), head_size=64)
    assert ops.path(GPU, 64) == ("fallback", "no nvcc")
    assert ops.path(GPU, 128).name == "cuda"


def test_an_op_tries_the_kernels_unless_the_extension_itself_is_missing(pretend_gpu):
    config = SimpleNamespace(dtype=torch.bfloat16, rotary_dim=-1)
    run(Mock(side_effect=jit.Unavailable("no nvcc for one variant")))
    assert ds_ops.SoftmaxContextOp(config).softmax_context_func.__name__ == "softmax_context_bf16"
    jit.extension.side_effect = jit.Unavailable("no compiler")
    assert ds_ops.SoftmaxContextOp(config).softmax_context_func.__name__ == "softmax_context_fallback"


def test_path_finds_a_missing_extension_before_any_call(pretend_gpu):
    jit.extension.side_effect = jit.Unavailable("no compiler")
    assert ops.path(GPU) == ("fallback", "no compiler")


def test_prepare_follows_the_same_policy(pretend_gpu, monkeypatch):
    monkeypatch.setattr(kernels, "prepare", Mock(side_effect=jit.Unavailable("no nvcc")))
    ops.prepare("cuda", torch.float16, 128)
    kernels.prepare.assert_called_once()
    assert ops.path(GPU) == ("fallback", "no nvcc")

    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    with pytest.raises(jit.Unavailable, match="no nvcc"):
        ops.prepare(GPU, torch.float16, 128)


def test_another_error_from_a_kernel_is_not_hidden_by_the_fallback(pretend_gpu):
    with pytest.raises(RuntimeError, match="out of memory"):
        run(Mock(side_effect=RuntimeError("out of memory")))


def test_the_cuda_backend_refuses_a_cpu(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    q = torch.randn(1, 2, 1, 8)
    for call in (lambda: ds_ops.attention(q, q, q), lambda: ops.path("cpu")):
        with pytest.raises(jit.Unavailable, match=r"on cpu.*DS_OPS_BACKEND=cuda"):
            call()


def test_a_forced_fallback_is_allowed_under_the_cuda_backend(device, monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    target = Target(device, None)
    q, k, v = target.qkv(2, 9)
    with target.launching(set()):
        context = ops.attend_cached(
            Operands(q, k.transpose(1, 2), v.transpose(1, 2)), None, options_for(q), force_fallback=True
        )
        weights = ops.softmax(q, Options(1.0), force_fallback=True)
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v))
    oracle.assert_accurate(weights, lambda dtype: oracle.weights(q.to(dtype)))


@pytest.mark.parametrize("size", [1, 20, 260, 520])
def test_a_head_size_that_no_kernel_takes_is_accurate_on_the_fallback(device, monkeypatch, caplog, size):
    monkeypatch.setenv("DS_OPS_BACKEND", "auto")
    target = Target(device, None)
    q, k, v = target.qkv(20, 30, size=size)
    with target.launching(set()):
        context = ds_ops.attention(q, k, v)
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v))
    assert len(caplog.records) == (device.type == "cuda")
