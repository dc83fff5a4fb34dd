"""Norms and projections against float64 arithmetic."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from ds_ops import jit, ops
from ds_ops.jit.environment import stand_in_kilobytes
from ds_ops.ops import kernels
from ds_ops.ops.layer_kernels import MAX_GATED_TOKENS, MAX_JOINED_TOKENS, MAX_OUTPUT_TOKENS, MAX_STAGED_BYTES
from ds_ops.options import Norm, Projection
from tests.oracle import assert_accurate

ON_HOPPER = torch.cuda.is_available() and jit.capability() == (9, 0)
RESERVED_BYTES = 1024  # of shared memory, which CUDA adds to each block's
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
LAYOUTS = ["whole", "transposed", (0.5,), (0.62, 0.81)]
NORMS = {  # centred, has a weight, has a bias, offset
    "layer": (True, True, True, 0.0),
    "bare layer": (True, False, False, 0.0),
    "rms": (False, True, False, 0.0),
    "rms from one": (False, True, False, 1.0),
}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    torch.sin: torch.sin,
}


def block_room():
    """The bytes of shared memory that a block may have on this GPU, or on the one that it stands in for."""
    kilobytes = stand_in_kilobytes()
    return 1024 * kilobytes if kilobytes else torch.cuda.get_device_properties().shared_memory_per_block_optin


def surely_fit(tokens, inputs):
    """Whether the kernel for few tokens has room for these and a norm's two vectors, beside its rings and sums."""
    return 2 * (tokens + 2) * inputs + 64 * 1024 <= block_room()


def randn(*shape, like, scale=1.0):
    return (scale * torch.randn(shape, device=like[0])).to(like[1])


def random_norm(kind, width, like):
    centred, has_weight, has_bias, offset = NORMS[kind]
    weight, bias = (randn(width, like=like) if wanted else None for wanted in (has_weight, has_bias))
    return Norm(centred, weight, bias, 0.01, offset)


def normalized(x, norm):
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x / ((x * x).mean(-1, keepdim=True) + norm.eps).sqrt()
    if norm.weight is not None:
        x = x * (norm.offset + norm.weight.to(x.dtype))
    return x if norm.bias is None else x + norm.bias.to(x.dtype)


def plain(weight, is_output=False):
    return Projection((weight,), (None,), is_output=is_output)


def stored_as(layout, weight, bias):
    """A model's parameters: "whole", "transposed", or the parts between some shares of the rows."""
    if layout in ("whole", "transposed"):
        return (weight.t().contiguous().t() if layout == "transposed" else weight,), (bias,)
    cuts = [int(share * len(weight)) for share in layout]
    biases = [None] * (len(cuts) + 1) if bias is None else [part.clone() for part in bias.tensor_split(cuts)]
    if bias is not None and len(cuts) == 2:  # as in Whisper, whose keys have no bias
        bias[cuts[0] : cuts[1]], biases[1] = 0, None
    return tuple(part.clone() for part in weight.tensor_split(cuts)), tuple(biases)


def check_projection(
    like,
    tokens,
    inputs,
    outputs,
    norm=None,
    bias=False,
    activation=None,
    gated=False,
    adds=False,
    layout="whole",
    is_output=False,
):
    """Returns the kernels that ran."""
    torch.manual_seed(0)
    x, rows = randn(*tokens, inputs, like=like) + 0.5, outputs * (1 + gated)
    weight = randn(rows, inputs, like=like, scale=inputs**-0.5)
    bias = randn(rows, like=like) if bias else None
    norm, residual = norm and random_norm(norm, inputs, like), randn(*tokens, outputs, like=like)

    def reference(dtype):
        y = (x.to(dtype) if norm is None else normalized(x.to(dtype), norm)) @ weight.to(dtype).T
        y = y if bias is None else y + bias.to(dtype)
        y = ACTIVATIONS[activation](y[..., :outputs]) * (y[..., outputs:] if gated else 1)
        return y + residual.to(dtype) if adds else y

    before, add_to = kernels.launches.copy(), residual.clone() if adds else None
    projection = Projection(*stored_as(layout, weight, bias), activation, gated, is_output)
    result = ops.project(x, projection, norm=norm, add_to=add_to)
    assert_accurate(result, reference)
    assert not adds or result is add_to
    return set(kernels.launches - before)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("shape", [(2, 3, 768), (1, 5, 9000), (3, 2, 75), (2, 3, 5, 64)], ids=str)
@pytest.mark.parametrize("adds", [False, True])
def test_a_norm_of_sliced_rows_is_accurate(device, dtype, kind, shape, adds):
    torch.manual_seed(0)
    like, before = (device, dtype), kernels.launches["normalize"]
    x = (randn(*shape[:-2], shape[-2] + 2, shape[-1], like=like) + 0.5)[..., 1:-1, :]
    norm, residual = random_norm(kind, shape[-1], like), randn(*shape, like=like)
    result = ops.normalize(x, norm, add_to=residual.clone() if adds else None)
    assert_accurate(result, lambda dtype: normalized(x.to(dtype), norm) + (residual.to(dtype) if adds else 0))
    assert kernels.launches["normalize"] - before == (device.type == "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [4, 20, 64, 80, 128, 256, 520])
@pytest.mark.parametrize("tokens", [(1, 1), (3, 7)], ids=str)
def test_the_heads_of_q_and_k_get_their_own_norms_in_one_launch(device, dtype, size, tokens):
    torch.manual_seed(0)
    like, before = (device, dtype), kernels.launches["normalize"]
    heads = (randn(*tokens, 9, size, like=like) + 0.5) * torch.arange(1, 10, device=device)[:, None]
    q, k, _ = heads.split([5, 2, 2], 2)
    q_norm, k_norm = random_norm("rms", size, like), random_norm("layer", size, like)
    q_result, k_result = ops.normalize_heads(q, q_norm, k, k_norm)
    assert_accurate(q_result, lambda dtype: normalized(q.to(dtype), q_norm))
    assert_accurate(k_result, lambda dtype: normalized(k.to(dtype), k_norm))
    assert kernels.launches["normalize"] - before == (device.type == "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "activation", [name for name in ACTIVATIONS if name], ids=lambda name: getattr(name, "__name__", name)
)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [(1, 1), (4, 2), (3, 5)], ids=str)
def test_an_activation_is_accurate_in_one_kernel_for_few_tokens_and_after_cublas_for_more(
    device, dtype, activation, gated, tokens
):
    ran = check_projection((device, dtype), tokens, 200, 2500, "rms", True, activation, gated)
    if device.type == "cuda" and isinstance(activation, str):
        is_fused = math.prod(tokens) <= 8 and dtype != torch.float32
        assert ran == ({"project"} if is_fused else {"normalize", "activate"})


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "is_fused"),
    [(1, 8, 300, True), (2, 14336, 140, True), (8, 4096, 300, True), (2, 64, 50257, True), (8, 20000, 60, False)],
)
def test_extreme_sizes_are_accurate_and_those_that_do_not_fit_go_to_cublas(device, tokens, inputs, outputs, is_fused):
    ran = check_projection((device, torch.bfloat16), (tokens, 1), inputs, outputs, "layer", True, adds=True)
    if device.type == "cpu" or not is_fused:
        assert "project" not in ran
    elif surely_fit(tokens, inputs):
        assert "project" in ran


@pytest.mark.parametrize("tokens", [1, 3, 8])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 300), (20008, 140), (1096, 8001), (1096, 9000)])
def test_tokens_of_any_width_need_no_cublas_without_a_norm(device, tokens, inputs, outputs):
    ran = check_projection((device, torch.bfloat16), (tokens, 1), inputs, outputs, adds=True)
    assert ran == ({"project"} if device.type == "cuda" else set())


@pytest.mark.skipif(not ON_HOPPER, reason="needs a GPU on which kernels overlap")
@pytest.mark.parametrize("tokens", [1, 5, 8])
@pytest.mark.parametrize("normed", [False, True])
def test_an_output_projection_shares_an_sm_with_an_input_one_and_never_with_itself(
    tokens, normed, tmp_path, monkeypatch
):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    like, trace = ("cuda", torch.bfloat16), tmp_path / "trace.json"
    up, down = plain(randn(8192, 2048, like=like)), plain(randn(2048, 8192, like=like), is_output=True)
    x, norm = randn(tokens, 1, 2048, like=like), random_norm("rms", 2048, like) if normed else None
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        ops.project(ops.project(x, up, norm=norm), down)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    events = sorted(json.loads(trace.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    first, second = (each["args"]["shared memory"] + RESERVED_BYTES for each in events if each.get("cat") == "kernel")
    assert first + second <= torch.cuda.get_device_properties().shared_memory_per_multiprocessor < 2 * second


def test_no_tokens_give_an_empty_result_and_launch_nothing(device):
    like, before = (device, torch.float16), kernels.launches.copy()
    x, norm = randn(0, 1, 64, like=like), random_norm("rms", 64, like)
    assert ops.normalize(x, norm).shape == (0, 1, 64)
    assert ops.project(x, plain(randn(32, 64, like=like)), norm=norm).shape == (0, 1, 32)
    assert kernels.launches == before


def test_a_norm_whose_vectors_are_strided_is_applied(device):
    like = device, torch.bfloat16
    x, weight, vectors = randn(2, 1, 64, like=like), randn(90, 64, like=like), randn(64, 2, like=like)
    norm = Norm(True, *vectors.unbind(1), 0.01)
    result = ops.project(x, plain(weight), norm=norm)
    assert_accurate(result, lambda dtype: normalized(x.to(dtype), norm) @ weight.to(dtype).T)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_any_projection_is_accurate(device, dtype):
    @settings(max_examples=60)
    @given(
        st.tuples(st.integers(1, 5), st.integers(1, 2)),
        st.one_of(st.integers(1, 330).map(lambda eights: 8 * eights), st.integers(20, 99)),
        st.integers(100, 5000 if device.type == "cuda" else 300),
        st.sampled_from([None, *NORMS]),
        st.booleans(),
        st.sampled_from([(None, False), ("silu", True), ("gelu", False)]),
        st.booleans(),
        st.sampled_from(LAYOUTS),
    )
    def check(tokens, inputs, outputs, norm, bias, activation, adds, layout):
        check_projection((device, dtype), tokens, inputs, outputs, norm, bias, *activation, adds, layout)

    check()


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
@pytest.mark.parametrize("tokens", [1, 8, 9, 30, 40, 48, 49, 100, 128, 150, 200])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(8, 104), (768, 2304), (3080, 776), (1600, 40), (200, 4800), (200, 20008)]
)
@pytest.mark.parametrize("options", [("layer", True, "silu", True, False), (None, True, None, False, True)], ids=str)
def test_weights_in_parts_or_transposed_are_read_where_they_lie(device, layout, tokens, inputs, outputs, options):
    ran = check_projection((device, torch.bfloat16), (tokens, 1), inputs, outputs, *options, layout)
    if device.type == "cuda" and (layout != LAYOUTS[3] or not options[3]):  # no model has a gate in three parts
        most = MAX_GATED_TOKENS if options[3] else MAX_JOINED_TOKENS
        is_crowded = ON_HOPPER and options[3] and layout != "transposed" and 2 * tokens * inputs > MAX_STAGED_BYTES
        is_few = tokens <= 8 and not is_crowded
        may_lack_room = is_few and options[0] is not None and not surely_fit(tokens, inputs)
        assert ("project" in ran) == is_few or may_lack_room
        assert ("project_hopper" in ran) == (ON_HOPPER and not is_few and tokens <= most and layout != "transposed")
        if options[3]:
            assert ("project_tiles_hopper" in ran) == (ON_HOPPER and tokens > most and layout != "transposed")


@pytest.mark.parametrize("tokens", [1, 8, 9, 64, MAX_JOINED_TOKENS, MAX_JOINED_TOKENS + 1, 600])
@pytest.mark.parametrize("tiny", [8, 32])
@pytest.mark.parametrize("norm", [None, "rms from one"])
def test_four_weights_of_which_two_are_tiny_take_one_launch(device, tokens, tiny, norm):
    """A delta net's first projection."""
    inputs, large = (1096, 2048) if device.type == "cuda" else (72, 64)
    ends = large, large + large // 2, large + large // 2 + tiny
    outputs = ends[-1] + tiny
    shares = tuple((end + 0.5) / outputs for end in ends)
    ran = check_projection((device, torch.bfloat16), (tokens, 1), inputs, outputs, norm, layout=shares)
    if device.type == "cuda" and (tokens <= 8 or ON_HOPPER):
        of_many = "project_hopper" if tokens <= MAX_JOINED_TOKENS else "project_tiles_hopper"
        assert ran - {"normalize"} == {"project" if tokens <= 8 else of_many}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 16, 256), (3, 7, 5, 72), (2, 3, 4, 20)], ids=str)
def test_heads_are_gated_in_place_by_gates_that_lie_between_the_queries(device, dtype, shape):
    torch.manual_seed(0)
    like, before, (*tokens, heads, size) = (device, dtype), kernels.launches["gate"], shape
    x, projected = randn(*shape, like=like), randn(*tokens, 2 * heads + 1, size, like=like, scale=3)
    gates, result = projected[:, :, 1::2], x.clone()
    gates[0, 0, 0, :2] = torch.tensor([-200, 200])  # exp(200) is infinite in float32
    assert ops.gate(result, gates) is result
    assert_accurate(result, lambda dtype: x.to(dtype) * gates.to(dtype).sigmoid())
    assert kernels.launches["gate"] - before == (x.is_cuda and size * x.itemsize % 16 == 0)


@pytest.mark.parametrize("tokens", [9, 33, MAX_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS + 1])
@pytest.mark.parametrize(("inputs", "outputs"), [(2056, 4096), (4096, 2560), (3080, 1001), (72, 1024), (200, 64)])
def test_an_output_projection_is_accurate_however_many_blocks_share_its_inputs(device, tokens, inputs, outputs):
    sizes = (tokens, 1), inputs, outputs if device.type == "cuda" else outputs // 16
    ran = check_projection((device, torch.bfloat16), *sizes, bias=True, adds=True, is_output=True)
    assert ("project_hopper" in ran) == (device.type == "cuda" and ON_HOPPER and tokens <= MAX_OUTPUT_TOKENS)


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_any_projection_of_many_tokens_is_accurate_in_one_launch(dtype, gated, monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")

    @settings(max_examples=150)
    @given(
        st.one_of(st.integers(MAX_JOINED_TOKENS + 1, 700), st.integers(2000, 4500)),
        st.integers(1, 130).map(lambda eights: 8 * eights),
        st.integers(1, 300).map(lambda units: 32 * units),
        st.booleans(),
        st.sampled_from([name for name in ACTIVATIONS if isinstance(name, str)] if gated else [None]),
        st.sampled_from(["whole", (0.5,)] if gated else [(0.25,), (0.5, 0.75)]),
    )
    def check(tokens, inputs, outputs, bias, activation, layout):
        sizes = (tokens, 1), inputs, outputs + 8 * gated
        ran = check_projection(("cuda", dtype), *sizes, None, bias, activation, gated, False, layout)
        assert ran == {"project_tiles_hopper"}

    check()


@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (1, 5), (4, 2), (9, 1)], ids=str)
@pytest.mark.parametrize("inputs", [8, 1096, 4096])
@pytest.mark.parametrize("by_input", [False, True])
@pytest.mark.parametrize("gate_last", [False, True])
def test_deepspeeds_forms_of_a_weight_give_the_projection_and_its_norm(device, tokens, inputs, by_input, gate_last):
    torch.manual_seed(0)
    like, before = (device, torch.float16), kernels.launches.copy()
    x, norm = randn(*tokens, inputs, like=like) + 0.5, random_norm("layer", inputs, like)
    weight, bias = randn(624, inputs, like=like, scale=inputs**-0.5), randn(624, like=like)

    def reference(dtype):
        scaled, gate = (normalized(x.to(dtype), norm) @ weight.to(dtype).T + bias.to(dtype)).chunk(2, -1)
        if not gate_last:
            scaled, gate = gate, scaled
        return ACTIVATIONS["silu"](gate) * scaled

    held = weight.t().contiguous() if by_input else weight
    projection = Projection((held,), (bias,), "silu", True, by_input=by_input, gate_last=gate_last)
    result, normed = ops.project_with_norm(x, projection, norm)
    assert_accurate(result, reference)
    assert_accurate(normed, lambda dtype: normalized(x.to(dtype), norm))
    if device.type == "cuda" and surely_fit(math.prod(tokens), inputs):
        assert (set(kernels.launches - before) == {"project"}) == (math.prod(tokens) <= 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [75, 768, 9000])
@pytest.mark.parametrize("offset", [0, 2])
def test_an_embedding_gives_the_tables_rows_and_nan_for_an_id_outside_it(device, dtype, width, offset):
    table, before = randn(20, width, like=(device, dtype)), kernels.launches["embed"]
    rows = torch.tensor([[0, 19, 7], [20, -1, 3], [2**40, -(2**62), 5]], device=device)
    known = (rows >= 0) & (rows < 20)
    found = ops.embed(table, (rows - offset).t(), offset=offset).transpose(0, 1)
    assert torch.equal(found[known], table[rows[known]]) and found[~known].isnan().all()
    held = randn(2, 3, width, like=(device, dtype))
    assert torch.equal(ops.embed(table, rows[:1].int(), add_to=held.clone()), held + table[rows[:1]])
    assert kernels.launches["embed"] - before == 2 * (device.type == "cuda")


def test_a_nan_token_spoils_no_other_and_the_same_input_gives_the_same_bits(device):
    like = device, torch.bfloat16
    x, projection = randn(3, 1, 1096, like=like), plain(randn(700, 1096, like=like))
    norm = random_norm("layer", 1096, like)
    clean = ops.project(x, projection, norm=norm)
    x[1] = torch.nan
    spoilt = ops.project(x, projection, norm=norm)
    assert spoilt[1].isnan().all()
    assert torch.equal(spoilt[::2], clean[::2])
