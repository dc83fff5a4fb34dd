"""Paged caches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ds_ops
from ds_ops.fallback import pages
from tests import oracle
from tests.ops.harness import BF16, FP32, both_phases, cached_attention, same_bits
from tests.ops.paging import check_paged, scatter


@both_phases
@pytest.mark.parametrize("block_size", [16, 48, 128, 256, 5])
def test_a_call_appends_and_attends_across_page_edges(target, tokens, block_size):
    lengths = [0, block_size - 1, block_size, 700]
    check_paged(target, *target.step(tokens, lengths), lengths, block_size, target.rotation(64), causal=True)


@both_phases
@pytest.mark.parametrize(("size", "dtype"), [(128, BF16), (256, BF16), (64, FP32)])
def test_other_head_sizes_and_float32(target, tokens, size, dtype):
    step = target.step(tokens, [333, 20], size=size, dtype=dtype)
    check_paged(target, *step, [333, 20], 32, target.rotation(size), causal=True)


@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 3, 16, 17, 140]),
    lengths=st.lists(st.integers(0, 900), min_size=1, max_size=4),
    block_size=st.sampled_from([16, 24, 32, 64, 128, 256]),
    window=st.none() | st.integers(1, 300),
    causal=st.booleans(),
    appends=st.booleans(),
    masked=st.booleans(),
)
def test_any_call_agrees_with_float64(target, tokens, lengths, block_size, window, causal, appends, masked):
    q, k_cache, v_cache, *new = target.step(tokens, lengths)
    mask = target.keep(len(lengths), 1, 1, max(lengths) + tokens) if masked else None
    new = new if appends else (None, None)
    check_paged(target, q, k_cache, v_cache, *new, lengths, block_size, causal=causal, window=window, mask=mask)


@pytest.mark.parametrize(("block_size", "lengths"), [(1, [11000, 3]), (16, [300] * 70)], ids=["long", "many"])
def test_a_block_of_the_decode_kernel_reads_the_table_more_than_once(target, block_size, lengths):
    check_paged(target, *target.step(1, lengths, heads=8, kv_heads=8), lengths, block_size, causal=True)


@both_phases
def test_a_batch_that_the_fallback_gathers_in_parts_keeps_each_sequences_terms(target, tokens, monkeypatch):
    for name in ("CPU_GATHER_BYTES", "GPU_GATHER_BYTES"):
        monkeypatch.setattr(pages, name, 100_000)
    lengths = [5, 300, 0, 40, 90, 17, 200]
    step = target.step(tokens, lengths)
    terms = {"mask": target.keep(7, 1, 1, 300 + tokens), "alibi_slopes": target.slopes(7, step[0].shape[2])}
    check_paged(target, *step, lengths, 16, causal=True, **terms)


def test_blocks_that_lie_too_far_apart_are_refused():
    q, pool = torch.empty(1, 1, 1, 8, device="meta"), torch.empty(2, 2**27, 1, 8, device="meta")[:, :1]
    lengths, table = (torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((1,), (1, 1)))
    with pytest.raises(ValueError, match="lie 4294967296 bytes apart"):
        ds_ops.attention_with_cache(q, pool, pool, cache_lengths=lengths, block_table=table)


def attend(target, q, pools, k, v, lengths, table, **options):
    return ds_ops.attention_with_cache(
        q, *pools, k, v, cache_lengths=target.ints(lengths), block_table=table, **options
    )


@both_phases
def test_sequences_share_the_pages_of_a_prefix(target, tokens):
    lengths = [70, 64, 90]
    q, *caches, k, v = target.step(tokens, lengths)
    for cache in caches:
        cache[1:, :, :64] = cache[0, :, :64]
    table, pools = scatter(caches, [length + tokens for length in lengths], 16)
    for pool in pools:
        pool[table[1:, :4].flatten()] = torch.nan
    table[1:, :4] = table[0, :4]
    oracle.assert_accurate(
        attend(target, q, pools, k, v, lengths, table),
        lambda dtype: cached_attention(q.to(dtype), *caches, k, v, lengths, None, causal=True),
    )


@both_phases
def test_pages_and_slots_behind_the_window_may_hold_anything(target, tokens):
    q, *caches, k, v = target.step(tokens, [300])
    for cache in caches:
        cache[:, :, :261] = torch.nan
    table, pools = scatter(caches, [300 + tokens], 32)
    table[:, :8] = -7
    oracle.assert_accurate(
        attend(target, q, pools, k, v, [300], table, window=40),
        lambda dtype: cached_attention(q.to(dtype), *caches, k, v, [300], None, causal=True, window=40),
    )


@both_phases
@pytest.mark.parametrize("index", [1, 4], ids=["read", "written"])
@pytest.mark.parametrize("page", [-1, "first past the end", 2**31 - 1])
def test_a_page_outside_the_cache_is_refused_on_a_cpu_and_gives_nan_on_a_gpu(target, tokens, index, page):
    lengths = [64, 30]
    q, *caches, k, v = target.step(tokens, lengths)
    table, pools = scatter(caches, [length + tokens for length in lengths], 16)
    table[0, index] = len(pools[0]) if isinstance(page, str) else page
    before = [pool._base.clone() for pool in pools]
    if target.device.type == "cpu":
        with pytest.raises(ValueError, match=rf"block_table\[0, {index}\] is .*, and k_cache has blocks 0 to"):
            attend(target, q, pools, k, v, lengths, table)
        assert all(same_bits(pool._base, old) for pool, old in zip(pools, before, strict=True))
        return
    context = attend(target, q, pools, k, v, lengths, table)
    assert context[0, -1].isnan().all()
    assert all(pool._base[[0, -1]].isnan().all() for pool in pools)
    second = [x[1:] for x in (*caches, k, v)]
    oracle.assert_accurate(
        context[1:], lambda dtype: cached_attention(q[1:].to(dtype), *second, [30], None, causal=True)
    )


def test_a_mask_covers_the_tokens_of_all_pages(target):
    q, *caches, k, v = target.step(1, [40, 20])
    table, pools = scatter(caches, [41, 21], 16)
    mask = target.keep(2, 41)
    oracle.assert_accurate(
        attend(target, q, pools, k, v, [40, 20], table, mask=mask),
        lambda dtype: cached_attention(q.to(dtype), *caches, k, v, [40, 20], None, mask=mask[:, None, None]),
    )


@both_phases
def test_an_empty_table_gives_zeros(target, tokens):
    q, pool = target.randn(2, tokens, 4, 64), target.randn(3, 2, 16, 64)
    assert not attend(target, q, (pool, pool), None, None, [0, 0], target.ints([[], []])).any()


@pytest.mark.parametrize(
    ("table", "lengths", "error", "message"),
    [
        (torch.zeros(2, 2, dtype=torch.int64), [0, 0], TypeError, "block_table must be torch.int32"),
        (torch.zeros(3, 2, dtype=torch.int32), [0, 0], ValueError, r"block_table must be \[B, pages\] = \[2, "),
        (torch.zeros(2, dtype=torch.int32), [0, 0], ValueError, "block_table must have 2 dimensions"),
        ([[0], [1]], [0, 0], TypeError, "block_table must be a tensor"),
        (torch.zeros(2, 2, dtype=torch.int32), [0, 32], ValueError, r"holds 32 tokens, .*cache_lengths\[1\] needs 33"),
    ],
)
def test_a_bad_table_is_refused(table, lengths, error, message):
    (q, k, v), pools = torch.zeros(3, 2, 1, 2, 8), torch.zeros(2, 4, 2, 16, 8)
    with pytest.raises(error, match=message):
        ds_ops.attention_with_cache(q, *pools, k, v, cache_lengths=torch.tensor(lengths).int(), block_table=table)
