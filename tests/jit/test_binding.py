"""The real extension on CPU tensors. It reads all of a call before it finds that they are not on a GPU."""

import contextlib
import copy
import functools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ds_ops import Batcher, Sampling, jit, ops
from ds_ops.fallback import quantized
from ds_ops.jit import toolchain
from ds_ops.jit.variants import HOPPER
from ds_ops.ops import adapters, attention_kernels
from ds_ops.options import Norm, Options, Projection
from tests.jit.sandbox import needs_cxx, needs_nvcc
from tests.jit.test_variants import CPU, asked, pretend_arch  # noqa: F401
from tests.models.twins import inject, left_padded, random_model
from tests.ops.quantized import random_codes
from tests.ops.test_adapters import low_rank

pytestmark = [needs_cxx, needs_nvcc, pytest.mark.slow]

ON_CPU = "a kernel needs CUDA tensors"


def library_of(source, path):
    subprocess.run([*toolchain.cxx().command, "-xc++", "-", "-shared", "-o", path], input=source, text=True, check=True)
    return str(path)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    path = tmp_path_factory.mktemp("idle") / "idle.so"
    return jit.extension().Kernel(library_of('extern "C" char* ds_ops_launch(void*) { return 0; }', path))


class UpToTheLaunch:
    """A kernel that takes a call as launched once the extension has read it, and notes its method."""

    def __init__(self, kernel):
        self._kernel, self.reached = kernel, set()

    def __getattr__(self, name):
        def method(*arguments):
            try:
                result = getattr(self._kernel, name)(*arguments)
            except ValueError as error:
                if str(error) != ON_CPU:
                    raise
                result = True
            if result is not False:
                self.reached.add(name)
            return result

        return method


@pytest.fixture
def extension(kernel):
    """Takes the place of the mock in `asked`."""
    shared = UpToTheLaunch(kernel)
    return SimpleNamespace(Kernel=lambda _: shared, reached=shared.reached)


def run_models():
    for family in ("qwen3_moe", "qwen3_5_text", "deepseek_v3"):
        inject(random_model(family), CPU, torch.bfloat16).generate(**left_padded([3, 20], CPU), max_new_tokens=2)
    model = random_model("llama")
    drafting = {"assistant_model": copy.deepcopy(model), "num_assistant_tokens": 2, "cape": True}
    engine = inject(model, CPU, torch.bfloat16)
    engine.generate(**left_padded([20], CPU), max_new_tokens=3, **drafting)
    with Batcher(engine, cache_tokens=128) as batcher:
        batcher.generate([[1], [2] * 40], Sampling(max_new_tokens=2))


def run_other_ops():
    ones = functools.partial(torch.ones, dtype=torch.bfloat16)
    for scheme, tokens in (("int4 g128", 1), ("int4 g128", 600), ("fp8 tensor", 600)):
        weight = quantized.pack(random_codes(scheme, 256, 256)._replace(rounds_tokens=True))
        ops.project(ones(1, tokens, 256), Projection((weight,), (None,), "silu", True))
    plain = Projection((ones(16, 16),), (None,))
    own = adapters.adapters_of([[low_rank(8, 16, 16, (CPU, torch.bfloat16))]], plain, torch.bfloat16)
    ops.project_adapted(ones(1, 2, 16), plain, own._replace(table=torch.zeros(1, 4, dtype=torch.int64)))
    heads, options = ones(1, 1, 2, 64), Options(1.0, True)
    attention_kernels.softmax(heads, options)
    attention_kernels.rotate(heads, torch.ones(1, 1, 32), False)
    decode = attention_kernels.fused_decode(heads, heads, None, options)
    decode.attend(ones(1, 1, 384), ones(1, 2, 5, 64), ones(1, 2, 5, 64), None, None, None, None)


@pytest.mark.usefixtures("asked")
def test_every_method_takes_what_its_launcher_gives_it(kernel, extension, monkeypatch):
    pretend_arch(monkeypatch, HOPPER)
    monkeypatch.setattr(attention_kernels, "_current_queue", lambda: (-1, 0))
    monkeypatch.setattr(
        attention_kernels, "empty_on_current_gpu", lambda shape, _, dtype: torch.empty(shape, dtype=dtype)
    )
    run_models()
    run_other_ops()
    assert extension.reached == {name for name in dir(kernel) if not name.startswith("_")}


def test_an_integer_may_be_numpys(kernel):
    assert kernel.partition_bytes(np.int32(5)) == kernel.partition_bytes(5) > kernel.partition_bytes(4)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("partition_bytes", (), TypeError, "takes 1 arguments, not 0"),
        ("partition_bytes", (1.5,), TypeError, "'float' object cannot be interpreted as an integer"),
        ("scratch_bytes", (2**31,), OverflowError, "2147483648 is too large"),
        ("delta_bytes", (1, [2, 4]), TypeError, "takes a tuple here, not list"),
        ("delta_bytes", (1, (2,)), IndexError, "out of range"),
        ("softmax", (None, torch.ones(1), ("1", *Options(1.0, True)[1:])), TypeError, "must be real number, not str"),
    ],
)
def test_a_wrong_argument_raises(kernel, method, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(kernel, method)(*arguments)


def test_a_call_keeps_no_reference_and_drops_none(kernel):
    x, weight = torch.zeros(1, 1, 8), torch.zeros(6, 16)
    projection = Projection((weight,), (None,))
    watched = x, weight, weight.dtype, projection, projection.weights
    before = list(map(sys.getrefcount, watched))
    for _ in range(10):
        with contextlib.suppress(ValueError):
            kernel.project(x, False, x, None, None, projection, 0)
    assert list(map(sys.getrefcount, watched)) == before


def test_a_library_must_hold_a_kernel(tmp_path):
    with pytest.raises(RuntimeError, match=r"other\.so is not a ds_ops kernel library"):
        jit.extension().Kernel(library_of("int other;", tmp_path / "other.so"))


def test_the_binding_names_a_library_that_it_cannot_load(tmp_path):
    binding = jit.extension()
    with pytest.raises(RuntimeError, match=r"absent\.so"):
        binding.Kernel(str(tmp_path / "absent.so"))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({}, ON_CPU),
        ({"weight": torch.zeros(6, 16)}, r"a projection's weight is \[6, 16\] .* must be \[6, 8\]"),
        ({"weight": torch.zeros(7, 8)}, r"a projection's bias is \[6\] .* must be \[7\]"),
        ({"weight": torch.zeros(8, 8), "bias": None}, r"the residual is \[1, 1, 3\] .* must be \[1, 1, 4\]"),
        ({"bias": torch.zeros(3)}, r"a projection's bias is \[3\] .* must be \[6\]"),
        ({"bias": torch.zeros(6).half()}, r"a projection's bias is \[6\] in torch.float16 on cpu"),
        ({"scale": torch.zeros(1)}, r"a norm's weight is \[1\] .* must be \[8\]"),
    ],
)
def test_the_binding_refuses_weights_that_do_not_suit_the_input(kernel, wrong, message):
    weight, bias, scale = (
        {"weight": torch.zeros(6, 8), "bias": torch.zeros(6), "scale": torch.zeros(8)} | wrong
    ).values()
    norm, projection = Norm(False, scale, None, 1e-5), Projection((weight,), (bias,), "silu", True)
    with pytest.raises(ValueError, match=message):
        kernel.project(torch.zeros(1, 1, 3), False, torch.zeros(1, 1, 8), norm, None, projection, 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weight: weight, ON_CPU),
        (lambda weight: weight._replace(codes=weight.codes[:, :64]), r"codes must be \[6, 128\] of 1-byte"),
        (
            lambda weight: weight._replace(codes=weight.codes.t().contiguous().t()),
            "codes must be .* as they were packed",
        ),
        (lambda weight: weight._replace(scales=weight.scales[:5]), r"scales must be \[6, 2\] of 4-byte"),
        (lambda weight: weight._replace(scales=weight.scales.half()), r"scales must be \[6, 2\] of 4-byte"),
    ],
)
def test_the_binding_refuses_codes_and_scales_that_have_been_changed(kernel, spoil, message):
    projection = Projection((spoil(quantized.pack(random_codes("int4 g128", 6, 256))),), (None,))
    with pytest.raises(ValueError, match=message):
        kernel.project_quantized(torch.zeros(1, 1, 6), False, torch.zeros(1, 1, 256), None, projection, 0, None, None)
