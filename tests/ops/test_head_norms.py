"""The norms of Q and K that a rotation carries. Decode applies them itself, and all other paths beforehand."""

from collections import Counter

import pytest
import torch

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import Operands
from tests import oracle
from tests.ops.fp8_cache import Fp8Call
from tests.ops.harness import BF16, FP16, cached_attention, options_for
from tests.ops.test_layers import normalized, random_norm


def norms_of(kind, size, like):
    return random_norm(kind, size, like), random_norm(kind, size, like)


@pytest.mark.parametrize(
    ("tokens", "heads", "size", "turned", "dtype", "kind", "is_folded"),
    [
        (1, 4, 64, 64, BF16, "rms", True),
        (5, 14, 64, 32, FP16, "rms from one", True),
        (16, 4, 128, 128, BF16, "rms", True),
        (2, 4, 72, 72, BF16, "rms", True),
        (3, 4, 256, 64, BF16, "rms from one", True),
        (2, 4, 64, 64, BF16, "layer", False),
        (40, 4, 64, 64, BF16, "rms", False),
    ],
)
def test_queries_and_new_keys_are_normalized_before_they_turn(
    target, tokens, heads, size, turned, dtype, kind, is_folded
):
    lengths = [300, 0, 17]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, heads=heads, size=size, dtype=dtype)
    q, k = (x * (0.05 + 4 * target.randn(*x.shape[:3], 1, dtype=dtype).abs()) for x in (q, k))
    (q_norm, k_norm), rotation = norms_of(kind, size, (target.device, dtype)), target.rotation(turned)
    old, given, before = (k_cache.clone(), v_cache.clone()), (q.clone(), k.clone()), Counter(kernels.launches)
    operands = Operands(q, k_cache, v_cache, k, v, target.ints(lengths))
    context = ops.attend_cached(operands, rotation._replace(norms=(q_norm, k_norm)), options_for(q, causal=True))
    launched = set(kernels.launches - before)
    assert (launched == {"decode"} if is_folded else "normalize" in launched) if target.prefill else not launched
    assert torch.equal(q, given[0]) and torch.equal(k, given[1])

    def attended(dtype):
        normed_q, normed_k = normalized(q.to(dtype), q_norm), normalized(k.to(dtype), k_norm)
        return cached_attention(normed_q, *old, normed_k, v, lengths, rotation, causal=True)

    def first_keys(dtype):
        positions = torch.arange(tokens)[None] + lengths[0]
        return oracle.rotate(normalized(k[:1].to(dtype), k_norm), positions, rotation.inv_freq, False, 1.0)

    oracle.assert_accurate(context, attended)
    oracle.assert_accurate(k_cache[:1, :, lengths[0] : lengths[0] + tokens].transpose(1, 2), first_keys)


@pytest.mark.parametrize(
    ("tokens", "lengths", "block_size"), [(6, [300, 0], None), (1, [40] * 260, 16), ([1, 30], [9, 9], 16)]
)
def test_on_an_fp8_cache_the_keys_are_normalized_before_they_are_rounded(target, tokens, lengths, block_size):
    call = Fp8Call(target, tokens, lengths, block_size)
    norms = tuple(norm._replace(eps=0.0) for norm in norms_of("rms", 64, (target.device, BF16)))
    # Channels of one size have an exact norm, so the oracle knows the very keys that are rounded.
    signs = [torch.where(x < 0, -1.0, 1.0).to(BF16) for x in (call.q, call.k)]
    call.q, call.k = (x * norm.weight for x, norm in zip(signs, norms, strict=True))

    def with_norms(operands, rotation, options):
        q, k = (factor * x.view_as(given) for factor, x, given in zip((3, 5), signs, operands[::3], strict=False))
        return ops.attend_cached(operands._replace(q=q, k=k), rotation._replace(norms=norms), options)

    call.check(target.rotation(64), with_norms, causal=True)
    assert ("normalize" in call.launched) == (bool(target.prefill) and call.is_ragged)
