import pytest
import torch
from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops import SoftmaxOp
from tests import oracle
from tests.op_binding.rig import on_the_kernels, usual_dtype

SCALE = 0.7


def noise(device, *shape, dtype=None):
    return torch.randn(shape).to(device, dtype or usual_dtype(device))


def softmax(scores, mp_size=1, **changes):
    op = SoftmaxOp(DeepSpeedInferenceConfig(256, heads=4 * mp_size, dtype=scores.dtype, mp_size=mp_size))
    arguments = {
        "attn_mask": torch.empty(1),
        "alibi": torch.empty(1),
        "triangular": False,
        "recompute": False,
        "local_attention": False,
        "window_size": 1,
        "async_op": False,
        "layer_scale": SCALE,
        "head_offset": 0,
    }
    with on_the_kernels(scores.is_cuda):
        return op(attn_scores=scores, **(arguments | changes))


def assert_weights(actual, scores, **rules):
    assert actual.dtype == scores.dtype
    oracle.assert_accurate(actual, lambda dtype: oracle.weights(scores.to(dtype), scale=SCALE, **rules))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_weights_come_in_the_scores_dtype_and_the_scores_are_left_alone(device, dtype):
    scores = noise(device, 2, 4, 5, 9, dtype=dtype)
    original = scores.clone()
    assert_weights(softmax(scores), original)
    assert torch.equal(scores, original)


@settings(max_examples=60)
@given(
    batch=st.integers(1, 3),
    tokens=st.integers(1, 9),
    earlier=st.integers(0, 70),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 12),
    mask_form=st.sampled_from([None, "padding", "short", "additive"]),
    with_alibi=st.booleans(),
)
def test_any_mix_of_rules_matches_float64(device, batch, tokens, earlier, causal, window, mask_form, with_alibi):
    torch.manual_seed(0)
    keys = earlier + tokens
    scores = 3 * noise(device, batch, 4, tokens, keys)
    bias = noise(device, batch, 4, 1, keys) if with_alibi else None
    mask = given_mask = None
    if mask_form == "additive":
        mask = given_mask = noise(device, batch, 1, tokens, keys)
    elif mask_form is not None:
        mask = noise(device, batch, 1, 1, keys if mask_form == "padding" else (keys + 1) // 2) > -0.5
        given_mask = mask[:, 0, 0].long()
    weights = softmax(
        scores,
        attn_mask=given_mask,
        alibi=bias.flatten(0, 1) if with_alibi else None,
        triangular=causal,
        local_attention=window is not None,
        window_size=window or 1,
    )
    assert_weights(weights, scores, causal=causal, window=window, mask=mask, key_bias=bias)


@pytest.mark.parametrize("head_offset", [0, 4, 8])
def test_alibi_for_all_the_models_heads_is_cut_at_head_offset(device, head_offset):
    scores, bias = noise(device, 2, 4, 3, 7), noise(device, 2, 12, 1, 7)
    weights = softmax(scores, mp_size=3, alibi=bias.flatten(0, 1), head_offset=head_offset)
    assert_weights(weights, scores, key_bias=bias[:, head_offset : head_offset + 4])


def test_alibi_for_this_ranks_heads_is_used_whole(device):
    scores, bias = noise(device, 2, 4, 3, 7), noise(device, 2, 4, 1, 7)
    assert_weights(softmax(scores, mp_size=2, alibi=bias.flatten(0, 1), head_offset=4), scores, key_bias=bias)


def test_softmax_fallback_is_static_and_avoids_the_kernels(device):
    scores = noise(device, 2, 4, 3, 7)
    with on_the_kernels(False):
        weights = SoftmaxOp.softmax_fallback(scores, None, None, True, False, True, 2, False, SCALE, 0, 1)
    assert_weights(weights, scores, causal=True, window=2)


def test_bad_input_is_refused_by_name(device):
    scores = noise(device, 2, 4, 3, 7)
    for bad_scores, changes, message in [
        (scores[0], {}, r"attn_scores must be \[B, H, S, T\], and is \[4, 3, 7\]"),
        (scores.long(), {}, "scores.*int64"),
        (scores, {"attn_mask": noise(device, 2, 8)}, r"attn_mask.*\[2, 7\].*\[2, 8\]"),
        (scores, {"alibi": noise(device, 16, 1, 7)}, r"alibi.*\[8, 1, 7\].*\[16, 1, 7\]"),
        (scores, {"alibi": noise(device, 16, 1, 7), "mp_size": 2, "head_offset": 5}, "head_offset must be 0 to 4.*5"),
        (scores, {"local_attention": True, "window_size": 0}, "window_size must be at least 1, and is 0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            softmax(bad_scores, **changes)
    with pytest.raises(TypeError, match="attn_scores must be a"):
        SoftmaxOp.softmax_fallback(None, None, None, True, False, False, 1, False, SCALE, 0, 1)
