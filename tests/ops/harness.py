"""Runs an op on a target, and holds its result, its writes and its choice of kernel against the oracle.

On a GPU each combination of dtype, head size, softcap, ALiBi and mask dtype is compiled, so the tests keep to
bfloat16 and heads of 64 unless they are about those.
"""

import math
from collections import Counter
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import pytest
import torch

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import Operands, Options, Rotation
from tests import oracle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DECODE_TOKENS = 16
HOPPER_HEAD_SIZE = 256  # the most that its prefill takes
MANY_HEADS = 200  # more than a GPU has SMs

# One S for the decode kernel, and one for the prefill kernels that leaves a partial tile.
both_phases = pytest.mark.parametrize("tokens", [2, 150], ids=["decode", "prefill"])
# For ops on which the forced portable prefill would only repeat the kernels' run.
once_on_each_device = pytest.mark.parametrize("target", ["cpu", "cuda"][: 1 + torch.cuda.is_available()], indirect=True)


class Target(NamedTuple):
    """Where a call runs. Numbers are drawn on the CPU, so that a seed gives every target the same ones."""

    device: torch.device
    prefill: str | None  # the kernel for half-precision prefill; None on the fallback

    def randn(self, *shape, dtype=BF16):
        return torch.randn(shape).to(self.device, dtype)

    def keep(self, *shape):
        """A bool mask that hides about a third of the keys."""
        return (torch.rand(shape) > 0.3).to(self.device)

    def slopes(self, *shape):
        return (2 ** (-8 * torch.rand(shape))).to(self.device)

    def sinks(self, heads, keys, dtype=FP32):
        """They all differ, and take from about a sixth to three quarters of the weight beside `keys` random keys."""
        return (math.log(keys) + torch.linspace(-1, 1.5, heads)[torch.randperm(heads)]).to(self.device, dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, tokens, keys, *, batch=2, heads=4, kv_heads=2, size=64, dtype=BF16):
        shapes = (tokens, heads), (keys, kv_heads), (keys, kv_heads)
        return [self.randn(batch, *shape, size, dtype=dtype) for shape in shapes]

    def caches(self, lengths, capacity, *, kv_heads=2, size=64, dtype=BF16):
        """K and V caches with `lengths` tokens each, and NaN in the unused slots."""
        caches = [self.randn(len(lengths), kv_heads, capacity, size, dtype=dtype) for _ in "kv"]
        for cache in caches:
            for sequence, length in enumerate(lengths):
                cache[sequence, :, length:] = torch.nan
        return caches

    def step(self, tokens, lengths, *, heads=4, spare=5, **shape):
        """q, both caches, k and v for a call that appends `tokens` to sequences of `lengths`."""
        q, k, v = self.qkv(tokens, tokens, batch=len(lengths), heads=heads, **shape)
        return [q, *self.caches(lengths, max(lengths) + tokens + spare, **shape), k, v]

    def rotation(self, channels, interleaved=False, scale=1.0, positions=None):
        return Rotation(frequencies(channels).to(self.device), interleaved, scale, positions)

    def kernels_for(self, q, *keys_and_values, mask=None):
        """The kernels of which one must attend to q [B, S, H, D], or to a packed q [total, H, D]."""
        if q.dtype == FP32:
            return {"prefill_portable"}
        if q.dim() == 4 and q.shape[1] <= DECODE_TOKENS:
            return {"decode"}
        if q.shape[-1] > HOPPER_HEAD_SIZE:
            return {"prefill_portable"}
        dense_mask = mask is not None and mask.shape[2] > 1
        expanded_or_empty = any(0 in x.stride() or 0 in x.shape for x in (q, *keys_and_values))
        return {self.prefill, "prefill_portable"} if dense_mask or expanded_or_empty else {self.prefill}

    @contextmanager
    def launching(self, allowed):
        """Asserts that one allowed kernel, and no other, attends inside the block; on the fallback, that none runs."""
        before = Counter(kernels.launches)
        yield
        launched = set(kernels.launches - before)
        if self.prefill is None:
            assert not launched, f"{launched} ran in place of the fallback"
            return
        attended = launched if "decode" in allowed else launched - {"append"}  # decode appends by itself
        assert len(attended) == 1 and attended <= allowed, f"{launched or 'no kernel'} ran in place of {allowed}"

    @contextmanager
    def launching_all(self, expected):
        """Asserts that these kernels, and no others, run inside the block; on the fallback, that none does."""
        before = Counter(kernels.launches)
        yield
        assert set(kernels.launches - before) == (expected if self.prefill else set())


def frequencies(channels):
    return 10000 ** -(torch.arange(0, channels, 2) / channels)


def options_for(q, **options):
    return Options(**{"scale": q.shape[-1] ** -0.5, **options})


def shifted(q, shifts):
    """q with `shifts` in its last channel, where q has zeros and all keys have one value.

    That moves all of a row's scores alike, and so leaves the answer as it is. The oracle takes the plain q: in half
    precision it would round the shifted scores so coarsely that any result would pass.
    """
    return q if shifts is None else torch.cat((q[..., :-1], shifts), -1)


def same_bits(a, b):
    """Equality that holds for NaN too."""
    integers = torch.int32 if a.dtype == FP32 else torch.int16
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def check_attend(target, q, k, v, **options):
    with target.launching(target.kernels_for(q, k, v, mask=options.get("mask"))):
        context = ops.attend(q, k, v, options_for(q, **options))
    _assert_accurate(context, q, lambda dtype: oracle.attention(q.to(dtype), k, v, **options))
    return context


def check_packed(target, q, k, v, q_lengths, k_lengths, **options):
    q_bounds, k_bounds = [0, *accumulate(q_lengths)], [0, *accumulate(k_lengths)]
    with target.launching(target.kernels_for(q, k, v)):
        context = ops.attend(q, k, v, options_for(q, **options), target.ints(q_bounds), target.ints(k_bounds))

    def reference(dtype):
        parts = []
        for sequence, (rows, keys) in enumerate(zip(pairwise(q_bounds), pairwise(k_bounds), strict=True)):
            own = q[None, slice(*rows)].to(dtype), k[None, slice(*keys)], v[None, slice(*keys)]
            parts.append(oracle.attention(*own, **options_of_sequence(options, sequence))[0])
        return torch.cat(parts)

    _assert_accurate(context, q, reference)
    return context


def check_cached(target, q, k_cache, v_cache, k, v, lengths, rotation=None, shifts=None, **options):
    """`lengths` is a list, or None where the caches are exactly T long."""
    old_k, old_v = k_cache.clone(), v_cache.clone()
    cache_lengths = None if lengths is None else target.ints(lengths)
    with target.launching(target.kernels_for(q, k_cache, v_cache, mask=options.get("mask"))):
        context = ops.attend_cached(
            Operands(shifted(q, shifts), k_cache, v_cache, k, v, cache_lengths), rotation, options_for(q, **options)
        )

    if lengths is None:
        lengths = [k_cache.shape[2] - (0 if k is None else k.shape[1])] * len(q)
    else:
        assert cache_lengths.tolist() == lengths
    assert_appended(k_cache, v_cache, old_k, old_v, k, v, lengths, rotation)
    _assert_accurate(
        context, q, lambda dtype: cached_attention(q.to(dtype), old_k, old_v, k, v, lengths, rotation, **options)
    )
    return context


def cached_attention(q, k_cache, v_cache, k, v, lengths, rotation, **options):
    """The oracle for a call on caches that do not hold k and v yet, in q's dtype."""
    key_counts = [length + (0 if k is None else k.shape[1]) for length in lengths]
    k = None if k is None else _rotated(k.to(q.dtype), key_counts, rotation)
    q = _rotated(q, key_counts, rotation)
    parts = []
    for sequence, length in enumerate(lengths):
        keys, values = (cache[sequence, :, :length].transpose(0, 1).to(q.dtype) for cache in (k_cache, v_cache))
        if k is not None:
            keys, values = torch.cat((keys, k[sequence])), torch.cat((values, v[sequence].to(q.dtype)))
        parts.append(
            oracle.attention(q[None, sequence], keys[None], values[None], **options_of_sequence(options, sequence))
        )
    return torch.cat(parts)


def assert_appended(k_cache, v_cache, old_k, old_v, k, v, lengths, rotation):
    """The caches hold V, and K rotated in float32 and rounded once, after `lengths`; nothing else has changed."""
    expected_k, expected_v = old_k.clone(), old_v.clone()
    if k is not None:
        slots = [slice(length, length + k.shape[1]) for length in lengths]
        stored = torch.stack([k_cache[sequence, :, own].transpose(0, 1) for sequence, own in enumerate(slots)])
        if rotation is not None:
            ends = [own.stop for own in slots]
            oracle.assert_accurate(
                stored,
                lambda dtype: _rotated(k.to(torch.promote_types(dtype, FP32)), ends, rotation).to(dtype),
                "the rotated K in the cache",
            )
        for sequence, own in enumerate(slots):
            expected_k[sequence, :, own] = (k if rotation is None else stored)[sequence].transpose(0, 1)
            expected_v[sequence, :, own] = v[sequence].transpose(0, 1)
    for name, cache, expected in (("K", k_cache, expected_k), ("V", v_cache, expected_v)):
        if not same_bits(cache, expected):
            wrong = ((cache != expected) & ~(cache.isnan() & expected.isnan())).nonzero()
            raise AssertionError(
                f"{len(wrong)} elements of the {name} cache {list(cache.shape)} with lengths {lengths} are wrong: "
                f"the first at {wrong[:3].tolist()}, the last at {wrong[-1:].tolist()}"
            )


def _assert_accurate(context, q, reference):
    assert (context.dtype, context.device, context.is_contiguous()) == (q.dtype, q.device, True)
    oracle.assert_accurate(context, reference)


def _rotated(x, key_counts, rotation):
    if rotation is None:
        return x
    positions = rotation.positions
    if positions is None:
        positions = torch.stack([torch.arange(count - x.shape[1], count) for count in key_counts])
    return oracle.rotate(x, positions, rotation.inv_freq, rotation.interleaved, rotation.scale)


def options_of_sequence(options, sequence):
    return {
        name: value[None, sequence] if torch.is_tensor(value) and len(value) > 1 and name != "sinks" else value
        for name, value in options.items()
    }
