"""How `attention` and `attention_with_cache` read their arguments."""

import numpy as np
import pytest
import torch

import ds_ops
from tests import oracle
from tests.ops.harness import FP32, assert_appended, both_phases, cached_attention, same_bits


def assert_attends(context, q, k, v, **options):
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v, **options))


@both_phases
def test_attention_is_not_causal_and_scales_by_the_head_size_by_default(target, tokens):
    q, k, v = target.qkv(tokens, 200)
    with target.launching(target.kernels_for(q)):
        assert_attends(ds_ops.attention(q, k, v), q, k, v, causal=False, scale=1 / 8)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"scale": 0.3},
        {"window": 9},
        {"softcap": 2},
        {"window": np.int64(9), "scale": np.float32(0.5)},
    ],
    ids=str,
)
def test_both_functions_pass_each_option_on(target, options):
    q, k, v = target.qkv(3, 50)
    assert_attends(ds_ops.attention(q, k, v, **options), q, k, v, **options)
    caches, lengths = (k.transpose(1, 2), v.transpose(1, 2)), target.ints([50, 50])
    context = ds_ops.attention_with_cache(q, *caches, cache_lengths=lengths, **{"causal": False, **options})
    assert_attends(context, q, k, v, **options)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP32, torch.float64], ids=str)
def test_slopes_are_per_head_or_per_sequence_and_head(target, shape, dtype):
    q, k, v = target.qkv(3, 50)
    slopes = target.slopes(*shape).to(dtype)
    assert_attends(ds_ops.attention(q, k, v, alibi_slopes=slopes), q, k, v, alibi_slopes=slopes)


@both_phases
def test_every_form_of_a_padding_mask_gives_one_result(target, tokens):
    q, k, v = target.qkv(tokens, 200)
    keep = target.keep(2, 200)
    keep[1] = False
    forms = [keep, keep.long(), keep.to(torch.uint8)]
    for dtype in (torch.bfloat16, FP32, torch.float64):
        zeros = torch.zeros_like(keep, dtype=dtype)
        forms += [zeros.masked_fill(~keep, low) for low in (-torch.inf, torch.finfo(dtype).min)]
    for form in forms:
        for mask in (form, form[:, None, None], form[:, None, None].repeat(1, 4, tokens, 1)):
            assert_attends(ds_ops.attention(q, k, v, mask=mask), q, k, v, mask=keep[:, None, None])


def test_a_2d_mask_is_batch_by_keys_even_when_it_could_be_queries_by_keys(target):
    q, k, v = target.qkv(2, 50, batch=2)
    keep = target.keep(2, 50)
    assert_attends(ds_ops.attention(q, k, v, mask=keep), q, k, v, mask=keep[:, None, None])


@pytest.mark.parametrize(
    "shape", [(), (50,), (1, 50), (4, 3, 50), (1, 3, 50), (2, 4, 3, 1), (3, 1), (1, 1, 1, 1)], ids=str
)
def test_other_masks_broadcast_from_the_right(target, shape):
    q, k, v = target.qkv(3, 50, batch=3 if shape == (3, 1) else 2)
    mask = target.keep(*shape)
    full = (mask[:, None, None] if len(shape) == 2 else mask).expand(len(q), 4, 3, 50)
    assert_attends(ds_ops.attention(q, k, v, mask=mask), q, k, v, mask=full)


@pytest.mark.parametrize("length", [1, 20, 43, 48])
def test_with_a_cache_a_mask_may_be_short_and_a_length_of_one_broadcasts(target, length):
    q, *caches, k, v = target.step(3, [40, 10])
    call = *(cache.clone() for cache in caches), k, v, [40, 10], None
    mask = target.keep(2, 4, 3, length)
    context = ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=target.ints([40, 10]), mask=mask)
    literal = mask.expand(2, 4, 3, 48) if length == 1 else mask
    oracle.assert_accurate(context, lambda dtype: cached_attention(q.to(dtype), *call, causal=True, mask=literal))


@both_phases
@pytest.mark.parametrize("position_dtype", [None, torch.int32, torch.int64], ids=str)
def test_attention_with_cache_rotates_appends_and_is_causal_by_default(target, tokens, position_dtype):
    q, *caches, k, v = target.step(tokens, [40, 10])
    positions = None if position_dtype is None else torch.randint(999, (2, tokens)).to(target.device, position_dtype)
    rotation = target.rotation(24, interleaved=True, scale=1.2, positions=positions)
    call = *(cache.clone() for cache in caches), k, v, [40, 10], rotation

    rotary = ds_ops.Rotary(rotation.inv_freq.cpu(), interleaved=True, scale=1.2)
    with target.launching(target.kernels_for(q)):
        context = ds_ops.attention_with_cache(
            q, *caches, k, v, cache_lengths=target.ints([40, 10]), rotary=rotary, position_ids=positions
        )
    assert_appended(*caches, *call)
    oracle.assert_accurate(context, lambda dtype: cached_attention(q.to(dtype), *call, causal=True))


@both_phases
@pytest.mark.parametrize("dtype", [torch.float16, FP32], ids=str)
def test_autocast_and_the_default_dtype_change_nothing(target, tokens, dtype):
    q, *caches, k, v = target.step(tokens, [40, 10], dtype=dtype)
    rotary = ds_ops.Rotary(target.rotation(64).inv_freq)

    def attend():
        return ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=target.ints([40, 10]), rotary=rotary)

    expected = attend()
    with torch.autocast(target.device.type, torch.bfloat16):
        assert same_bits(attend(), expected)
    torch.set_default_dtype(torch.float16)
    try:
        assert same_bits(attend(), expected)
    finally:
        torch.set_default_dtype(FP32)
