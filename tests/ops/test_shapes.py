"""Dtypes, head counts, head sizes and lengths, with no option but the causal rule."""

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Operands
from tests.ops.harness import BF16, FP16, FP32, both_phases, check_attend, check_cached, options_for, same_bits

HEAD_SIZES = [
    *((BF16, size) for size in (8, 32, 64, 72, 80, 96, 128, 192, 256)),
    *((FP16, size) for size in (64, 128)),
    *((FP32, size) for size in (8, 64, 72, 128, 256)),
]


@pytest.mark.parametrize(("dtype", "size"), HEAD_SIZES, ids=str)
@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (3, 700), (40, 40), (270, 430)])
def test_every_dtype_and_head_size_is_accurate(target, dtype, size, tokens, keys):
    check_attend(target, *target.qkv(tokens, keys, size=size, dtype=dtype), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (8, 2), (10, 2), (14, 2), (6, 1), (71, 1)])
@pytest.mark.parametrize("tokens", [1, 3, 16, 70])
def test_each_query_head_reads_its_own_kv_head(target, heads, kv_heads, tokens):
    check_attend(target, *target.qkv(tokens, 150, heads=heads, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize("tokens", range(1, 19))
def test_every_small_number_of_new_tokens_is_accurate(target, tokens):
    check_cached(target, *target.step(tokens, [0, 333], heads=10), [0, 333], target.rotation(64), causal=True)


@pytest.mark.parametrize("size", [72, 128, 256])
@pytest.mark.parametrize("tokens", [7, 13])
def test_many_rows_of_wide_heads_share_one_pass(target, size, tokens):
    lengths = [900, 21]
    check_cached(target, *target.step(tokens, lengths, heads=8, size=size), lengths, target.rotation(size), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 385])
def test_lengths_around_a_tile_edge_are_accurate(target, causal, length):
    check_attend(target, *target.qkv(length, length, batch=1), causal=causal)
    check_attend(target, *target.qkv(1, length), causal=causal)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("tokens", "keys", "causal"), [(1100, 1100, True), (200, 3001, True), (500, 1500, False)])
def test_long_prefills_are_accurate(target, size, tokens, keys, causal):
    check_attend(target, *target.qkv(tokens, keys, batch=1, heads=2, kv_heads=1, size=size), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_a_prefill_with_more_blocks_than_the_gpu_has_multiprocessors_is_accurate(target, causal):
    check_attend(target, *target.qkv(200, 200, batch=7, heads=24, kv_heads=6), causal=causal)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (BF16, 128), (FP16, 128), (FP32, 64)], ids=str)
@pytest.mark.parametrize(("batch", "keys"), [(1, 3000), (1, 20_000), (3, 9000), (5, 2500), (150, 70)])
def test_a_decode_step_is_accurate_however_its_keys_are_split(target, dtype, size, batch, keys):
    check_attend(target, *target.qkv(1, keys, batch=batch, kv_heads=1, size=size, dtype=dtype), causal=True)


@pytest.mark.parametrize("batch", [33, 256, 300])
def test_a_large_ragged_decode_batch_is_accurate(target, batch):
    lengths = torch.randint(300, (batch,)).tolist()
    check_cached(target, *target.step(1, lengths, heads=2, kv_heads=1), lengths, target.rotation(64), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("tokens", "keys"), [(5, 2), (16, 1), (40, 7), (400, 130)])
def test_more_queries_than_keys_are_aligned_to_the_last_key(target, causal, tokens, keys):
    context = check_attend(target, *target.qkv(tokens, keys), causal=causal)
    assert (context[:, : tokens - keys] == 0).all() == causal


@both_phases
@pytest.mark.parametrize("window", [None, 1000])
def test_every_visible_key_counts_exactly_once(target, tokens, window):
    """Among thousands of random values, a key that is lost or counted twice would drown in the rounding."""
    q, k, _ = target.qkv(tokens, 2900, batch=1)
    v = torch.eye(64).repeat(46, 1)[None, :2900, None].repeat(1, 1, 2, 1).to(k)
    check_attend(target, torch.zeros_like(q), k, v, causal=True, window=window)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("drift", [(0, -60), (-60, 0)], ids=["falling", "rising"])
def test_scores_that_drift_along_the_keys_are_rescaled(target, tokens, dtype, drift):
    q, k, v = target.qkv(tokens, 1500, batch=1, dtype=dtype)
    q[..., 0] = 8
    k[..., 0] = torch.linspace(*drift, 1500, device=target.device)[:, None]
    check_attend(target, q, k, v, causal=True)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("height", [9, 12, 14, 200])
def test_a_key_that_towers_over_those_after_it_is_weighed_right_and_disturbs_no_other_query(
    target, tokens, dtype, height
):
    """Its weight, against the later keys' maximum, lies around the end of float16's range or past float32's."""
    q, k, v = target.qkv(tokens, 700, batch=1, dtype=dtype)
    q[..., 0], k[..., 0] = 0, 0
    k[:, 3, :, 0] = height
    unmoved = check_attend(target, q, k, v, causal=True)
    q[:, ::2, :, 0] = 8
    assert same_bits(check_attend(target, q, k, v, causal=True)[:, 1::2], unmoved[:, 1::2])


@both_phases
def test_scores_beyond_float16s_range_do_not_overflow(target, tokens):
    q, k, v = target.qkv(tokens, 200, heads=2, dtype=FP16)
    q.fill_(200)
    k[:, 77] = 100
    with target.launching(target.kernels_for(q)):
        context = ops.attend(q, k, v, options_for(q))
    # One key has all the weight. That weight and the result may each be rounded once.
    torch.testing.assert_close(context, v[:, 77:78].expand_as(q), rtol=torch.finfo(FP16).eps * 2, atol=2**-24)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_no_keys_give_zeros(target, tokens, dtype):
    q, k, v = target.qkv(tokens, 0, dtype=dtype)
    assert torch.equal(ops.attend(q, k, v, options_for(q)), torch.zeros_like(q))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"tokens": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 0}], ids=str)
def test_no_queries_give_an_empty_result(target, shape):
    shape = {"tokens": 3, **shape}
    q, k, v = target.qkv(keys=shape["tokens"], **shape)
    caches = target.caches([2] * len(q), 9, kv_heads=k.shape[2])
    lengths, options = target.ints([2] * len(q)), options_for(q, causal=True)
    assert ops.attend(q, k, v, options).shape == q.shape
    assert ops.attend_cached(Operands(q, *caches, k, v, lengths), target.rotation(64), options).shape == q.shape


@pytest.mark.parametrize("tokens", [1, 17])
def test_more_sequences_than_a_grid_has_rows_are_accurate(target, tokens):
    q, k, v = target.qkv(tokens, 2, batch=66_000, heads=1, kv_heads=1, size=8)
    check_attend(target, q, k, v)
