"""Bad lengths, which the checks stop on a CPU, and which reach the fallback on a GPU."""

import pytest
import torch

from ds_ops import fallback
from ds_ops.fallback.rectangle import attend_unequal
from ds_ops.options import Operands
from tests import oracle
from tests.ops.harness import Target, assert_appended, cached_attention, options_for, same_bits

CPU = Target(torch.device("cpu"), None)


@pytest.mark.parametrize("bad_length", [-1, 18, 2**31 - 1])
def test_a_sequence_that_does_not_fit_keeps_its_cache_and_gets_nan(bad_length):
    torch.manual_seed(0)
    q, *caches, k, v = CPU.step(3, [17, 9, 0], spare=0)
    old_caches, rotation = [cache.clone() for cache in caches], CPU.rotation(64)
    key_counts = torch.tensor([17, bad_length, 0]) + 3
    context = attend_unequal(Operands(q, *caches, k, v), key_counts, rotation, options_for(q, window=5))

    assert context[1].isnan().all()
    assert all(same_bits(cache[1], old[1]) for cache, old in zip(caches, old_caches, strict=True))
    others = [*(x[::2] for x in (*old_caches, k, v)), [17, 0], rotation]
    assert_appended(caches[0][::2], caches[1][::2], *others)
    oracle.assert_accurate(context[::2], lambda dtype: cached_attention(q[::2].to(dtype), *others, window=5))


@pytest.mark.parametrize("bad_bound", [-1, 99])
def test_a_bad_bound_gives_nan_to_the_sequences_on_either_side(bad_bound):
    torch.manual_seed(0)
    q, k, v = CPU.qkv(12, 12, batch=1)
    bounds = CPU.ints([0, 4, 8, 12]), CPU.ints([0, 4, bad_bound, 12])
    context = fallback.attend(q[0], k[0], v[0], options_for(q), *bounds)
    assert context[4:].isnan().all()
    oracle.assert_accurate(context[None, :4], lambda dtype: oracle.attention(q[:, :4].to(dtype), k[:, :4], v[:, :4]))
