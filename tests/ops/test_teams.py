"""The decode kernel's variant for large paged batches, in which a block is four teams."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ds_ops
from ds_ops.ops import kernels
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import BF16, FP16, Target, frequencies, same_bits
from tests.ops.paging import check_paged, scatter
from tests.ops.ragged import RaggedBatch
from tests.ops.scores import make_peaks, make_shifts

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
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
    monkeypatch.setattr(kernels, "MIN_TEAM_ITEMS", 1)
    monkeypatch.setattr(kernels, "load", noting)
    torch.manual_seed(0)
    yield Target(torch.device("cuda"), "prefill_hopper")
    torch.cuda.synchronize()
    assert ran == {True}


@pytest.mark.parametrize(("size", "dtype"), [(24, BF16), (64, BF16), (80, FP16), (128, BF16)], ids=str)
def test_any_call_agrees_with_float64(teams, size, dtype):
    @settings(max_examples=20)
    @given(
        st.sampled_from([(1, 1), (1, 7), (1, 16), (4, 4), (5, 3), (16, 1)]),
        st.lists(st.integers(0, 700), min_size=1, max_size=6),
        st.sampled_from([1, 5, 16, 128]),
        st.none() | st.integers(1, 300),
        st.booleans(),
    )
    def check(rows, lengths, block_size, window, appends):
        tokens, group = rows
        q, *caches, k, v = teams.step(tokens, lengths, heads=2 * group, size=size, dtype=dtype)
        new = (k, v) if appends else (None, None)
        check_paged(teams, q * 4, *caches, *new, lengths, block_size, teams.rotation(size), causal=True, window=window)

    check()


@pytest.mark.parametrize(("size", "dtype"), [(64, BF16), (96, FP16), (128, BF16)], ids=str)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 8), (3, 10), (16, 2)])
def test_an_fp8_cache(teams, size, dtype, tokens, heads):
    call = Fp8Call(teams, tokens, [2500, 0, 31, 32, 150], 16, heads=heads, size=size, dtype=dtype)
    call.q *= 4
    call.check(teams.rotation(size), causal=True)


@pytest.mark.parametrize("lengths", [[40_000, 3], [3000] + [70] * 60, [45] * 300], ids=["long", "uneven", "even"])
def test_peaked_and_shifted_scores_are_merged_across_teams(teams, lengths):
    q, k_cache, v_cache, k, v = teams.step(1, lengths, heads=8, kv_heads=4, size=128)
    make_peaks(k_cache, lengths[0])
    shifts = make_shifts(q, k_cache, k)
    check_paged(teams, q, k_cache, v_cache, k, v, lengths, 64, shifts=shifts, causal=True)


def test_every_term_of_a_score(teams):
    terms = {"mask": teams.keep(3, 1, 2, 402), "alibi_slopes": teams.slopes(3, 4), "softcap": 2.0}
    check_paged(teams, *teams.step(2, [400, 0, 90]), [400, 0, 90], 16, causal=True, **terms)


def test_a_ragged_batch(teams):
    batch = RaggedBatch(teams, [1, 8, 150, 0, 3] + [1] * 40, [900, 20, 30, 5, 0, *range(0, 400, 10)], 16)
    batch.check(rotary=ds_ops.Rotary(frequencies(64)))


def test_a_dummy_row_and_a_page_that_the_cache_lacks_spoil_only_their_own_results(teams):
    lengths = [300, 200, 100, 50]
    q, *caches, k, v = teams.step(1, lengths)
    table, pools = scatter(caches, [length + 1 for length in lengths], 16)
    table[2, 1], lengths[1] = 10**6, -1
    first, second = (
        ds_ops.attention_with_cache(q, *pools, k, v, cache_lengths=teams.ints(lengths), block_table=table)
        for _ in range(2)
    )
    assert first[1:3].isnan().all() and first[::3].isfinite().all() and same_bits(first, second)
