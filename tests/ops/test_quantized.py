"""Projections with quantised weights, against float64 arithmetic on the expanded ones."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops import ops
from ds_ops.fallback import quantized
from ds_ops.ops import kernels, quantized_kernels
from ds_ops.ops.quantized_kernels import MAX_DECODED_TOKENS, MAX_UNROUNDED_TOKENS
from ds_ops.options import Projection
from tests.ops.quantized import SCHEMES, random_codes, values_of
from tests.ops.test_layers import ACTIVATIONS, DTYPES, NORMS, ON_HOPPER, block_room, normalized, randn, random_norm
from tests.oracle import assert_accurate

BF16, LARGEST_FP8 = torch.bfloat16, 448
FP8_SCHEMES = [scheme for scheme in SCHEMES if scheme.startswith("fp8")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture
def gpu(monkeypatch, default_backend):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    return torch.device("cuda", torch.cuda.current_device())


def in_fp8(x):
    """Each token's nearest FP8 codes, times the scale that makes its largest value FP8's largest. In float64."""
    peak = x.float().abs().amax(-1, keepdim=True)
    codes = (x.float() * (torch.full_like(peak, LARGEST_FP8) / peak)).to(torch.float8_e4m3fn)
    return codes.double() * peak.double() / LARGEST_FP8


def check_projection(like, tokens, parts, norm=None, bias=False, activation=None, gated=False, adds=False):
    """`parts` are `Codes`, or plain weights. Returns the kernels that ran."""
    values = torch.cat([part.double() if isinstance(part, torch.Tensor) else values_of(part) for part in parts])
    weights = tuple(part if isinstance(part, torch.Tensor) else quantized.pack(part) for part in parts)
    biases = tuple(randn(weight.shape[0], like=like) if bias else None for weight in weights)
    outputs, inputs = len(values) >> gated, values.shape[1]
    x, residual = randn(*tokens, inputs, like=like) + 0.5, randn(*tokens, outputs, like=like)
    x *= 0.25 + torch.rand_like(x[..., :1])  # so that a neighbour's scale would show
    norm = norm and random_norm(norm, inputs, like)

    before, add_to = kernels.launches.copy(), residual.clone() if adds else None
    result = ops.project(x, Projection(weights, biases, activation, gated), norm=norm, add_to=add_to)
    ran = set(kernels.launches - before)

    def reference(dtype):
        y = x.to(dtype) if norm is None else normalized(x.to(dtype), norm)
        y = (in_fp8(x).to(dtype) if "round_tokens" in ran else y) @ values.to(dtype).T
        y = y + torch.cat(biases).to(dtype) if bias else y
        y = ACTIVATIONS[activation](y[..., :outputs]) * (y[..., outputs:] if gated else 1)
        return y + residual.to(dtype) if adds else y

    assert_accurate(result, reference)
    assert not adds or result is add_to
    return ran


def random_parts(scheme, sizes, inputs, device, rounds_tokens=False):
    torch.manual_seed(0)
    return [random_codes(scheme, size, inputs, device)._replace(rounds_tokens=rounds_tokens) for size in sizes]


def kernels_for(scheme, tokens, on_hopper=ON_HOPPER):
    """The sets of kernels, of which an aligned projection with no norm and no activation takes one."""
    if on_hopper and tokens > 8:
        return [{"project_hopper" if tokens <= MAX_DECODED_TOKENS else "expand"}]
    fewest_at_once = -(-tokens // (8 if scheme.startswith("int4") else 4))
    if fewest_at_once > 8:
        return [{"expand"}]
    return [{"project"}] if rings_surely_fit(scheme, fewest_at_once) else [{"project"}, {"expand"}]


def rings_surely_fit(scheme, tokens):
    """Whether a block has room for its sums, and for three stages a warp in which tokens stream beside the codes."""
    name, _, group, _ = SCHEMES[scheme]
    lines = 16 + 128 // (group or 128) + tokens * 16 // quantized.BITS[name]  # of codes, of scales and of tokens
    return 8192 + 3 * 8 * lines * 128 <= block_room()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [1, 8, 9, 33, 100, 300, MAX_DECODED_TOKENS + 1])
def test_each_format_is_accurate_in_one_kernel_for_every_number_of_tokens(device, scheme, tokens):
    parts = random_parts(scheme, [264, 136, 136], 2184 if device.type == "cuda" else 264, device)
    ran = check_projection((device, BF16), (tokens, 1), parts, bias=True, adds=True)
    assert ran in (kernels_for(scheme, tokens) if device.type == "cuda" else [set()])


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8 block", "int8 channel", "int4 g64 zeros"])
@pytest.mark.parametrize("tokens", [9, 32, 33, 64, 65])
@pytest.mark.parametrize("adds", [False, True])
def test_other_gpus_than_hopper_take_a_few_tokens_at_a_time_or_expand(gpu, monkeypatch, scheme, tokens, adds):
    monkeypatch.setattr(quantized_kernels, "is_hopper", lambda _: False)
    parts = random_parts(scheme, [300], 1096, gpu, rounds_tokens=True)
    assert check_projection((gpu, BF16), (1, tokens), parts, adds=adds) in kernels_for(scheme, tokens, False)


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8 channel", "fp8 block", "int4 g128", "int4 g32 zeros"])
@pytest.mark.parametrize("tokens", [1, 5, 16, 64, 128])
@pytest.mark.parametrize(("sizes", "inputs"), [([4096], 14336), ([14336, 14336], 1024), ([50257], 512)], ids=str)
def test_large_matrices_go_round_the_rings_and_through_many_tiles(gpu, scheme, tokens, sizes, inputs):
    gated, parts = len(sizes) == 2, random_parts(scheme, sizes, inputs, gpu)
    ran = check_projection((gpu, BF16), (tokens, 1), parts, None, False, "silu" if gated else None, gated)
    assert ran - {"activate"} in kernels_for(scheme, tokens)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((scheme, BF16) for scheme in SCHEMES),
        *((scheme, torch.float16) for scheme in ("fp8 block", "int8 channel", "int4 g64 zeros")),
        ("int4 g64 zeros", torch.float32),
    ],
    ids=str,
)
def test_any_projection_is_accurate(device, scheme, dtype):
    most = 12 if device.type == "cuda" else 1

    @settings(max_examples=5 * most)
    @given(
        st.tuples(st.one_of(st.integers(1, 5), st.integers(6, 25 * most)), st.integers(1, 2)),
        st.one_of(st.integers(1, 40 * most).map(lambda eights: 8 * eights), st.integers(20, 99)),
        st.lists(st.integers(60, 200 * most), min_size=1, max_size=3),
        st.sampled_from([None, *NORMS]),
        st.booleans(),
        st.sampled_from([(None, False), ("silu", True), ("gelu", False), (torch.sin, True)]),
        st.booleans(),
    )
    def check(tokens, inputs, sizes, norm, bias, activation, adds):
        if activation[1]:  # a gate is in one matrix with what it scales, or beside it
            sizes = [2 * sizes[0]] if len(sizes) == 1 else [sizes[0]] * 2
        parts = random_parts(scheme, sizes, inputs, device)
        ran = check_projection((device, dtype), tokens, parts, norm, bias, *activation, adds)
        assert bool(ran & {"project", "project_hopper", "expand"}) == (device.type == "cuda")

    check()


@pytest.mark.parametrize("tokens", [3, 20, MAX_DECODED_TOKENS + 1])
@pytest.mark.parametrize("are_even", [False, True])
def test_scattered_groups_take_their_own_inputs(device, tokens, are_even):
    torch.manual_seed(0)
    groups = (torch.randperm(320) if are_even else torch.randint(320, (320,))).to(device) // 64
    part = random_codes("int4 g64 zeros", 200, 320, device, groups)
    check_projection((device, BF16), (tokens, 1), [part], "rms", True, "silu", True)


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8 channel", "int4 g64 zeros"])
@pytest.mark.parametrize("inputs", [69, 127])
def test_a_width_that_is_no_multiple_of_eight_is_not_expanded(gpu, scheme, inputs):
    parts = random_parts(scheme, [300, 300], inputs, gpu)
    assert check_projection((gpu, BF16), (3, 1), parts, "rms", True, "silu", True) == {"normalize", "project"}


@pytest.mark.parametrize("tokens", [3, 20])
def test_the_parts_of_a_projection_may_differ_in_format_or_be_plain(device, tokens):
    parts = [*random_parts("int4 g128", [96], 256, device), *random_parts("fp8 channel", [40], 256, device)]
    parts.append(randn(40, 256, like=(device, BF16), scale=1 / 16))
    check_projection((device, BF16), (tokens, 1), parts, "layer", True, adds=True)


@pytest.mark.parametrize("scheme", ["fp8 block", "int8 channel", "int4 g128"])
@pytest.mark.parametrize("tokens", [1, 8, 9, 100, 300, 600])
@pytest.mark.parametrize("tiny_are_plain", [False, True])
def test_a_projection_may_have_four_weights_of_which_two_are_tiny(device, scheme, tokens, tiny_are_plain):
    """A delta net's first projection."""
    like, (inputs, large) = (device, BF16), (1152, 2048) if device.type == "cuda" else (128, 128)
    parts = random_parts(scheme, [large, large // 2, 32, 32], inputs, device)
    if tiny_are_plain:
        parts[2:] = [randn(32, inputs, like=like, scale=inputs**-0.5) for _ in "ba"]
    ran = check_projection(like, (tokens, 1), parts, "rms")
    if device.type == "cuda":
        assert any(ran >= each for each in kernels_for(scheme, tokens))
        assert tiny_are_plain or ran - {"normalize"} in kernels_for(scheme, tokens)


@needs_gpu  # on some CPUs, torch's own bfloat16 product lets a NaN into the row before, at such a width
@pytest.mark.parametrize("scheme", ["fp8 block", "int4 g64 zeros"])
@pytest.mark.parametrize("tokens", [3, 40, 300])
def test_a_nan_token_spoils_no_other_and_the_same_input_gives_the_same_bits(gpu, scheme, tokens):
    (part,) = random_parts(scheme, [256], 1096, gpu, rounds_tokens=True)
    x, projection = randn(tokens, 1, 1096, like=(gpu, BF16)), Projection((quantized.pack(part),), (None,))
    clean, others = ops.project(x, projection), torch.arange(tokens) != 1
    x[1] = torch.nan
    spoilt = ops.project(x, projection)
    assert spoilt[1].isnan().all()
    assert torch.equal(spoilt[others], clean[others])


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8 block", "int8 channel", "int4 g64 zeros"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("inputs", [8, 75, 9000])
def test_an_expanded_weight_is_its_value_rounded_once(gpu, scheme, dtype, inputs):
    parts = random_parts(scheme, [130, 7], inputs, gpu)
    expanded = quantized_kernels.expand(tuple(map(quantized.pack, parts)), dtype)
    assert torch.equal(expanded, torch.cat([values_of(part) for part in parts]).float().to(dtype))


@needs_hopper
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("norm", [None, *NORMS])
@pytest.mark.parametrize("width", [8, 1096, 14336])
def test_a_token_is_rounded_to_the_nearest_codes_of_its_own_scale(gpu, dtype, norm, width):
    torch.manual_seed(0)
    x = randn(5, 1, width, like=(gpu, dtype)) * torch.tensor([0, 1e-3, 1, 1, 300], device=gpu).to(dtype)[:, None, None]
    norm = norm and random_norm(norm, width, (gpu, dtype))
    codes, scales = quantized_kernels.round_tokens(x, norm)
    exact = (x.double() if norm is None else normalized(x.double(), norm))[:, 0]
    peak, rounding = exact.abs().amax(1, keepdim=True), torch.finfo(dtype).eps
    torch.testing.assert_close(scales[:, None].double(), peak / LARGEST_FP8, rtol=rounding, atol=1e-30)
    error = codes[:, :width].view(torch.float8_e4m3fn).double() * scales[:, None] - exact
    # Half a step of three bits, or of the subnormal numbers.
    assert (error.abs() <= (2**-4 + rounding) * exact.abs() + 2**-9 * peak / LARGEST_FP8).all()
    assert not codes[:, width:].any()


@needs_hopper
@pytest.mark.parametrize("scheme", FP8_SCHEMES)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_many_tokens_are_multiplied_in_fp8_and_summed_in_float32(gpu, scheme, dtype):
    @settings(max_examples=40)
    @given(
        st.one_of(st.integers(MAX_UNROUNDED_TOKENS + 1, 700), st.integers(2000, 4500)),
        st.one_of(st.integers(1, 130).map(lambda eights: 8 * eights), st.just(14336)),
        st.lists(st.integers(1, 60).map(lambda units: 64 * units), min_size=1, max_size=3),
        st.booleans(),
        st.booleans(),
        st.booleans(),
    )
    def check(tokens, inputs, sizes, bias, gated, adds):
        parts = random_parts(scheme, [sizes[0]] * 2 if gated else sizes, inputs, gpu, rounds_tokens=True)
        ran = check_projection((gpu, dtype), (tokens, 1), parts, None, bias, "silu" if gated else None, gated, adds)
        assert ran == {"round_tokens", "project_tiles_hopper"}

    check()


@needs_hopper
@pytest.mark.parametrize("outputs", [100, 256])
def test_tokens_are_rounded_after_their_norm_and_only_where_fp8_products_follow(gpu, outputs):
    (part,), like = random_parts("fp8 channel", [outputs], 512, gpu, rounds_tokens=True), (gpu, BF16)
    x, norm = 9 * randn(200, 1, 512, like=like), random_norm("rms", 512, like)
    before = kernels.launches.copy()
    result = ops.project(x, Projection((quantized.pack(part),), (None,)), norm=norm)
    exact = normalized(x.double(), norm) @ values_of(part).T
    assert (result - exact).norm() / exact.norm() < 2**-4 / math.sqrt(3)  # errors spread evenly over half a step
    in_fp8 = {"round_tokens", "project_tiles_hopper"}
    assert set(kernels.launches - before) == (in_fp8 if outputs % 8 == 0 else {"normalize", "project_hopper"})


@needs_hopper
def test_fp8_products_that_share_a_sign_keep_their_sum(gpu):
    """The tensor cores cut each addend towards zero, so here their errors pile up."""
    (part,) = random_parts("fp8 channel", [512], 4096, gpu, rounds_tokens=True)
    part = part._replace(codes=(LARGEST_FP8 / 4 * torch.rand(512, 4096, device=gpu)).to(part.codes.dtype))
    x, before = torch.rand(256, 1, 4096, device=gpu).to(BF16), kernels.launches["project_tiles_hopper"]
    result = ops.project(x, Projection((quantized.pack(part),), (None,)))
    assert kernels.launches["project_tiles_hopper"] == before + 1
    assert_accurate(result, lambda dtype: in_fp8(x).to(dtype) @ values_of(part).to(dtype).T)
