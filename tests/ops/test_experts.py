"""Mixtures of experts against float64 arithmetic."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops import ops
from ds_ops.expert_options import ClampedGate, GatedPart, Routing
from ds_ops.fallback import quantized
from ds_ops.ops import kernels
from tests.ops.experts import Mixture, mxfp4_codes
from tests.ops.test_layers import normalized, randn, random_norm
from tests.oracle import assert_accurate

HALVES = [torch.float16, torch.bfloat16]
FORMS = ["plain", "transposed", "mxfp4", "fp8 channel", "fp8 block", "int8 channel", "int4 g128", "int4 g32 zeros"]
GPT_OSS = {"activation": ClampedGate(1.0, 1.702), "bias": True, "turns": True}  # a limit that many values pass


def uneven_logits(tokens, number, like):
    """Some experts are far more popular than others, so their tiles have every size."""
    return randn(*tokens, number, like=like) + randn(number, like=like)


def check(like, mixture, tokens, adds=True, logits=None, shared=None):
    experts, before = mixture.experts, kernels.launches["mix"]
    x = randn(*tokens, experts.input.weight.shape[-1], like=like)
    logits = uneven_logits(tokens, experts.number, like) if logits is None else logits
    residual = randn(*x.shape, like=like) if adds else None
    add_to = residual.clone() if adds else None
    result = ops.mix_experts(x, logits, mixture.routing, experts, add_to=add_to, shared=shared)
    assert_accurate(result, partial(mixture.expected, x, logits, residual, shared=shared))
    assert result is add_to or not adds
    assert kernels.launches["mix"] - before == (x.is_cuda and like[1] in HALVES)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_weights_at_each_size_of_tile(device, dtype, form):
    like = device, dtype
    torch.manual_seed(0)
    # Whole blocks of scales, or else widths that end within a tile, a stage and a run. A GPU's fill the ring twice.
    widths = (256, 128) if form == "fp8 block" else (200, 72)
    widths = widths if device.type == "cpu" else (widths[0] + 2048, widths[1] + 640)
    mixture = Mixture.random(like, Routing(2), 16, *widths, form, **GPT_OSS if form in FORMS[1:3] else {})
    for tokens in [(1, 1), (2, 1), (3, 13), (1, 64), (2, 33)] + [(1, 300), (1, 1100)] * (device.type == "cuda"):
        check(like, mixture, tokens)


@pytest.mark.parametrize("number", [128, 129, 256, 257, 512])
@pytest.mark.parametrize("form", ["plain", "transposed", "mxfp4", "int4 g32 zeros"])
def test_a_lone_token_reaches_the_first_and_the_last_expert(device, form, number):
    like = device, torch.bfloat16
    torch.manual_seed(0)
    logits = uneven_logits((1, 1), number, like)
    logits[..., [0, -1]] = logits.max() + 1
    # So wide, since among a few dozen outputs the plain arithmetic's largest error is a matter of luck.
    check(like, Mixture.random(like, Routing(4), number, 512, 72, form), (1, 1), logits=logits)


@pytest.mark.parametrize("tokens", [(1, 1), (2, 1), (1, 40), (1, 70)])
@pytest.mark.parametrize("number", [32, 160, 256, 288])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(8),
        Routing(4, renormalizes=False, scale=1.5),
        Routing(6, is_sigmoid=True, renormalizes=False),
        Routing(10, is_sigmoid=True, scale=2.5, choice_bias=True),
        Routing(5, is_sigmoid=True, choice_bias=True, groups=8, kept_groups=3),
        Routing(6, renormalizes=False, scale=16.0, groups=8, kept_groups=3),
        Routing(8, logit_scale=0.3, expert_scales=True),
        Routing(4, is_sigmoid=True, renormalizes=False, logit_scale=2.0, expert_scales=True),
    ],
)
def test_each_router(device, routing, number, tokens):
    like = device, torch.bfloat16
    torch.manual_seed(0)
    routing = routing._replace(choice_bias=routing.choice_bias and 0.3 * torch.randn(number, device=device) - 0.5)
    routing = routing._replace(expert_scales=routing.expert_scales and 1 + randn(number, like=like, scale=0.5))
    logits = uneven_logits(tokens, number, (device, torch.float32 if routing.is_sigmoid else like[1]))
    check(like, Mixture.random(like, routing, number, 64, 32), tokens, logits=logits)


@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (1, 5), (2, 40)], ids=str)
@pytest.mark.parametrize("adds", [False, True])
def test_a_shared_expert_is_gated_and_its_gate_and_the_logits_may_be_columns_of_one_projection(device, tokens, adds):
    like = device, torch.bfloat16
    torch.manual_seed(0)
    _, logits, gate, _ = uneven_logits(tokens, 45, like).split([3, 32, 1, 9], 2)
    shared = GatedPart(randn(*tokens, 136, like=like), gate)
    check(like, Mixture.random(like, Routing(4), 32, 136, 72), tokens, adds, logits, shared)


@pytest.mark.parametrize("tokens", [(1, 1), (4, 2), (3, 3)], ids=str)
@pytest.mark.parametrize(("number", "width"), [(5, 8), (64, 2056), (256, 8192), (3, 8200), (8, 75)])
@pytest.mark.parametrize("has_float_router", [False, True])
@pytest.mark.parametrize("kind", ["rms", "rms from one", "layer"])
def test_a_routers_logits_are_float32_products_of_the_norm_that_comes_with_them(
    device, tokens, number, width, has_float_router, kind
):
    like, before = (device, torch.bfloat16), kernels.launches["score"]
    torch.manual_seed(0)
    x, norm = randn(*tokens, width, like=like) + 0.5, random_norm(kind, width, like)
    router = randn(number, width, like=(device, torch.float32) if has_float_router else like, scale=width**-0.5)
    logits, normed = ops.score_experts(x, router, norm)
    assert_accurate(normed, lambda dtype: normalized(x.to(dtype), norm), "the norm")
    # Any rounding to half precision would be some hundred times this.
    torch.testing.assert_close(logits, (normed.double() @ router.double().T).float(), rtol=2e-5, atol=2e-5)
    is_fused = x[..., 0].numel() <= 8 and width % 8 == 0 and width <= 8192 and not norm.centred
    assert kernels.launches["score"] - before == (x.is_cuda and is_fused)


@settings(max_examples=30)
@given(st.data())
def test_any_shape(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    like, number = (device, draw(*HALVES, torch.float32)), draw(1, 3, 8, 33, 129)
    torch.manual_seed(data.draw(st.integers(0, 99)))
    widths = [8 * data.draw(st.integers(1, 20)) for _ in range(2)]
    features = draw(*FORMS[:3]), draw("silu", "gelu_tanh", "relu", GPT_OSS["activation"]), draw(0, 1), draw(0, 1) == 1
    mixture = Mixture.random(like, Routing(data.draw(st.integers(1, min(number, 9)))), number, *widths, *features)
    check(like, mixture, (draw(1, 2), draw(1, 3, 17, 70)), adds=draw(False, True))


@pytest.mark.parametrize("tokens", [1, 50])
def test_among_equal_logits_the_lower_numbers_are_picked(device, tokens):
    like = device, torch.bfloat16
    logits = torch.randint(1, 4, (1, tokens, 70), device=device).to(like[1])
    check(like, Mixture.random(like, Routing(5), 70, 32, 16), (1, tokens), logits=logits)


@pytest.mark.parametrize("tokens", [2, 30, 700])
def test_results_repeat_and_a_token_of_nan_harms_no_other(device, tokens):
    like = device, torch.bfloat16
    torch.manual_seed(0)
    routing, experts, _ = Mixture.random(like, Routing(4), 32, 136, 72)
    x, logits = randn(1, tokens, 136, like=like), uneven_logits((1, tokens), 32, like)
    first = ops.mix_experts(x, logits, routing, experts)
    assert all(torch.equal(first, ops.mix_experts(x, logits, routing, experts)) for _ in range(3))
    x[0, 0], logits[0, 0] = torch.nan, torch.nan
    spoilt = ops.mix_experts(x, logits, routing, experts)
    assert spoilt[0, 0].isnan().all()
    torch.testing.assert_close(spoilt[0, 1:], first[0, 1:])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tokens", [1, 20, 200])
def test_a_graph_follows_new_picks(tokens):
    like = torch.device("cuda"), torch.bfloat16
    mixture = Mixture.random(like, Routing(4), 32, 136, 72)
    x, logits = randn(1, tokens, 136, like=like), uneven_logits((1, tokens), 32, like)
    ops.mix_experts(x, logits, *mixture[:2])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.mix_experts(x, logits, *mixture[:2])
    for _ in range(2):
        logits.copy_(uneven_logits((1, tokens), 32, like))
        graph.replay()
        assert_accurate(result, partial(mixture.expected, x, logits, None))


def test_mxfp4_unpacks_to_what_was_packed():
    codes, values = mxfp4_codes(5, 96, "cpu")
    weight = quantized.pack(codes)
    assert torch.equal(quantized.expand(weight, torch.float64), values)
    assert all(map(torch.equal, quantized.unpack(weight)[1:3], codes[1:3]))
    assert 8 * (weight.codes.nbytes + weight.scales.nbytes) == 4.25 * values.numel()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"like": ("cpu", torch.float32)}, "half precision"),
        ({"number": 513}, "512 experts"),
        ({"inner": 12}, "multiples of 8"),
        ({"width": 12}, "multiples of 8"),
        ({"activation": torch.sin}, "activation"),
    ],
)
def test_what_the_kernels_cannot_take_is_named(changes, cause):
    settings = {"like": ("cpu", torch.bfloat16), "routing": Routing(2), "number": 4, "width": 16, "inner": 8} | changes
    obstacle = ops.experts_obstacle(*Mixture.random(**settings)[:2], settings["like"][1])
    assert cause in obstacle if cause else obstacle is None
