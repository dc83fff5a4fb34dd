"""Attention on an FP8 cache: what a call stores, and its result against float64 on what the cache then holds."""

import pytest
import torch

import ds_ops
from ds_ops import jit, ops
from ds_ops.options import FP8, CacheScales, Operands
from tests import oracle
from tests.ops.fp8_cache import Fp8Call, assert_same_codes, codes_of
from tests.ops.harness import BF16, FP16, FP32, both_phases, options_for
from tests.ops.test_tree import ancestors_of, branch, moved_in_place, random_forest

both_layouts = pytest.mark.parametrize("block_size", [None, 16], ids=["contiguous", "paged"])


@both_phases
@both_layouts
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_call_stores_codes_and_attends_to_them(target, tokens, block_size, dtype):
    Fp8Call(target, tokens, [700, 0, 255], block_size, dtype=dtype).check(target.rotation(64), causal=True)


@both_phases
@pytest.mark.parametrize("size", range(16, 257, 16))
def test_every_head_size(target, tokens, size):
    Fp8Call(target, tokens, [300, 7], size=size).check(target.rotation(size), causal=True)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(1, 3, 3), (1, 14, 2), (7, 4, 1), (16, 4, 1), (13, 14, 2)])
def test_any_number_of_rows_shares_a_kv_head(target, tokens, heads, kv_heads, size):
    Fp8Call(target, tokens, [520, 120], heads=heads, kv_heads=kv_heads, size=size).check(
        target.rotation(size), causal=True
    )


@both_phases
@pytest.mark.parametrize(("block_size", "size"), [(1, 64), (7, 64), (256, 64), (5, 128), (16, 128), (16, 256)])
def test_pages_of_any_size(target, tokens, block_size, size):
    Fp8Call(target, tokens, [600, 31], block_size, size=size).check(causal=True)


@both_layouts
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 128), (FP32, 64)])
def test_a_ragged_batch(target, block_size, dtype, size):
    call = Fp8Call(target, [1, 140, 0, 3, 20, 1], [400, 70, 9, 127, 0, 0], block_size, dtype=dtype, size=size)
    call.check(target.rotation(size), causal=True)


@both_layouts
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("tokens", [400, [400, 1, 270, 300]], ids=["even", "ragged"])
def test_tiles_of_new_tokens_alone_follow_those_with_stored_ones(target, tokens, window, block_size):
    """The Hopper prefill reads the first kind from a copy, in which the next sequence's NaN must stay hidden."""
    call = Fp8Call(target, tokens, [0, 128, 77, 300], block_size)
    call.check(target.rotation(64), causal=True, window=window)
    call.k[:, call.bounds[1] :] = call.v[:, call.bounds[1] :] = torch.nan
    assert call.attend(causal=True, window=window)[:, :400].isfinite().all()


@both_phases
@pytest.mark.parametrize("feature", ["window", "softcap", "alibi", "padding", "bias", "not causal"])
def test_the_options_of_a_score(target, tokens, feature):
    options = {
        "window": {"window": 70},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": target.slopes(2, 4)},
        "padding": {"mask": target.keep(2, 1, 1, 300 + tokens)},
        "bias": {"mask": target.randn(2, 4, tokens, 300 + tokens)},
        "not causal": {"causal": False},
    }[feature]
    Fp8Call(target, tokens, [300, 40]).check(**{"causal": True} | options)


@both_phases
@pytest.mark.parametrize(("channels", "interleaved"), [(64, True), (32, False), (20, False), (20, True)])
def test_keys_are_rotated_before_they_are_rounded(target, tokens, channels, interleaved):
    positions = torch.randint(5000, (2, tokens)).to(target.device)
    Fp8Call(target, tokens, [90, 3]).check(target.rotation(channels, interleaved, 1.2, positions), causal=True)


@both_phases
def test_a_call_that_appends_nothing_and_one_scale_for_all_heads(target, tokens):
    call = Fp8Call(target, tokens, [400, 150], appends=False)
    call.scales = CacheScales(*(scale[:1] for scale in call.scales))
    call.check(target.rotation(64), causal=True)


@both_phases
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_peaked_scores(target, tokens, dtype):
    call = Fp8Call(target, tokens, [1500], dtype=dtype)
    call.q *= 12
    call.check(causal=True)


@both_phases
@pytest.mark.parametrize("power", [-40, 40])
def test_bfloat16_keeps_its_range(target, tokens, power):
    call = Fp8Call(target, tokens, [300])
    call.q, call.k, call.v = call.q * 2.0**power, call.k * 2.0**-power, call.v * 2.0**power
    call.q[:, 0, 1] = 0
    call.scales = CacheScales(call.scales.keys * 2.0**-power, call.scales.values * 2.0**power)
    call.check(causal=True)


@pytest.mark.parametrize(("tokens", "block_size"), [(1, None), (1, 16), (20, None)])
def test_a_long_cache_is_summed_in_float32(target, tokens, block_size):
    """The values share a sign, so a sum in fewer bits would stop growing."""
    call = Fp8Call(target, tokens, [131_000 if target.prefill else 9000], block_size, kv_heads=1, size=128)
    call.old[1] = call.old[1].float().abs().to(FP8)
    call.check(causal=True)


@both_phases
def test_every_code_has_its_value(target, tokens):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(FP8).view(4, 1, 1, 64)
    q, one = target.randn(4, tokens, 2, 64), torch.ones(1, device=target.device)
    options = options_for(q, cache_scales=CacheScales(one, one))
    context = ops.attend_cached(Operands(q, torch.zeros_like(codes), codes), None, options)
    assert_same_codes(context, codes.expand(q.shape))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("scales", [(1.0, 3.0), (0.37, 1 / 3), (1.9999999, 7e-9), (0.1, 5e11)], ids=str)
def test_every_value_gets_the_code_of_its_quotient(target, dtype, scales):
    values = torch.arange(2**16, device=target.device).short().view(dtype).view(1, -1, 1, 64).repeat(1, 1, 2, 1)
    scale, caches = torch.tensor(scales, device=target.device), target.randn(2, 1, 2, 1024, 64).to(FP8)
    operands = Operands(torch.zeros_like(values), *caches, torch.zeros_like(values), values, target.ints([0]))
    ops.attend_cached(operands, None, options_for(values, causal=True, cache_scales=CacheScales(scale, scale)))
    assert_same_codes(caches[1], codes_of(values.transpose(1, 2), scale))


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("batch", [700, 1100])
def test_many_sequences_on_pages_keep_their_own_lengths(target, batch, is_ragged):
    """The decode kernel remembers only the first 1,024, or without teams 512 of a ragged batch."""
    lengths = torch.randint(150, (batch if target.prefill else 20,)).tolist()
    Fp8Call(target, [1] * len(lengths) if is_ragged else 1, lengths, 16).check(causal=True)


@both_phases
def test_a_value_that_is_too_large_saturates_and_nan_stays(target, tokens):
    call = Fp8Call(target, tokens, [5])
    call.v[0, -1, 0, :4] = torch.tensor([1e30, -torch.inf, torch.nan, 0])
    context = call.attend(causal=True)
    assert_same_codes(call.stored[1][0, 0, 4 + tokens, :4].cpu(), torch.tensor([448, -448, torch.nan, 0]))
    assert context[0, -1].isnan().nonzero().tolist() == [[0, 2], [1, 2]]


@both_phases
def test_a_masked_slot_may_hold_nan(target, tokens):
    call, mask = Fp8Call(target, tokens, [300]), target.keep(1, 1, 1, 300 + tokens)
    for cache in call.old:
        cache.view(torch.uint8)[:, :, :300].masked_fill_(~mask[..., :300].mT, 0x7F)
    call.check(causal=True, mask=mask)


@pytest.mark.parametrize(("tokens", "size", "block_size"), [(8, 64, None), (41, 128, 16), (64, 256, None)])
def test_a_token_of_a_tree_sees_its_own_branch(target, tokens, size, block_size):
    call, forest = Fp8Call(target, tokens, [200], block_size, size=size), random_forest(1, tokens)
    context = call.attend(causal=True, ancestors=ancestors_of(forest, target.device))
    call.assert_appended(None)
    mask = torch.ones(1, 1, tokens, 200 + tokens, dtype=torch.bool)
    mask[..., 200:] = torch.tensor(
        [[key in branch(forest[0], query) for key in range(tokens)] for query in range(tokens)]
    )
    keys, values = (cache[:, :, : 200 + tokens].transpose(1, 2) for cache in call.expanded())
    oracle.assert_accurate(
        context, lambda dtype: oracle.attention(call.q.to(dtype), keys, values, mask=mask.to(target.device))
    )


def test_a_head_size_that_the_kernels_cannot_copy_is_named(target):
    call = Fp8Call(target, 1, [40], size=72)
    if target.prefill is None:
        return call.check(causal=True)
    with pytest.raises(jit.Unavailable, match="head size is 72, and on an FP8 cache the kernels take multiples of 16"):
        call.attend(causal=True)


def test_a_slot_moves(target):
    caches = target.randn(3, 2, 2, 20, 9, 80).to(FP8)
    expected = caches.clone()
    expected[:, :, 0, :, 2] = expected[:, :, 0, :, 7]
    assert_same_codes(moved_in_place(caches, target.ints([1, 3]), [[0, 6], [0, 0]]), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", ["default", "number", "scalar", "checkpoint"])
def test_the_public_function_takes_scales_in_several_forms(target, form, compiled):
    q, *caches, k, v = target.step(2, [9, 4])
    scale = torch.tensor({"default": [1.0], "checkpoint": [0.25, 0.75]}.get(form, [0.75]), device=target.device)
    given = {"default": None, "number": 0.75, "scalar": scale[0], "checkpoint": scale.view(-1, 1, 1).half()}[form]
    ours, expected = ([codes_of(cache, scale) for cache in caches] for _ in range(2))
    function, lengths = ds_ops.attention_with_cache, target.ints([9, 4])
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    context = function(q, *ours, k, v, cache_lengths=lengths, k_scale=given, v_scale=given)
    options = options_for(q, causal=True, cache_scales=CacheScales(scale, scale))
    assert torch.equal(context, ops.attend_cached(Operands(q, *expected, k, v, lengths), None, options))
    assert_same_codes(torch.stack(ours), torch.stack(expected))


@pytest.mark.parametrize(
    ("dtypes", "scale", "error", "message"),
    [
        ((BF16, BF16), 1.0, TypeError, "k_cache is torch.bfloat16, and with k_scale"),
        ((FP8, BF16), None, TypeError, "v_cache is torch.bfloat16, and with k_scale"),
        ((torch.float8_e5m2,) * 2, None, TypeError, "k_cache is torch.float8_e5m2"),
        ((FP8, FP8), 0.0, ValueError, "k_scale must be"),
        ((FP8, FP8), "1", TypeError, "k_scale must be a Python number"),
        ((FP8, FP8), [1.0, 1.0, 1.0], ValueError, r"k_scale must be \[Hkv or 1\] = \[2 or 1\], not \[3\]"),
        ((FP8, FP8), [1, 1], TypeError, "k_scale"),
    ],
)
def test_bad_caches_and_scales_are_refused_before_a_write(target, dtypes, scale, error, message):
    q, *caches, k, v = target.step(2, [9, 4])
    caches = [cache.to(dtype) for cache, dtype in zip(caches, dtypes, strict=True)]
    scale = torch.tensor(scale, device=target.device) if isinstance(scale, list) else scale
    with pytest.raises(error, match=message):
        ds_ops.attention_with_cache(q, *caches, k, v, cache_lengths=target.ints([9, 4]), k_scale=scale)
    assert all(cache[0, :, 9:].isnan().all() for cache in caches)
