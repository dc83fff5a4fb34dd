"""Appending to a cache and attending to it. Every unused slot holds NaN."""

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Operands
from tests import oracle
from tests.ops.harness import (
    BF16,
    FP16,
    FP32,
    assert_appended,
    both_phases,
    cached_attention,
    check_cached,
    options_for,
    same_bits,
)

RAGGED = {
    "empty": [0, 0],
    "even": [200, 200, 200],
    "tile edges": [63, 64, 127, 128, 255, 256],
    "one long": [3, 4000, 0, 70],
    "many": [(37 * sequence) % 150 for sequence in range(70)],
}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("lengths", RAGGED.values(), ids=RAGGED)
def test_each_sequence_appends_at_its_own_length(target, dtype, tokens, lengths):
    check_cached(target, *target.step(tokens, lengths, dtype=dtype), lengths, causal=True)


@both_phases
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 90])
def test_the_band_follows_each_sequences_length(target, tokens, causal, window):
    lengths = [700, 0, 133]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths)
    for sequence, length in enumerate(lengths):
        passed = max(0, length - window + 1) if window else 0
        k_cache[sequence, :, :passed] = v_cache[sequence, :, :passed] = torch.nan
    check_cached(target, q, k_cache, v_cache, k, v, lengths, causal=causal, window=window)


@both_phases
def test_a_call_may_fill_the_cache_to_its_last_slot(target, tokens):
    check_cached(target, *target.step(tokens, [77, 3], spare=0), [77, 3], target.rotation(64), causal=True)


@both_phases
def test_a_nearly_empty_cache_is_accurate(target, tokens):
    check_cached(target, *target.step(tokens, [9, 0], spare=5000), [9, 0], causal=True)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("stored", [0, 300])
@pytest.mark.parametrize("channels", [0, 64])
def test_without_lengths_the_new_tokens_go_to_the_last_slots(target, tokens, dtype, stored, channels):
    q, k_cache, v_cache, k, v = target.step(tokens, [stored] * 2, dtype=dtype)
    views = k_cache[:, :, : stored + tokens], v_cache[:, :, : stored + tokens]
    check_cached(target, q, *views, k, v, None, target.rotation(channels) if channels else None, causal=True)
    assert k_cache[:, :, stored + tokens :].isnan().all()
    assert v_cache[:, :, stored + tokens :].isnan().all()


@both_phases
@pytest.mark.parametrize("lengths", [[300, 160, 0, 1], None], ids=["ragged", "full"])
@pytest.mark.parametrize("channels", [0, 64])
def test_without_k_and_v_nothing_is_written(target, tokens, lengths, channels):
    caches = target.caches(lengths or [300] * 4, 300)
    rotation = target.rotation(channels) if channels else None
    check_cached(target, target.randn(4, tokens, 4, 64), *caches, None, None, lengths, rotation, causal=True)


@both_phases
def test_a_cache_of_no_slots_gives_zeros(target, tokens):
    q = target.randn(2, tokens, 4, 64)
    caches, lengths = target.caches([0, 0], 0), target.ints([0, 0])
    assert torch.equal(
        ops.attend_cached(Operands(q, *caches, None, None, lengths), None, options_for(q)), torch.zeros_like(q)
    )


@pytest.mark.parametrize("tokens", [1, 9, 16, 150])
def test_left_padding_full_of_nan_is_stored_but_not_seen(target, tokens):
    lengths = [0, 200]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, heads=6)
    mask = torch.ones(2, 1, 1, 200 + tokens, dtype=torch.bool, device=target.device)
    padding = tokens // 2
    mask[0, ..., :padding] = mask[1, ..., :170] = False
    q[0, :padding] = k[0, :padding] = v[0, :padding] = torch.nan
    k_cache[1, :, :170] = v_cache[1, :, :170] = torch.nan
    check_cached(target, q, k_cache, v_cache, k, v, lengths, causal=True, mask=mask)


@both_phases
def test_tokens_are_appended_even_when_no_query_sees_them(target, tokens):
    mask = torch.zeros(1, 1, 1, 3, dtype=torch.bool, device=target.device)
    check_cached(target, *target.step(tokens, [130, 7]), [130, 7], target.rotation(64), causal=True, mask=mask)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("bad", ["one too many", -1, 2**31 - 1, -(2**31)])
def test_a_length_that_does_not_fit_raises_on_a_cpu_and_gives_nan_on_a_gpu(target, tokens, dtype, bad):
    q, k, v = target.qkv(tokens, tokens, batch=3, dtype=dtype)
    capacity, margin = 300, 200
    # A stray write would land in the margins.
    buffers = [target.randn(3, 2, margin + capacity + margin, 64, dtype=dtype) for _ in "kv"]
    old_buffers = [buffer.clone() for buffer in buffers]
    caches, old_caches = ([x[:, :, margin:-margin] for x in pair] for pair in (buffers, old_buffers))
    lengths = target.ints([100, capacity - tokens + 1 if bad == "one too many" else bad, capacity - tokens])
    rotation, options = target.rotation(64), options_for(q, causal=True)

    if target.device.type == "cpu":
        with pytest.raises(ValueError, match=r"cache_lengths\[1\]"):
            ops.attend_cached(Operands(q, *caches, k, v, lengths), rotation, options)
        assert all(map(same_bits, buffers, old_buffers))
        return

    with target.launching(target.kernels_for(q)):
        context = ops.attend_cached(Operands(q, *caches, k, v, lengths), rotation, options)
    assert context[1].isnan().all()
    for buffer, old in zip(buffers, old_buffers, strict=True):
        assert same_bits(buffer[1], old[1])
        assert same_bits(buffer[:, :, :margin], old[:, :, :margin])
        assert same_bits(buffer[:, :, -margin:], old[:, :, -margin:])
    others = [*(x[::2] for x in (*old_caches, k, v)), lengths[::2].tolist(), rotation]
    assert_appended(caches[0][::2], caches[1][::2], *others)
    oracle.assert_accurate(context[::2], lambda dtype: cached_attention(q[::2].to(dtype), *others, causal=True))
