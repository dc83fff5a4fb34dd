"""The decode kernel's variant for large batches on an FP8 cache, in which a block is four teams."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ds_ops
from ds_ops import jit
from ds_ops.ops import attention_kernels, kernels
from ds_ops.options import FP8
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import BF16, FP16, Target, same_bits
from tests.ops.paging import scatter

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or jit.capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.fixture
def teams(monkeypatch, default_backend):
    """A target on which small batches go to teams too. It fails a test in which decode ran without them."""
    ran, load = set(), kernels.load

    def noting(*arguments, **options):
        if arguments[0] == "decode":
            ran.add(arguments[-1])
        return load(*arguments, **options)

    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    monkeypatch.setattr(attention_kernels, "MIN_TEAM_ITEMS", 1)
    monkeypatch.setattr(attention_kernels, "load", noting)
    torch.manual_seed(0)
    yield Target(torch.device("cuda"), "prefill_hopper")
    torch.cuda.synchronize()
    assert ran == {True}


@pytest.mark.parametrize(("size", "dtype"), [(32, BF16), (64, BF16), (96, FP16), (128, BF16)], ids=str)
def test_any_call_agrees_with_float64(teams, size, dtype):
    @settings(max_examples=25)
    @given(
        st.sampled_from([(1, 1), (1, 7), (1, 16), (4, 4), (5, 3), (16, 1)]),
        st.lists(st.integers(1, 700), min_size=1, max_size=6),
        st.sampled_from([None, None, 1, 5, 16, 128]),
        st.none() | st.integers(1, 300),
    )
    def check(rows, lengths, block_size, window):
        tokens, group = rows
        call = Fp8Call(teams, tokens, lengths, block_size, heads=2 * group, size=size, dtype=dtype)
        call.q *= 4
        call.check(teams.rotation(size), causal=True, window=window)

    check()


@pytest.mark.parametrize("block_size", [None, 64])
@pytest.mark.parametrize("lengths", [[40_000, 0], [3000] + [70] * 60, [45] * 300], ids=["long", "uneven", "even"])
def test_peaked_scores_are_merged_across_teams(teams, lengths, block_size):
    call = Fp8Call(teams, 1, lengths, block_size, heads=8, kv_heads=4, size=128)
    call.q *= 12
    call.check(causal=True)


@pytest.mark.parametrize("lengths", [[40_000], [3000, 2000, 2500], [70] * 300], ids=["long", "uneven", "even"])
def test_a_sink_counts_once_across_teams(teams, lengths):
    call = Fp8Call(teams, 1, lengths, 64, heads=8, kv_heads=4, size=128)
    call.check(causal=True, sinks=teams.sinks(8, lengths[0]))


@pytest.mark.parametrize("block_size", [None, 16])
def test_every_term_of_a_score(teams, block_size):
    terms = {"mask": teams.keep(3, 1, 2, 402), "alibi_slopes": teams.slopes(3, 4), "softcap": 2.0}
    Fp8Call(teams, 2, [400, 0, 90], block_size).check(causal=True, **terms)


@pytest.mark.parametrize("block_size", [None, 16])
def test_a_ragged_batch(teams, block_size):
    call = Fp8Call(teams, [1, 8, 150, 0, 3] + [1] * 40, [900, 20, 30, 5, 0, *range(0, 400, 10)], block_size)
    call.check(teams.rotation(64), causal=True)


def test_a_dummy_row_and_a_page_that_the_cache_lacks_spoil_only_their_own_results(teams):
    lengths = [300, 200, 100, 50]
    q, *caches, k, v = teams.step(1, lengths)
    table, pools = scatter([cache.to(FP8) for cache in caches], [length + 1 for length in lengths], 16)
    table[2, 1], lengths[1] = 10**6, -1
    first, second = (
        ds_ops.attention_with_cache(q, *pools, k, v, cache_lengths=teams.ints(lengths), block_table=table)
        for _ in range(2)
    )
    assert first[1:3].isnan().all() and first[::3].isfinite().all() and same_bits(first, second)
