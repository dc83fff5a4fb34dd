"""Batches in which each sequence brings its own number of tokens."""

import random
from itertools import accumulate

import pytest
import torch

import ds_ops
from ds_ops import ops
from ds_ops.fallback import ragged
from ds_ops.ops import cache_checks
from ds_ops.options import Operands, Options
from tests.ops.harness import BF16, FP16, FP32, MANY_HEADS, frequencies, same_bits
from tests.ops.ragged import RaggedBatch
from tests.ops.scores import LONG

both_caches = pytest.mark.parametrize("block_size", [None, 16], ids=["contiguous", "paged"])
ROTARY = ds_ops.Rotary(frequencies(64))


@pytest.fixture(params=["eager", "as in a graph"])
def way(request, target, monkeypatch):
    """The fallback has a second way for CUDA graphs, which reads no bound. This runs it outside of one too."""
    if request.param != "eager":
        if target.prefill:
            pytest.skip("the kernels have one way")
        monkeypatch.setattr(ragged, "attend_in_runs", ragged.attend_padded)


def check_random_batch(target, seed, dtype, size, paged, has_terms):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    most_tokens, most_keys = (400, 1500) if target.prefill else (40, 200)
    counts = [
        draw.choice([0, 1, 1, draw.randint(1, 18), draw.randint(1, most_tokens)]) for _ in range(draw.randint(0, 6))
    ]
    counts.insert(draw.randint(0, len(counts)), draw.randint(1, draw.choice([4, most_tokens])))
    lengths = [draw.randint(0, draw.choice([0, 20, most_keys])) for _ in counts]
    kv_heads = draw.randint(1, 3)
    heads, block_size = kv_heads * draw.choice([1, 2, 4, 7]), draw.choice([7, 16, 24, 128]) if paged else None
    shape = {"heads": heads, "kv_heads": kv_heads, "size": size - draw.choice([0, 8]), "dtype": dtype}
    batch = RaggedBatch(target, counts, lengths, block_size, appends=draw.random() < 0.8, **shape)

    options = {"causal": draw.random() < 0.7}
    if draw.random() < 0.4:
        options["window"] = draw.randint(1, draw.choice([8, 300]))
    if draw.random() < 0.7:
        options["rotary"] = ds_ops.Rotary(frequencies(draw.choice([24, shape["size"]])), draw.random() < 0.5)
        if draw.random() < 0.5:
            options["position_ids"] = torch.randint(100_000, (sum(counts),)).to(target.device)
    if has_terms:
        mask = target.keep(len(counts), draw.choice([1, heads]), 1, max(*batch.key_counts, 2))
        options |= {"softcap": 5.0, "alibi_slopes": target.slopes(len(counts), heads), "mask": mask}
    batch.check(**options)


@pytest.mark.parametrize(
    ("dtype", "size", "paged", "has_terms"),
    [
        (BF16, 64, False, False),
        (BF16, 64, True, False),
        (BF16, 128, True, False),
        (FP16, 80, False, True),
        (FP32, 64, True, False),
    ],
    ids=str,
)
def test_random_ragged_batches_agree_with_float64(target, way, dtype, size, paged, has_terms):
    if dtype is FP32 and not target.prefill:
        pytest.skip("the float32 fallback is the plain implementation in another order: which errs more is luck")
    for seed in range(25 if target.prefill else 5):
        try:
            check_random_batch(target, 100 * size + seed, dtype, size, paged, has_terms)
        except AssertionError as error:
            raise AssertionError(f"seed {100 * size + seed}: {error}") from error


@pytest.mark.parametrize(
    ("counts", "lengths"),
    [
        ([1], [0]),
        ([1] * 20, [100] * 20),
        ([0, 200, 0, 129, 0], [5, 0, 0, 70, 9]),
        ([8, 9, 7, 16, 17], [40] * 5),
        ([1, 30, 1], [LONG, 0, 3]),
    ],
    ids=["one token", "no chunk", "no step", "either side of a step's limit", "a long step"],
)
def test_any_mix_of_steps_and_chunks_is_accurate(target, counts, lengths):
    RaggedBatch(target, counts, lengths, 64, heads=2, kv_heads=1).check(rotary=ROTARY)


def test_more_sequences_than_a_block_has_threads_are_accurate(target):
    counts = [1, 2, 1, 0, 1, 9] * (90 if target.prefill else 5)
    RaggedBatch(target, counts, [index % 50 for index in range(len(counts))], 16).check()


def test_a_group_of_more_heads_than_a_tile_has_rows_is_accurate(target):
    RaggedBatch(target, [1, 2, 1, 20], [300, 9, 0, 40], heads=71, kv_heads=1).check(rotary=ROTARY)


def test_a_sequence_without_tokens_needs_no_pages(target, way):
    batch = RaggedBatch(target, [1, 0, 20], [9, 40, 0], 16)
    table = batch.table.clone()
    batch.table[1] = -1
    context, batch.table = batch.attend(), table
    batch.assert_right(context)


def test_pages_and_slots_behind_each_window_may_hold_anything(target, way):
    batch = RaggedBatch(target, [1, 60], [100, 100], 16)
    table = batch.table.clone()
    for cache, pool in zip(batch.old_caches, batch.caches, strict=True):
        cache[:, :, :81] = pool[table[:, :5].flatten()] = pool[table[:, 5], :, 0] = torch.nan
    batch.table[:, :5] = -7
    context, batch.table = batch.attend(window=20), table
    batch.assert_right(context, window=20)


def test_a_call_without_tokens_gives_an_empty_result(target):
    assert RaggedBatch(target, [0, 0], [3, 4]).attend().shape == (0, 4, 64)


@both_caches
@pytest.mark.parametrize(
    ("name", "index", "value", "broken"),
    [
        ("bounds", 2, 10**9, {1, 2}),
        ("bounds", 2, -1, {1, 2}),
        ("bounds", 3, 5, {2, 3}),
        ("bounds", 0, 1, {0}),
        ("bounds", 5, 2**31 - 1, {4}),
        ("cache_lengths", 0, -1, {0}),
        ("cache_lengths", 1, 90, {1}),
        ("cache_lengths", 2, 2**31 - 1, {2}),
    ],
    ids=str,
)
def test_a_bad_bound_or_length_is_refused_on_a_cpu_and_else_spoils_its_sequences_alone(
    target, way, monkeypatch, block_size, name, index, value, broken
):
    batch = RaggedBatch(target, [1, 30, 2, 20, 1], [50, 9, 0, 33, 7], block_size)
    getattr(batch, name)[index] = value
    if target.device.type == "cpu":
        with pytest.raises(ValueError, match="cu_seqlens_q" if name == "bounds" else rf"cache_lengths\[{index}\]"):
            batch.attend()
        monkeypatch.setattr(cache_checks, "check_cached", lambda *_: None)  # as on a GPU, where it sees no value
    batch.assert_right(batch.attend(rotary=ROTARY), broken, rotary=ROTARY)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_stays_right_when_the_bounds_change(target):
    if target.device.type != "cuda":
        pytest.skip("a CPU has no graphs")
    lengths = [70, 0, 300, 9]
    RaggedBatch(target, [1, 1, 1, 147], lengths).attend(rotary=ROTARY)  # loads the kernels, and moves the frequencies
    batch, graph = RaggedBatch(target, [1, 1, 147, 1], lengths), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context = batch.attend(rotary=ROTARY)
    for counts in ([1, 1, 147, 1], [140, 8, 1, 1], [0, 150, 0, 0], [50, 30, 20, 50]):
        bounds = [0, *accumulate(counts)]
        batch.counts, batch.tokens = counts, list(map(slice, bounds, bounds[1:]))
        batch.bounds.copy_(target.ints(bounds))
        for cache, old in zip(batch.caches, batch.old_caches, strict=True):
            cache.copy_(old)
        graph.replay()
        batch.assert_right(context, rotary=ROTARY)


@pytest.mark.parametrize("appends", [True, False])
def test_a_ragged_call_compiles_into_one_graph(target, appends):
    torch.compiler.reset()
    batch = RaggedBatch(target, [1, 0, 20], [9, 4, 30], appends=appends)
    options = {"rotary": ROTARY, "position_ids": target.ints(list(range(5, 26)))}
    context = batch.attend(torch.compile(ds_ops.attention_with_cache, fullgraph=True, backend="aot_eager"), **options)
    batch.assert_right(context, **options)
    assert same_bits(context, batch.attend(**options))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.zeros(1, 5, 2, 8)}, ValueError, r"q must have 3 dimensions, \[total, H, D\]"),
        (
            {"k": torch.zeros(4, 2, 8), "v": torch.zeros(4, 2, 8)},
            ValueError,
            r"k must be \[total, Hkv, D\] = \[5, 2, 8\]",
        ),
        ({"cu_seqlens_q": [0, 1, 5]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": ints(0, 1, 5).long()}, TypeError, "cu_seqlens_q must be torch.int32"),
        ({"cu_seqlens_q": ints(0, 1, 5).to("meta")}, ValueError, "cu_seqlens_q is on meta"),
        ({"cu_seqlens_q": ints(0, 1, 4)}, ValueError, "must end at the total of 5 tokens, not 4"),
        ({"cu_seqlens_q": ints(0, 5)}, ValueError, r"cu_seqlens_q must be \[B \+ 1\] = \[3\] to match k_cache"),
        ({"cache_lengths": ints(8, 6)}, ValueError, r"holds 9 tokens, .*cache_lengths\[1\] needs 10"),
        ({"mask": torch.ones(2, 1, 5, 9)}, ValueError, "a mask can only hide whole keys"),
        (
            {"block_table": ints([0, -1], [1, -1]), "cache_lengths": ints(8, 6)},
            ValueError,
            r"block_table\[1, 1\] is -1",
        ),
        (
            {"rotary": ds_ops.Rotary(torch.ones(2)), "position_ids": ints([0] * 5)},
            ValueError,
            r"position_ids .*\[total\]",
        ),
    ],
)
def test_a_bad_ragged_call_is_refused_before_it_writes(changes, error, message):
    (q, k, v), (k_cache, v_cache) = torch.ones(3, 5, 2, 8), torch.zeros(2, 2, 2, 9, 8)
    good = {"q": q, "k": k, "v": v, "cache_lengths": ints(8, 5), "cu_seqlens_q": ints(0, 1, 5)}
    with pytest.raises(error, match=message):
        ds_ops.attention_with_cache(k_cache=k_cache, v_cache=v_cache, **good | changes)
    assert not k_cache.any() and not v_cache.any()


def test_a_ragged_batch_of_trees_is_refused():
    operands = Operands(torch.ones(1, 2, 1, 8), *torch.ones(2, 1, 1, 9, 8), None, None, ints(3), ints(0, 2))
    with pytest.raises(ValueError, match="ancestors cannot be given with cu_seqlens_q"):
        ops.attend_cached(operands, None, Options(1.0, True, ancestors=torch.tensor([[1, 3]])))


@pytest.mark.parametrize("size", [64, 128])
def test_chunks_with_more_blocks_than_a_gpu_has_sms_are_accurate_with_sinks_and_rising_scores(target, size):
    batch = RaggedBatch(target, [1, 140, 0, 37], [90, 200, 5, 0], 16, heads=MANY_HEADS, size=size)
    batch.q[..., 0] = 8
    batch.new[0][..., 0] = torch.linspace(-10, 30, len(batch.q), device=target.device)[:, None]
    batch.check(sinks=target.sinks(MANY_HEADS, 300))
