"""Attention sinks, on every path through the kernels. Each sink here holds a large share of its rows' weight."""

import pytest
import torch
from torch import nn

import ds_ops
from ds_ops import ops
from ds_ops.ops import library
from ds_ops.options import Operands, Options
from tests import oracle
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import BF16, FP16, FP32, both_phases, check_attend, check_cached, check_packed, options_for
from tests.ops.paging import check_paged
from tests.ops.ragged import RaggedBatch
from tests.ops.scores import LONG, make_shifts
from tests.ops.test_softmax import check_softmax
from tests.ops.test_tree import ancestors_of, by_branch, random_forest

each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)


@both_phases
@each_dtype
@pytest.mark.parametrize("sink_dtype", [BF16, FP16, FP32], ids=str)
def test_sinks_are_read_in_any_dtype_and_with_any_stride(target, tokens, dtype, sink_dtype):
    sinks = target.sinks(13, 200, sink_dtype)[1::3]
    check_attend(target, *target.qkv(tokens, 200, dtype=dtype), causal=True, sinks=sinks)


@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(1, 8, 1), (1, 14, 2), (4, 7, 1), (16, 10, 2)])
@pytest.mark.parametrize("keys", [20, 700, LONG], ids=["one part", "one round", "two rounds"])
def test_decode_counts_a_sink_once_however_it_splits_the_keys(target, tokens, heads, kv_heads, keys):
    step = target.step(tokens, [keys], heads=heads, kv_heads=kv_heads)
    check_cached(target, *step, [keys], target.rotation(64), causal=True, sinks=target.sinks(heads, keys))


def test_a_block_that_takes_many_heads_in_turn_gives_each_its_sink(target):
    lengths = [300, 20, 70] * 12
    for tokens, heads in ((1, 14), (20, 49)):
        step = target.step(tokens, lengths, heads=heads, kv_heads=7)
        check_cached(target, *step, lengths, causal=True, sinks=target.sinks(heads, 100))


@both_phases
@pytest.mark.parametrize("size", [72, 128, 256])
def test_sinks_at_other_head_sizes(target, tokens, size):
    check_attend(target, *target.qkv(tokens, 300, size=size), window=128, causal=True, sinks=target.sinks(4, 128))


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_no_term_of_a_score_applies_to_a_sink(target, tokens, dtype):
    q, k, v = target.qkv(tokens, 200, dtype=dtype)
    terms = {"mask": target.keep(2, 1, 1, 200), "key_bias": target.randn(2, 4, 1, 200, dtype=dtype)}
    terms |= {"scale": 0.2, "softcap": 2.0, "alibi_slopes": target.slopes(1, 4)}
    check_attend(target, q, k, v, sinks=target.sinks(4, 50), **terms)


@both_phases
@pytest.mark.parametrize("shift", [-150, 150])
def test_a_sink_is_weighed_against_scores_that_lie_far_from_zero(target, tokens, shift):
    q, k, v = target.qkv(tokens, 700)
    shifted = torch.cat((q[..., :-1], make_shifts(q, k, choices=[shift])), -1)
    sinks = target.sinks(4, 700)
    with target.launching(target.kernels_for(q, k, v)):
        context = ops.attend(shifted, k, v, options_for(q, sinks=sinks + shift))
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v, sinks=sinks))


def test_packed_sequences_share_the_sinks(target):
    lengths = [150, 0, 3, 40], [200, 9, 0, 40]
    q, k, v = (x[0] for x in target.qkv(*map(sum, lengths), batch=1))
    check_packed(target, q, k, v, *lengths, causal=True, sinks=target.sinks(4, 100))


@both_phases
def test_sinks_on_a_paged_cache(target, tokens):
    lengths = [900, 0, 70]
    check_paged(target, *target.step(tokens, lengths), lengths, 16, causal=True, sinks=target.sinks(4, 300))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("block_size", [None, 16])
def test_sinks_in_a_ragged_batch(target, dtype, block_size):
    batch = RaggedBatch(target, [1, 0, 150, 3, 20], [900, 9, 30, 0, 200], block_size, dtype=dtype)
    batch.check(sinks=target.sinks(4, 300))


@pytest.mark.parametrize(("tokens", "block_size"), [(2, None), (150, None), ([1, 150, 2], 16)], ids=str)
def test_sinks_on_an_fp8_cache(target, tokens, block_size):
    Fp8Call(target, tokens, [1500, 400, 0], block_size).check(causal=True, sinks=target.sinks(4, 500))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (FP32, 128)], ids=str)
def test_each_token_of_a_tree_meets_the_sink(target, dtype, size):
    lengths, forest, sinks = [300, 9], random_forest(2, 41), target.sinks(4, 100)
    q, *caches, k, v = target.step(41, lengths, dtype=dtype, size=size)
    tree = options_for(q, causal=True, ancestors=ancestors_of(forest, target.device), sinks=sinks)
    with target.launching({"prefill_portable" if dtype is FP32 else "decode"}):
        context = ops.attend_cached(Operands(q, *caches, k, v, target.ints(lengths)), None, tree)
    oracle.assert_accurate(
        context, lambda dtype: by_branch(q.to(dtype), *caches, k, v, lengths, None, forest, sinks=sinks)
    )


@each_dtype
def test_the_softmax_alone_leaves_a_sink_its_share(target, dtype):
    check_softmax(target, target.randn(2, 4, 9, 300, dtype=dtype), scale=0.7, causal=True, sinks=target.sinks(4, 300))


@both_phases
@each_dtype
def test_a_sink_of_minus_infinity_is_none_and_a_huge_one_gives_zeros(target, tokens, dtype):
    q, k, v = target.qkv(tokens, 700, heads=6, dtype=dtype)
    most = torch.finfo(FP32).max
    sinks = torch.tensor([-torch.inf, -most, -200, 200, most, torch.inf], device=target.device)
    with target.launching(target.kernels_for(q, k, v)):
        context = ds_ops.attention(q, k, v, sinks=sinks)
    oracle.assert_accurate(context[:, :, :3], lambda dtype: oracle.attention(q.to(dtype), k, v)[:, :, :3])
    assert not context[:, :, 3:].any()


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_query_that_sees_no_key_gives_zeros_whatever_its_sink(target, tokens, dtype):
    q, k, v = target.qkv(tokens, 700, dtype=dtype)
    mask = target.keep(2, 1, 1, 700)
    mask[0] = False
    sinks = torch.tensor([-torch.inf, -87, 6, 200], device=target.device)
    assert not check_attend(target, q, k, v, mask=mask, sinks=sinks)[0].any()


def test_a_parameter_is_read_where_it_lies_without_the_dispatcher(target, monkeypatch):
    monkeypatch.delattr(library, "attend")
    q, k, v = target.qkv(2, 20)
    sinks = nn.Parameter(target.sinks(4, 20, BF16))
    with torch.no_grad():
        check_attend(target, q, k, v, sinks=sinks)


def test_the_registered_ops_take_sinks_and_refuse_their_backward(target):
    q, *caches, k, v = target.step(2, [9, 4])
    lengths, sinks = target.ints([9, 4]), nn.Parameter(target.sinks(4, 5))
    codes = [cache.to(torch.float8_e4m3fn) for cache in caches]

    def attend(sinks):
        return (
            ds_ops.attention(q, k, v, sinks=sinks),
            ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=lengths, sinks=sinks),
            ds_ops.attention_with_cache(q, *codes, cache_lengths=lengths, v_scale=2.0, sinks=sinks),
            ops.softmax(q.transpose(1, 2), Options(1.0, sinks=sinks)),
        )

    torch.compiler.reset()
    traced = torch.compile(attend, fullgraph=True, backend="aot_eager")(sinks)
    for result, direct, without in zip(traced, attend(sinks.detach()), attend(None), strict=True):
        assert torch.equal(result, direct) and not torch.equal(result, without)
    for result in attend(sinks):
        with pytest.raises(RuntimeError, match="has no backward"):
            result.sum().backward()
