"""The softmax stage alone."""

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Options
from tests import oracle
from tests.ops.harness import BF16, FP16, FP32, same_bits


def check_softmax(target, scores, **options):
    before = scores.clone()
    with target.launching({"softmax"}):
        weights = ops.softmax(scores, Options(**options))
    assert (weights.dtype, weights.is_contiguous()) == (scores.dtype, True)
    assert same_bits(scores, before)
    oracle.assert_accurate(weights, lambda dtype: oracle.weights(scores.to(dtype), **options))
    return weights


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (1, 5000), (33, 33), (7, 300), (20, 6)])
def test_weights_are_accurate(target, dtype, causal, tokens, keys):
    check_softmax(target, target.randn(2, 3, tokens, keys, dtype=dtype), scale=1.7, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_hidden_scores_get_no_weight_whatever_they_hold(target, causal, tokens):
    rules = {"causal": causal, "window": 25, "mask": target.keep(2, 1, tokens, 90)}
    rules["mask"][1, 0, 0] = False
    hidden = ~oracle.visible(tokens, 100, target.device, **rules)
    weights = check_softmax(target, target.randn(2, 3, tokens, 100).masked_fill(hidden, torch.nan), scale=1.0, **rules)
    assert (weights.masked_select(hidden) == 0).all()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_all_options_apply_in_order(target, dtype):
    check_softmax(
        target,
        target.randn(2, 3, 30, 100, dtype=dtype),
        scale=2.0,
        window=60,
        softcap=3.0,
        alibi_slopes=target.slopes(2, 3),
        mask=target.randn(1, 3, 30, 120, dtype=dtype),
        key_bias=target.randn(2, 3, 1, 95, dtype=FP32),
    )


def test_scores_may_have_any_layout(target):
    check_softmax(target, target.randn(2, 50, 9, 4).permute(0, 3, 2, 1)[:, 1:], scale=1.0, causal=True)
    check_softmax(target, target.randn(1, 1, 9, 50).expand(2, 3, 9, 50), scale=1.0, causal=True)


def test_scaled_scores_beyond_float16s_range_do_not_overflow(target):
    scores = torch.tensor([[[[60000, 59000, -60000]]]], dtype=FP16, device=target.device)
    assert ops.softmax(scores, Options(scale=10.0)).flatten().tolist() == [1, 0, 0]


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)], ids=str)
def test_empty_scores_give_empty_weights(target, shape):
    assert ops.softmax(target.randn(*shape), Options(scale=1.0, causal=True)).shape == shape
