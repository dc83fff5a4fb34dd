"""Heads of 264 to 512 channels, which several warps share. One variant serves all these sizes."""

import pytest
import torch

import ds_ops
from ds_ops import ops
from ds_ops.options import Operands
from tests import oracle
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import (
    BF16,
    FP16,
    FP32,
    assert_appended,
    both_phases,
    cached_attention,
    check_attend,
    check_cached,
    check_packed,
    frequencies,
    once_on_each_device,
    options_for,
    same_bits,
)
from tests.ops.paging import check_paged
from tests.ops.ragged import RaggedBatch
from tests.ops.scores import LONG, make_peaks, make_shifts
from tests.ops.test_head_norms import norms_of
from tests.ops.test_layers import normalized
from tests.ops.test_tree import ancestors_of, by_branch, random_forest

pytestmark = once_on_each_device
each_size = pytest.mark.parametrize("size", [264, 320, 512])


@pytest.mark.parametrize("size", [264, 320, 384, 392, 504, 512])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (3, 700), (16, 16), (17, 33), (130, 200)])
def test_every_size_is_accurate(target, size, tokens, keys):
    check_attend(target, *target.qkv(tokens, keys, size=size), causal=True)


@both_phases
@pytest.mark.parametrize(("dtype", "size"), [(FP16, 512), (FP32, 264), (FP32, 512)], ids=str)
def test_the_other_dtypes_are_accurate(target, tokens, dtype, size):
    check_attend(target, *target.qkv(tokens, 200, size=size, dtype=dtype), causal=True)


@each_size
@both_phases
def test_the_public_functions_take_wide_heads(target, size, tokens):
    q, k, v = target.qkv(tokens, tokens, size=size)
    caches = target.caches([0, 0], tokens, size=size)
    with target.launching(target.kernels_for(q)):
        plain = ds_ops.attention(q, k, v)
        cached = ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=target.ints([0, 0]))
    oracle.assert_accurate(plain, lambda dtype: oracle.attention(q.to(dtype), k, v))
    oracle.assert_accurate(cached, lambda dtype: oracle.attention(q.to(dtype), k, v, causal=True))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (16, 2), (20, 1)])
@pytest.mark.parametrize("tokens", [1, 5, 16, 40])
def test_each_query_head_reads_its_own_kv_head(target, heads, kv_heads, tokens):
    lengths = [0, 15, 100]
    step = target.step(tokens, lengths, heads=heads, kv_heads=kv_heads, size=512)
    check_cached(target, *step, lengths, causal=True)


@both_phases
@pytest.mark.parametrize(("size", "turned"), [(264, 264), (320, 64), (512, 128), (512, 512)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_any_share_of_the_channels_turns(target, tokens, size, turned, interleaved):
    step = target.step(tokens, [0, 77], size=size)
    check_cached(target, *step, [0, 77], target.rotation(turned, interleaved), causal=True)


@each_size
@pytest.mark.parametrize("tokens", [1, 16, 40])
def test_queries_and_new_keys_are_normalized_over_all_their_channels(target, size, tokens):
    lengths = [90, 0]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, size=size)
    q, k = (x * torch.linspace(0.2, 3, size).to(x) for x in (q, k))  # so that a sum of some of them is far off
    norms, rotation = norms_of("rms", size, (target.device, BF16)), target.rotation(128)
    old, operands = (k_cache.clone(), v_cache.clone()), Operands(q, k_cache, v_cache, k, v, target.ints(lengths))
    with target.launching_all({"decode"} if tokens <= 16 else {"normalize", "append", "prefill_portable"}):
        context = ops.attend_cached(operands, rotation._replace(norms=norms), options_for(q, causal=True))

    def attended(dtype):
        normed_q, normed_k = (normalized(x.to(dtype), norm) for x, norm in zip((q, k), norms, strict=True))
        return cached_attention(normed_q, *old, normed_k, v, lengths, rotation, causal=True)

    def second_keys(dtype):
        return oracle.rotate(normalized(k[1:].to(dtype), norms[1]), torch.arange(tokens)[None], rotation.inv_freq)

    oracle.assert_accurate(context, attended)
    oracle.assert_accurate(k_cache[1:, :, :tokens].transpose(1, 2), second_keys, "the stored keys")


@both_phases
@pytest.mark.parametrize("size", [264, 512])
@pytest.mark.parametrize("feature", ["window", "sinks", "softcap"])
def test_each_option_is_applied_once_for_all_warps(target, tokens, size, feature):
    options = {"window": 37, "sinks": target.sinks(4, 400), "softcap": 2.0}
    check_attend(target, *target.qkv(tokens, 400, size=size), causal=True, **{feature: options[feature]})


@both_phases
@pytest.mark.parametrize("size", [320, 512])
@pytest.mark.parametrize("dense", [False, True], ids=["padding", "dense"])
def test_a_mask_hides_keys_that_hold_nan(target, tokens, size, dense):
    q, k, v = target.qkv(tokens, 300, size=size)
    keep = target.keep(2, 300)
    keep[0, :197] = False
    k[~keep] = v[~keep] = torch.nan
    mask = keep[:, None, None] & (target.keep(2, 1, tokens, 300) if dense else True)
    check_attend(target, q, k, v, causal=True, mask=mask)


@pytest.mark.parametrize(("size", "block_size"), [(264, 16), (512, 5), (512, 64)])
@pytest.mark.parametrize("tokens", [1, 16, 70])
def test_shuffled_pages_are_read_and_written_where_the_table_says(target, size, block_size, tokens):
    lengths = [0, 63, 200]
    step = target.step(tokens, lengths, size=size)
    check_paged(target, *step, lengths, block_size, target.rotation(128), causal=True)


@pytest.mark.parametrize("size", [320, 512])
@pytest.mark.parametrize(("counts", "lengths"), [([1, 1], [300, 0]), ([1, 70, 0, 8, 9], [200, 0, 5, 31, 60])], ids=str)
def test_a_ragged_batch_is_accurate(target, size, counts, lengths):
    RaggedBatch(target, counts, lengths, 16, size=size).check(rotary=ds_ops.Rotary(frequencies(128)))


@each_size
def test_packed_sequences_are_accurate(target, size):
    q, k, v = (x[0] for x in target.qkv(153, 200, batch=1, size=size))
    check_packed(target, q, k, v, [1, 70, 0, 17, 65], [9, 70, 4, 17, 100], causal=True)


@pytest.mark.parametrize(("tokens", "size", "window"), [(8, 512, None), (41, 264, 20), (64, 512, None)])
def test_a_token_of_a_tree_sees_its_own_branch_alone(target, tokens, size, window):
    lengths, forest = [100, 9], random_forest(2, tokens)
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, size=size)
    old = k_cache.clone(), v_cache.clone()
    tree = options_for(q, causal=True, window=window, ancestors=ancestors_of(forest, target.device))
    with target.launching({"prefill_portable"}):
        context = ops.attend_cached(Operands(q, k_cache, v_cache, k, v, target.ints(lengths)), None, tree)
    assert_appended(k_cache, v_cache, *old, k, v, lengths, None)
    oracle.assert_accurate(
        context, lambda dtype: by_branch(q.to(dtype), *old, k, v, lengths, None, forest, window=window)
    )


@pytest.mark.parametrize("size", [264, 512])
@pytest.mark.parametrize("keys", [700, LONG], ids=["one round", "two rounds"])
def test_decode_merges_many_splits_of_uneven_scores(target, size, keys):
    q, k_cache, v_cache, k, v = target.step(2, [keys], heads=8, kv_heads=1, size=size)
    make_peaks(k_cache, keys)
    check_cached(target, q, k_cache, v_cache, k, v, [keys], shifts=make_shifts(q, k_cache, k), causal=True)


@pytest.mark.parametrize("tokens", [1, 40])
def test_100_000_keys_are_accurate_and_give_the_same_bits_twice(target, tokens):
    q, k, v = target.qkv(tokens, 100_000 if target.prefill else 2500, batch=1, heads=2, kv_heads=1, size=512)
    context = check_attend(target, 2 * q, k, v, causal=True)
    assert same_bits(context, ops.attend(2 * q, k, v, options_for(q, causal=True)))


def test_an_fp8_cache_of_wide_heads_is_accurate_on_the_fallback(target, monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "auto")
    Fp8Call(target._replace(prefill=None), 3, [40, 0], size=512).check(causal=True)
