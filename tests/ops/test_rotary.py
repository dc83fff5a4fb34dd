"""The rotary embedding, and the `Rotary` object."""

import copy

import pytest
import torch

import ds_ops
from ds_ops import ops
from ds_ops.ops.rotary import rotation_on
from ds_ops.options import Operands
from tests.ops.harness import BF16, FP16, FP32, both_phases, check_cached, frequencies, options_for, same_bits

both_forms = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "neighbours"])


@both_phases
@both_forms
@pytest.mark.parametrize(
    ("dtype", "size", "channels"),
    [
        *((BF16, 64, channels) for channels in (2, 8, 20, 24, 32, 62, 64)),
        *((BF16, size, size) for size in (8, 72, 96, 256)),
        (BF16, 80, 20),
        (FP16, 128, 128),
        (FP16, 64, 20),
        (FP32, 64, 64),
        (FP32, 72, 20),
    ],
    ids=str,
)
def test_the_first_channels_of_q_and_k_are_turned(target, tokens, interleaved, dtype, size, channels):
    lengths = [170, 0]
    step = target.step(tokens, lengths, heads=10, kv_heads=5, size=size, dtype=dtype)
    check_cached(target, *step, lengths, target.rotation(channels, interleaved), causal=True)


@both_phases
def test_the_scale_multiplies_only_the_turned_channels(target, tokens):
    check_cached(target, *target.step(tokens, [50, 9]), [50, 9], target.rotation(24, scale=1.4), causal=True)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("low", "high"), [(-50, 50), (8000, 131_072), (10**6, 2 * 10**7)])
def test_given_positions_turn_by_float32_angles_however_far_they_are(target, tokens, dtype, rows, low, high):
    rotation = target.rotation(64, positions=torch.randint(low, high, (rows, tokens)).to(target.device))
    check_cached(target, *target.step(tokens, [50, 9], dtype=dtype), [50, 9], rotation, causal=True)


@both_phases
def test_q_and_k_are_left_as_they_were(target, tokens):
    for dtype in (BF16, FP32):
        q, *caches, k, v = target.step(tokens, [4, 9], dtype=dtype)
        before = q.clone(), k.clone()
        for new in ((k, v), (None, None)):
            ops.attend_cached(Operands(q, *caches, *new, target.ints([4, 9])), target.rotation(64), options_for(q))
        assert all(map(same_bits, (q, k), before))


def test_a_rotary_keeps_its_own_float32_frequencies():
    source = frequencies(16).double().requires_grad_()
    rotary = ds_ops.Rotary(source, interleaved=True, scale=2)
    assert torch.equal(rotary.inv_freq, frequencies(16))
    assert (rotary.inv_freq.requires_grad, rotary.interleaved, rotary.scale) == (False, True, 2.0)
    assert torch.equal(copy.deepcopy(rotary).inv_freq, rotary.inv_freq)

    source = frequencies(16)
    rotary = ds_ops.Rotary(source[::2])
    source.zero_()
    assert torch.equal(rotary.inv_freq, frequencies(16)[::2])
    assert rotary.inv_freq.is_contiguous()


def test_a_rotary_copies_its_frequencies_to_another_device_once():
    rotary = ds_ops.Rotary(frequencies(16))
    elsewhere = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
    first, second = (rotation_on(elsewhere, rotary, None).inv_freq for _ in range(2))
    assert first.device == elsewhere
    assert first is second


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([frequencies(8).bfloat16()], TypeError, "inv_freq.*bfloat16.*again in float32"),
        ([frequencies(8).half()], TypeError, "inv_freq.*float16.*again in float32"),
        ([[1.0, 0.1]], TypeError, "inv_freq must be a tensor, not list"),
        ([torch.ones(2, 4)], ValueError, r"inv_freq.*\[2, 4\]"),
        ([torch.ones(0)], ValueError, r"inv_freq.*\[0\]"),
        ([frequencies(8), False, float("nan")], ValueError, "scale.*nan"),
    ],
)
def test_a_bad_rotary_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ds_ops.Rotary(*arguments)
