"""The layer ops on seeded random rows that lie far from zero, or in which a few channels dwarf the rest."""

import random

import pytest
import torch

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import Projection
from tests.ops.harness import BF16, FP16, FP32
from tests.ops.test_layers import ACTIVATIONS, NORMS, normalized, random_norm
from tests.ops.test_tree import moved_in_place
from tests.oracle import assert_accurate

half_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def draws(device):
    for seed in range(40 if device.type == "cuda" else 4):
        torch.manual_seed(seed)
        yield random.Random(seed)


def uneven_rows(draw, *shape, like):
    rows = torch.randn(shape, device=like[0])
    if draw.random() < 0.6:
        rows[..., draw.sample(range(shape[-1]), 3)] *= 30
    return (rows + draw.choice([-60, 0, 60])).to(like[1])


def projection_of(weight, bias, activation, gated):
    return Projection((weight,), (bias,), activation, gated)


def check_projection(draw, like, tokens, inputs, outputs):
    """Returns the kernels that ran. The bias puts the activation's inputs far below and above zero."""
    activation, gated = draw.choice(["relu", "silu", "gelu", "gelu_tanh"]), draw.random() < 0.5
    x, rows = uneven_rows(draw, tokens, 1, inputs, like=like), outputs * (1 + gated)
    weight = (torch.randn(rows, inputs, device=like[0]) * inputs**-0.5).to(like[1])
    bias = (draw.choice([1, 10, 100]) * torch.randint(-1, 2, (rows,))).to(*like)
    norm = random_norm(draw.choice(list(NORMS)), inputs, like)

    def reference(dtype):
        y = normalized(x.to(dtype), norm) @ weight.to(dtype).T + bias.to(dtype)
        return ACTIVATIONS[activation](y[..., :outputs]) * (y[..., outputs:] if gated else 1)

    before = kernels.launches.copy()
    assert_accurate(ops.project(x, projection_of(weight, bias, activation, gated), norm=norm), reference)
    return set(kernels.launches - before)


@half_dtypes
def test_norms_of_uneven_rows_are_accurate(device, dtype):
    for draw in draws(device):
        like, width, before = (device, dtype), draw.randint(64, draw.choice([300, 20_000])), kernels.launches.copy()
        x = uneven_rows(draw, 2, draw.randint(8, 40), width, like=like)
        norm = random_norm(draw.choice(list(NORMS)), width, like)
        assert_accurate(ops.normalize(x, norm), lambda dtype, x=x, norm=norm: normalized(x.to(dtype), norm))
        assert set(kernels.launches - before) == ({"normalize"} if device.type == "cuda" else set())


@half_dtypes
def test_projections_of_a_few_uneven_rows_are_accurate(device, dtype):
    for draw in draws(device):
        sizes = (
            draw.randint(1, 8),
            8 * draw.randint(8, 256),
            draw.randint(1000, 6000 if device.type == "cuda" else 1200),
        )
        assert check_projection(draw, (device, dtype), *sizes) == ({"project"} if device.type == "cuda" else set())


@half_dtypes
def test_activations_of_many_rows_far_from_zero_are_accurate(device, dtype):
    for draw in draws(device):
        sizes = draw.randint(9, 300 if device.type == "cuda" else 20), draw.randint(64, 200), draw.randint(100, 5000)
        ran = check_projection(draw, (device, dtype), *sizes)
        assert ran == ({"normalize", "activate"} if device.type == "cuda" else set())


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_slots_move_anywhere_in_long_caches_of_any_head_size(device, dtype):
    for draw in draws(device):
        batch, capacity = draw.randint(1, 5), draw.randint(1, 12_000 if device.type == "cuda" else 300)
        shape = 2, 2, batch, draw.randint(1, 3), capacity, 8 * draw.randint(1, 32)
        caches = torch.randn(shape, device=device, dtype=dtype)
        slots = torch.randint(capacity, (2, batch)).sort(0).values
        path = torch.stack([torch.zeros_like(slots[0]), slots[1] - slots[0]], 1)
        expected, before = caches.clone(), kernels.launches["move"]
        for sequence, (root, source) in enumerate(slots.T.tolist()):
            expected[:, :, sequence, :, min(root + 1, source)] = caches[:, :, sequence, :, source]
        assert torch.equal(moved_in_place(caches, slots[0].int().to(device), path), expected)
        assert kernels.launches["move"] - before == (device.type == "cuda")
