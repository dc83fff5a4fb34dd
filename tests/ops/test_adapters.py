"""Projections with low-rank adapters, against float64 arithmetic on each token's merged weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops import ops
from ds_ops.adapter_options import LowRank
from ds_ops.fallback import quantized
from ds_ops.ops import kernels
from ds_ops.options import Projection
from tests.ops.quantized import random_codes, values_of
from tests.ops.test_layers import ACTIVATIONS, normalized, randn, random_norm
from tests.oracle import assert_accurate


def low_rank(rank, inputs, outputs, like):
    """It changes a result about as much as the layer gives."""
    down, up = randn(rank, inputs, like=like, scale=inputs**-0.5), randn(outputs, rank, like=like, scale=rank**-0.5)
    return LowRank(down, up, 0.5 + float(torch.rand(())))


def check(
    like, tokens, inputs, outputs, ranks, picks=None, activation=None, gated=False, norm=None, adds=False, scheme=None
):
    """`ranks` has those of each adapter's parts, with 0 for none."""
    torch.manual_seed(0)
    values = weights = tuple(randn(rows, inputs, like=like, scale=inputs**-0.5) for rows in outputs)
    if scheme:
        codes = [random_codes(scheme, rows, inputs, like[0]) for rows in outputs]
        weights, values = tuple(map(quantized.pack, codes)), list(map(values_of, codes))
    projection = Projection(weights, (None,) * len(outputs), activation, gated)
    parts = [
        [low_rank(rank, inputs, rows, like) if rank else None for rank, rows in zip(own, outputs, strict=True)]
        for own in ranks
    ]
    x, norm = randn(*tokens, inputs, like=like), norm and random_norm(norm, inputs, like)
    residual = randn(*tokens, sum(outputs) >> gated, like=like)
    picks = None if picks is None else picks.to(like[0], torch.int32)

    def reference(dtype):
        normed = x.to(dtype) if norm is None else normalized(x.to(dtype), norm)
        result = torch.cat([normed @ each.to(dtype).T for each in values], 2)
        for number, own in enumerate(parts):
            rows = torch.full(tokens, number == 0) if picks is None else picks == number
            for part, columns in zip(own, result.split(outputs, 2), strict=True):
                if part is not None:
                    columns[rows] += normed[rows] @ part.down.to(dtype).T @ part.up.to(dtype).T * part.scale
        gate, scaled = result.chunk(2, 2) if gated else (result, 1)
        return ACTIVATIONS[activation](gate) * scaled + adds * residual.to(dtype)

    before, adapters = kernels.launches["adapt"], ops.adapters_of(parts, projection, like[1])
    result = ops.project_adapted(x, projection, adapters, picks, norm=norm, add_to=residual.clone() if adds else None)
    assert_accurate(result, reference)
    assert kernels.launches["adapt"] - before == (x.is_cuda and like[1] != torch.float32 and any(map(any, ranks)))


@pytest.mark.parametrize("tokens", [(1, 1), (5, 1), (2, 19), (1, 300)])
@pytest.mark.parametrize("has_picks", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        {"inputs": 2184, "outputs": [136, 40, 40], "norm": "rms"},
        {"inputs": 72, "outputs": [200, 200], "activation": "silu", "gated": True, "norm": "rms"},
        {"inputs": 72, "outputs": [400], "activation": "gelu_tanh", "gated": True, "scheme": "int4 g128"},
        {"inputs": 17_416, "outputs": [24], "adds": True},
    ],
    ids=["qkv", "gate and up", "both in one", "down"],
)
def test_a_layers_projections(device, layer, has_picks, tokens):
    ranks = [own[: len(layer["outputs"])] for own in ([16, 8, 16], [3, 0, 40], [0, 4, 0], [64, 64, 1])]
    picks = torch.randint(-1, 5, tokens, generator=torch.Generator().manual_seed(1)) if has_picks else None
    check((device, torch.bfloat16), tokens, ranks=ranks, picks=picks, **layer)


@settings(max_examples=40)
@given(st.data())
def test_any_shape(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    like, tokens = (device, draw(torch.float16, torch.bfloat16, torch.float32)), (draw(1, 3), draw(1, 2, 17))
    activation = draw(None, "relu", "silu", torch.sin)
    gated = activation is not None and draw(False, True)
    widths = st.integers(1, 20).map(lambda pieces: 8 * pieces)
    outputs = [data.draw(widths)] * 2 if gated else data.draw(st.lists(widths, min_size=1, max_size=3))
    ranks = [[draw(0, 1, 6, 8, 16, 20) for _ in outputs] for _ in range(draw(1, 2, 20))]
    numbers = torch.tensor([[data.draw(st.integers(-1, len(ranks)))] for _ in range(tokens[0])])
    picks = draw(None, numbers.expand(tokens), (numbers + torch.arange(tokens[1])) % len(ranks))
    features = activation, gated, draw(None, "layer"), draw(False, True)
    check(like, tokens, data.draw(widths), outputs, ranks, picks, *features)


def test_an_adapter_of_nan_harms_only_its_own_tokens(device):
    like = device, torch.bfloat16
    projection, good = Projection((randn(24, 16, like=like),), (None,)), low_rank(4, 16, 24, like)
    adapters = ops.adapters_of([[good], [good._replace(up=good.up * torch.nan)]], projection, like[1])
    picks = torch.tensor([[0, 1, -1, 1]], dtype=torch.int32, device=device)
    result = ops.project_adapted(randn(1, 4, 16, like=like), projection, adapters, picks)
    assert result.isnan().any(2).tolist() == [[False, True, False, True]]


def test_an_adapter_for_another_layer_is_refused_with_both_shapes():
    like = "cpu", torch.float32
    with pytest.raises(ValueError, match=r"\[4, 8\] and \[24, 4\].* 16 inputs and 24 outputs"):
        ops.adapters_of([[low_rank(4, 8, 24, like)]], Projection((torch.ones(24, 16),), (None,)), like[1])
