"""Any memory layout gives the result of the contiguous one, and appends land in the caller's own caches."""

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Operands
from tests.ops.harness import BF16, FP32, both_phases, check_attend, check_cached, check_packed, options_for, same_bits
from tests.ops.layouts import LAYOUTS

every_layout = pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)


@both_phases
@every_layout
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (BF16, 72), (FP32, 64)], ids=str)
def test_q_k_and_v_may_have_any_layout(target, tokens, lay_out, dtype, size):
    check_attend(target, *map(lay_out, target.qkv(tokens, 200, size=size, dtype=dtype)), causal=True)


@both_phases
@every_layout
@pytest.mark.parametrize("laid_out", ["q", "k_cache", "v_cache", "k", "v", "all"])
def test_each_tensor_of_a_cached_call_may_have_its_own_layout(target, tokens, lay_out, laid_out):
    step = zip(["q", "k_cache", "v_cache", "k", "v"], target.step(tokens, [140, 3]), strict=True)
    tensors = [lay_out(x) if laid_out in (name, "all") else x for name, x in step]
    check_cached(target, *tensors, [140, 3], target.rotation(64), causal=True)


@both_phases
@pytest.mark.parametrize("size", [64, 72])
def test_an_append_writes_nothing_around_a_sliced_cache(target, tokens, size):
    q, *caches, k, v = target.step(tokens, [140, 0], spare=0, size=size)
    caches = list(map(LAYOUTS["sliced"], caches))
    check_cached(target, q, *caches, k, v, [140, 0], target.rotation(size), causal=True)
    for cache in caches:
        cache.fill_(torch.nan)
        assert cache._base.isnan().all()


@both_phases
def test_q_k_and_v_may_be_views_of_one_projection(target, tokens):
    q, k, v = target.randn(2, tokens, 8, 64).split([4, 2, 2], 2)
    caches = target.caches([30, 70], 300)
    check_cached(target, q, *caches, k, v, [30, 70], target.rotation(64), causal=True)
    check_packed(target, q[0], k[0], v[0], [1, tokens - 1], [1, tokens - 1], causal=True)


@both_phases
def test_k_and_v_caches_may_interleave_in_one_tensor(target, tokens):
    q, *caches, k, v = target.step(tokens, [140, 3])
    check_cached(target, q, *torch.stack(caches, 3).unbind(3), k, v, [140, 3], causal=True)


@both_phases
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("expanded", ["q", "k", "v"])
def test_an_input_that_is_only_read_may_be_expanded(target, tokens, axis, expanded):
    tensors = dict(zip("qkv", target.qkv(tokens, 200), strict=True))
    tensors[expanded] = tensors[expanded].narrow(axis, 0, 1).expand_as(tensors[expanded])
    check_attend(target, **tensors, causal=True)


@both_phases
def test_sequences_may_share_a_cache_that_is_only_read(target, tokens):
    caches = [cache.expand(3, -1, -1, -1) for cache in target.caches([200], 210)]
    check_cached(target, target.randn(3, tokens, 4, 64), *caches, None, None, [200, 160, 200], causal=True)


@both_phases
def test_the_stride_of_an_axis_of_size_one_does_not_matter(target, tokens):
    tensors = target.qkv(tokens, 200, batch=1, heads=1, kv_heads=1)
    check_attend(target, *(x.as_strided(x.shape, (3, 64, 5, 1)) for x in tensors), causal=True)


@both_phases
@pytest.mark.parametrize("layout", ["channels not last", "sliced off alignment", "every other", "misaligned"])
def test_a_mask_may_have_any_layout(target, tokens, layout):
    q, k, v = target.qkv(tokens, 201)
    for mask in (target.keep(2, 4, tokens, 201), target.randn(2, 1, tokens, 201), target.keep(2, 1, 1, 201)):
        check_attend(target, q, k, v, mask=LAYOUTS[layout](mask))


@both_phases
def test_a_mask_may_be_expanded(target, tokens):
    q, k, v = target.qkv(tokens, 201)
    for shape in ((2, 1, 1, 201), (1, 4, tokens, 1)):
        check_attend(target, q, k, v, mask=target.keep(*shape).expand(2, 4, tokens, 201))


@both_phases
def test_lengths_positions_and_slopes_may_be_strided_or_expanded(target, tokens):
    step = target.step(tokens, [60, 60])
    positions = torch.randint(500, (tokens, 2)).to(target.device).T
    slopes = target.slopes(4, 2).T

    def attend(lengths, positions, slopes):
        rotation, options = target.rotation(64, positions=positions), options_for(step[0], alibi_slopes=slopes)
        return ops.attend_cached(Operands(*step, lengths), rotation, options)

    rotation = target.rotation(64, positions=positions.contiguous())
    expected = check_cached(target, *step, [60, 60], rotation, alibi_slopes=slopes.contiguous())
    for lengths in (target.ints([60, -1, 60])[::2], target.ints([60]).expand(2)):
        assert same_bits(attend(lengths, positions, slopes), expected)
