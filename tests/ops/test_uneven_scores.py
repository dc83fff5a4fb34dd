"""Long rows of scores that lie far from zero, or in which a few keys hold all the weight."""

import math

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Options
from tests import oracle
from tests.ops.harness import BF16, FP16, FP32, check_cached
from tests.ops.scores import LONG, SHIFTS, make_peaks, make_shifts


@pytest.mark.parametrize("size", [80, 96])
def test_decode_merges_parts_that_alibi_puts_far_below_zero(target, size):
    """At these sizes a thread's share of the merge ends within a row."""
    step = target.step(8, [9000], heads=8, kv_heads=1, size=size)
    slopes = 2 ** -torch.arange(5.0, 13, device=target.device)[None]
    check_cached(target, *step, [9000], causal=True, alibi_slopes=slopes)


@pytest.mark.parametrize("size", [64, 80, 128])
@pytest.mark.parametrize("keys", [700, LONG], ids=["one round", "two rounds"])
@pytest.mark.parametrize("shift", [-150, -4])
def test_decode_merges_many_rows_whose_scores_all_lie_below_zero(target, size, keys, shift):
    q, k_cache, v_cache, k, v = target.step(8, [keys], heads=8, kv_heads=1, size=size)
    check_cached(target, q, k_cache, v_cache, k, v, [keys], shifts=make_shifts(q, k_cache, k, choices=[shift]))


def test_a_prefill_appends_to_a_long_cache_in_which_a_few_keys_hold_the_weight(target):
    q, k_cache, v_cache, k, v = target.step(150, [LONG], heads=2, kv_heads=1)
    make_peaks(k_cache, LONG)
    shifts = make_shifts(q, k_cache, k)
    check_cached(target, q, k_cache, v_cache, k, v, [LONG], target.rotation(32), shifts, causal=True)


def test_float32_keeps_the_many_small_weights_that_follow_a_large_one(target):
    """Each is 2^-30 of the first key's, and together they take a hundred-thousandth of the weight."""
    if not target.prefill:
        pytest.skip("the fallback's sum is torch's own")
    q, k, v = (x.zero_() for x in target.qkv(1, LONG, batch=1, heads=1, kv_heads=1, dtype=FP32))
    q[..., 0], k[:, 0, :, 0], v[:, 0] = 1, 30, 1
    with target.launching({"prefill_portable"}):
        context = ops.attend(q, k, v, Options(math.log(2)))
    assert (context.double() - 1 / (1 + (LONG - 1) * 2**-30)).abs().max() < 4 * torch.finfo(FP32).eps


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("has_peaks", [False, True])
def test_the_softmax_of_long_rows_does_not_change_with_a_shift(target, dtype, has_peaks):
    scores = (2 * target.randn(2, len(SHIFTS), 4, LONG, dtype=dtype)).round()  # whole numbers, which shift exactly
    if has_peaks:
        scores[..., torch.randperm(LONG)[:5]] += 25
    with target.launching({"softmax"}):
        weights = ops.softmax(scores + torch.tensor(SHIFTS).to(scores)[:, None, None], Options(1.0, causal=True))
    oracle.assert_accurate(weights, lambda dtype: oracle.weights(scores.to(dtype), causal=True))
