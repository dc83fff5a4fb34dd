"""Sizes past what a 32-bit offset or one axis of a grid can hold. On a CPU only the pages in use are ever touched."""

from itertools import pairwise

import pytest
import torch

import ds_ops
from ds_ops import ops
from ds_ops.options import Operands
from tests import oracle
from tests.ops.harness import BF16, assert_appended, both_phases, cached_attention, check_cached, options_for, same_bits
from tests.ops.paging import gathered, scatter


@pytest.fixture
def roomy(target):
    """The target, if it has the memory. Other processes get it back afterwards."""
    if target.device.type == "cuda" and target.prefill is None:
        pytest.skip("the fallback's indices are torch's own, and the CPU covers them")
    if target.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs up to 13 GB of the GPU's memory")
    yield target
    torch.cuda.empty_cache()


@pytest.fixture
def roomy_gpu(roomy):
    if roomy.prefill is None:
        pytest.skip("reads gigabytes")
    return roomy


@pytest.mark.parametrize("tokens", [1, 16, 17], ids=["decode", "too many rows for decode", "prefill"])
def test_more_heads_than_a_grid_has_rows_are_accurate(device, tokens):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, length, 66_000, 8).to(device, BF16) for length in (tokens, 2, 2))
    context, q, k, v = (each[:, :, ::97] for each in (ds_ops.attention(q, k, v), q, k, v))  # a sample, for speed
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v))


def test_a_packed_batch_that_spans_more_than_2_to_the_31_elements_does_not_wrap(roomy):
    bounds, token_stride = [0, 30, 100, 140], 2**24
    small = roomy.randn(bounds[-1], 3, 2, 64)
    spread = small.new_empty(bounds[-1] * token_stride).as_strided(small.shape, (token_stride, *small.stride()[1:]))
    starts = roomy.ints(bounds)
    context = ds_ops.attention(*spread.copy_(small).unbind(1), cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True)

    def reference(dtype):
        sequences = (small[None, start:end].to(dtype).unbind(2) for start, end in pairwise(bounds))
        return torch.cat([oracle.attention(*each, causal=True)[0] for each in sequences])

    oracle.assert_accurate(context, reference)


@both_phases
@pytest.mark.parametrize("far", ["sequences", "heads"])
def test_a_cache_whose_parts_lie_more_than_2_to_the_31_elements_apart_does_not_wrap(roomy, tokens, far):
    lengths = [100, 90, 80]
    q, *small, k, v = roomy.step(tokens, lengths, heads=6, kv_heads=3)
    stride, head = 2**30 + 2**20, small[0][0, 0].numel()
    strides = *((stride, head) if far == "sequences" else (head, stride)), 64, 1
    memory = q.new_empty(2 * stride + 6 * head)
    caches = [memory.as_strided(cache.shape, strides, 3 * head * i).copy_(cache) for i, cache in enumerate(small)]
    check_cached(roomy, q, *caches, k, v, lengths, roomy.rotation(64), causal=True)


@both_phases
def test_blocks_past_2_to_the_31_elements_of_a_paged_cache_do_not_wrap(roomy, tokens):
    lengths, rotation = [300, 20], roomy.rotation(64)
    q, *caches, k, v = roomy.step(tokens, lengths)
    counts = [length + tokens for length in lengths]
    table, small = scatter(caches, counts, 16)
    first = 2**31 // small[0][0].numel()
    pools = [pool.new_empty(first + len(pool), *pool.shape[1:]) for pool in small]
    for pool, pages in zip(pools, small, strict=True):
        pool[first:] = pages

    options = options_for(q, causal=True, block_table=table + first)
    with roomy.launching(roomy.kernels_for(q, *pools)):
        context = ops.attend_cached(Operands(q, *pools, k, v, roomy.ints(lengths)), rotation, options)

    assert_appended(
        *(gathered(pool[first:], table, counts, caches[0]) for pool in pools), *caches, k, v, lengths, rotation
    )
    oracle.assert_accurate(
        context, lambda dtype: cached_attention(q.to(dtype), *caches, k, v, lengths, rotation, causal=True)
    )


@both_phases
def test_one_head_of_more_than_2_to_the_31_elements_is_read_whole(roomy_gpu, tokens):
    """Its keys are all alike and far from the queries, but for some at its start, its middle and its end."""
    target, length, size = roomy_gpu, 2**24 + 1000, 128
    q, k, v = target.qkv(tokens, tokens, batch=1, heads=2, kv_heads=1, size=size)
    q[..., 0] = 8
    small = target.caches([300], 300, kv_heads=1, size=size)
    k_cache, v_cache = q.new_zeros(1, 1, length + tokens, size), q.new_ones(1, 1, length + tokens, size)
    k_cache[..., 0] = -256  # a score of -181, whose weight no sum of them lifts above 1e-60
    slots = torch.cat([start + torch.arange(100) for start in (0, 2**23 - 50, length - 100)])
    k_cache[:, :, slots], v_cache[:, :, slots] = small

    with target.launching(target.kernels_for(q, k_cache, v_cache)):
        context = ds_ops.attention_with_cache(q, k_cache, v_cache, k, v, cache_lengths=target.ints([length]))

    assert same_bits(k_cache[:, :, length:], k.transpose(1, 2)) and same_bits(v_cache[:, :, length:], v.transpose(1, 2))
    oracle.assert_accurate(context, lambda dtype: cached_attention(q.to(dtype), *small, k, v, [300], None, causal=True))


def test_queries_and_a_result_of_more_than_2_to_the_31_elements_do_not_wrap(roomy_gpu):
    target, tokens, window = roomy_gpu, 2**19 + 300, 50
    q, k, v = (torch.randn(1, tokens, heads, 128, dtype=BF16, device=target.device) for heads in (32, 1, 1))
    caches, rotation = k.new_empty(2, 1, 1, tokens, 128), target.rotation(128)
    with target.launching(target.kernels_for(q, *caches)):
        context = ops.attend_cached(Operands(q, *caches, k, v), rotation, options_for(q, causal=True, window=window))

    def last_rows(dtype):
        positions = torch.arange(tokens - 700, tokens)[None]
        queries, keys = (oracle.rotate(x[:, -700:].to(dtype), positions, rotation.inv_freq) for x in (q, k))
        return oracle.attention(queries[:, -600:], keys, v[:, -700:], causal=True, window=window)

    oracle.assert_accurate(context[:, -600:], last_rows)
