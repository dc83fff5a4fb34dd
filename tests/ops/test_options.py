"""Scale, window, softcap, ALiBi, masks and the key bias."""

import pytest
import torch

from ds_ops import ops
from tests import oracle
from tests.ops.harness import BF16, FP16, FP32, both_phases, check_attend, check_cached, options_for, same_bits

bf16_and_fp32 = pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
MASK_SHAPES = ["B11T", "111T", "1H1T", "11ST", "B1ST", "BHST"]


def mask_shape(letters, tokens, keys):
    return [{"B": 2, "H": 4, "S": tokens, "T": keys, "1": 1}[letter] for letter in letters]


@both_phases
@pytest.mark.parametrize("scale", [0.01, 1])
def test_scale_multiplies_the_scores(target, tokens, scale):
    check_attend(target, *target.qkv(tokens, 300), scale=scale)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 2, 64, 129, 300])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 700), (8, 700), (8, 5), (450, 450), (150, 700), (300, 100)])
def test_a_window_counts_the_querys_own_key(target, causal, window, tokens, keys):
    check_attend(target, *target.qkv(tokens, keys, batch=1), causal=causal, window=window)


@both_phases
@pytest.mark.parametrize("window", [2**30 - 1, 2**31, 10**400], ids=["2**30-1", "2**31", "10**400"])
def test_a_huge_window_hides_nothing(target, tokens, window):
    check_attend(target, *target.qkv(tokens, 200), window=window)


@both_phases
@bf16_and_fp32
@pytest.mark.parametrize(("softcap", "scale"), [(1.5, 0.125), (30.0, 1.0)])
def test_softcap_bounds_the_scaled_scores(target, tokens, dtype, softcap, scale):
    check_attend(target, *target.qkv(tokens, 300, dtype=dtype), causal=True, softcap=softcap, scale=scale)


@both_phases
@pytest.mark.parametrize("size", [96, 128, 256])
@pytest.mark.parametrize("option", ["softcap", "mask"])
def test_wide_heads_are_accurate_with_the_options_that_change_their_tiles(target, tokens, size, option):
    value = 3.0 if option == "softcap" else target.keep(2, 1, 1, 300 + 3 * tokens)
    check_attend(target, *target.qkv(3 * tokens, 300 + 3 * tokens, size=size), causal=True, **{option: value})


@both_phases
@bf16_and_fp32
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("slope_rows", [1, 2])
def test_alibi_charges_for_the_distance(target, tokens, dtype, causal, slope_rows):
    slopes = target.slopes(slope_rows, 4)
    check_attend(target, *target.qkv(tokens, 900, dtype=dtype), causal=causal, alibi_slopes=slopes)


@both_phases
@bf16_and_fp32
@pytest.mark.parametrize("letters", MASK_SHAPES)
def test_a_bool_mask_broadcasts(target, tokens, dtype, letters):
    check_attend(target, *target.qkv(tokens, 333, dtype=dtype), mask=target.keep(*mask_shape(letters, tokens, 333)))


@both_phases
@pytest.mark.parametrize(("dtype", "mask_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP32, FP32)], ids=str)
@pytest.mark.parametrize("letters", ["B11T", "BHST"])
def test_a_float_mask_is_added(target, tokens, dtype, mask_dtype, letters):
    shape = mask_shape(letters, tokens, 333)
    mask = target.randn(*shape, dtype=mask_dtype).masked_fill(~target.keep(*shape), -torch.inf)
    check_attend(target, *target.qkv(tokens, 333, dtype=dtype), causal=True, mask=mask)


@both_phases
@pytest.mark.parametrize("letters", ["BH1T", "1H1T", "B11T"])
def test_the_key_bias_is_added(target, tokens, letters):
    key_bias = target.randn(*mask_shape(letters, tokens, 333), dtype=FP32)
    check_attend(target, *target.qkv(tokens, 333), causal=True, key_bias=key_bias)


@both_phases
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (FP16, 128), (FP32, 64)], ids=str)
@pytest.mark.parametrize("letters", ["B11T", "BHST"])
def test_all_options_apply_in_order(target, tokens, dtype, size, letters):
    lengths = [400, 31]
    check_cached(
        target,
        *target.step(tokens, lengths, size=size, dtype=dtype),
        lengths,
        target.rotation(32),
        scale=0.3,
        causal=True,
        window=250,
        softcap=3.0,
        alibi_slopes=target.slopes(2, 4),
        mask=target.keep(*mask_shape(letters, tokens, 400 + tokens)),
        key_bias=target.randn(2, 4, 1, 400 + tokens, dtype=dtype),
    )


@both_phases
@pytest.mark.parametrize("length", [0, 1, 130, 500])
@pytest.mark.parametrize("term", ["mask", "dense mask", "key_bias"])
def test_a_term_of_any_length_hides_the_keys_past_its_end(target, tokens, length, term):
    q, k, v = target.qkv(tokens, 300)
    k[:, length:] = v[:, length:] = torch.nan
    if term == "key_bias":
        check_attend(target, q, k, v, key_bias=target.randn(2, 4, 1, length, dtype=FP32))
    else:
        check_attend(target, q, k, v, mask=target.keep(2, 1, 1 if term == "mask" else tokens, length))


@both_phases
@pytest.mark.parametrize("mask_dtype", [BF16, FP32], ids=str)
def test_minus_infinity_and_the_lowest_number_hide_alike(target, tokens, mask_dtype):
    q, k, v = target.qkv(tokens, 200)
    keep = target.keep(2, 1, tokens, 200)
    keep[:, :, 1] = False
    zeros = torch.zeros_like(keep, dtype=mask_dtype)
    lows = -torch.inf, torch.finfo(mask_dtype).min, torch.finfo(FP16).min
    first, *others = (check_attend(target, q, k, v, mask=zeros.masked_fill(~keep, low)) for low in lows)
    assert all(same_bits(first, other) for other in others)
    assert (first[:, 1] == 0).all()


@both_phases
@bf16_and_fp32
def test_a_query_that_sees_no_key_gives_zeros_whatever_it_holds(target, tokens, dtype):
    q, k, v = target.qkv(tokens, 200, dtype=dtype)
    mask = target.keep(2, 4, tokens, 200)
    mask[0, 2, 1] = mask[1] = False
    q[0, 1, 2] = q[1] = torch.nan
    context = check_attend(target, q, k, v, mask=mask)
    assert (context[0, 1, 2] == 0).all()
    assert (context[1] == 0).all()


@both_phases
@pytest.mark.parametrize(
    ("dtype", "size", "mask_dtype"),
    [(BF16, 64, torch.bool), (BF16, 64, BF16), (BF16, 128, torch.bool), (BF16, 256, torch.bool), (FP32, 64, FP32)],
    ids=str,
)
@pytest.mark.parametrize("dense", [False, True], ids=["padding", "dense"])
def test_nan_in_hidden_padding_does_not_leak(target, tokens, dtype, size, mask_dtype, dense):
    q, k, v = target.qkv(tokens, 500, batch=3, size=size, dtype=dtype)
    keep = torch.ones(3, 500, dtype=torch.bool, device=target.device)
    keep[0, :397] = keep[1, 301:] = False
    keep[2] = target.keep(500)
    k[~keep] = v[~keep] = torch.nan
    mask = keep[:, None, None] & (target.keep(3, 1, tokens, 500) if dense else True)
    if mask_dtype != torch.bool:
        mask = torch.zeros_like(mask, dtype=mask_dtype).masked_fill(~mask, torch.finfo(mask_dtype).min)
    check_attend(target, q, k, v, causal=True, mask=mask)


@both_phases
def test_infinity_in_hidden_padding_does_not_leak(target, tokens):
    q, k, v = target.qkv(tokens, 300)
    keep = target.keep(2, 300)
    clean = check_attend(target, q, k, v, mask=keep[:, None, None])
    k[~keep], v[~keep] = torch.inf, -torch.inf
    assert torch.equal(ops.attend(q, k, v, options_for(q, mask=keep[:, None, None])), clean)


@both_phases
def test_nan_in_a_key_that_only_one_group_of_heads_hides_does_not_leak(target, tokens):
    q, k, v = target.qkv(tokens, 300)
    keep = target.keep(2, 2, 300)
    k[~keep.mT] = v[~keep.mT] = torch.nan
    check_attend(target, q, k, v, mask=keep.repeat_interleave(2, 1)[:, :, None])


@both_phases
@bf16_and_fp32
@pytest.mark.parametrize("causal", [False, True])
def test_nan_before_the_window_does_not_leak(target, tokens, dtype, causal):
    q, k, v = target.qkv(tokens, 600, dtype=dtype)
    unseen = ~oracle.visible(tokens, 600, target.device, causal=causal, window=101)[0, 0].any(0)
    k[:, unseen] = v[:, unseen] = torch.nan
    check_attend(target, q, k, v, causal=causal, window=101)


@both_phases
def test_nan_in_a_key_reaches_only_the_queries_that_see_it(target, tokens):
    q, k, v = target.qkv(tokens, 200)
    clean = check_attend(target, q, k, v, causal=True)
    k[0, -1, 0] = torch.nan
    context = ops.attend(q, k, v, options_for(q, causal=True))
    reached = torch.zeros_like(q, dtype=torch.bool)
    reached[0, -1, :2] = True
    assert torch.equal(context.isnan(), reached)
    assert torch.equal(context[~reached], clean[~reached])
