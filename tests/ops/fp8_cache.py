"""A call on an FP8 cache, held against the oracle on the values that the cache holds after it."""

from collections import Counter
from itertools import accumulate, pairwise

import torch

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import FP8, CacheScales, Operands
from tests import oracle
from tests.ops.harness import BF16, FP32, cached_attention, options_for, options_of_sequence
from tests.ops.paging import gathered, scatter


def codes_of(x, scale):
    """Of x [..., Hkv, T, D]."""
    return (x.float() / scale.view(-1, 1, 1)).clamp(-448, 448).to(FP8)


def assert_same_codes(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


class Fp8Call:
    """Sequences of `lengths` that each bring `tokens`, or in a ragged batch a list of them. Unused slots hold NaN."""

    def __init__(self, target, tokens, lengths, block_size=None, *, appends=True, heads=4, dtype=BF16, **shape):
        self.target, self.lengths, self.block_size = target, lengths, block_size
        self.is_ragged = isinstance(tokens, list)
        self.counts = tokens if self.is_ragged else [tokens] * len(lengths)
        self.bounds = [0, *accumulate(self.counts)]
        self.key_counts = [length + count * appends for length, count in zip(lengths, self.counts, strict=True)]
        self.q, *new = target.qkv(self.bounds[-1], self.bounds[-1], batch=1, heads=heads, dtype=dtype, **shape)
        self.k, self.v = new if appends else (None, None)
        # No scale is a power of two. The first head's keys saturate, and the last one's values are often subnormal.
        ends = (0.005, 0.3), (0.02, 23.0)
        self.scales = CacheScales(*(torch.linspace(*each, new[0].shape[2]).to(target.device) for each in ends))
        caches = target.caches(lengths, max(self.key_counts) + 3, dtype=FP32, **shape)
        self.old = list(map(codes_of, caches, self.scales))

    def attend(self, rotation=None, function=ops.attend_cached, **options):
        """The result, [1, total, H, D]. It leaves the caches in `stored`."""
        table, caches = None, [cache.clone() for cache in self.old]
        if self.block_size:
            table, caches = scatter(self.old, self.key_counts, self.block_size)
        rows = 1 if self.is_ragged else len(self.lengths)
        q, k, v = (None if x is None else x.view(rows, -1, *x.shape[2:]) for x in (self.q, self.k, self.v))
        bounds = self.target.ints(self.bounds) if self.is_ragged else None
        operands = Operands(q, *caches, k, v, self.target.ints(self.lengths), bounds)
        before = Counter(kernels.launches)
        context = function(operands, rotation, options_for(q, block_table=table, cache_scales=self.scales, **options))
        self.launched, self.stored = set(kernels.launches - before), caches
        assert bool(self.launched & {"decode", "prefill_hopper", "prefill_portable"}) == bool(self.target.prefill)
        if self.block_size:
            self.stored = [gathered(pool, table, self.key_counts, self.old[0]) for pool in caches]
            for pool, cache in zip(caches, self.stored, strict=True):
                assert (~pool._base.isnan()).sum() == (~cache.isnan()).sum(), "an unused slot was written"
        assert (context.shape, context.dtype, context.is_contiguous()) == (q.shape, q.dtype, True)
        return context.view(self.q.shape)

    def check(self, rotation=None, function=ops.attend_cached, **options):
        context = self.attend(rotation, function, **options)
        self.assert_appended(rotation)
        keys, values = self.expanded()

        def reference(dtype):
            parts = []
            for sequence, (count, tokens) in enumerate(zip(self.key_counts, pairwise(self.bounds), strict=True)):
                own = options_of_sequence(options, sequence)
                caches, turn = (keys[None, sequence], values[None, sequence]), _of_sequence(rotation, sequence)
                q = self.q[:, slice(*tokens)].to(dtype)
                parts.append(cached_attention(q, *caches, None, None, [count], turn, **own))
            return torch.cat(parts, 1)

        oracle.assert_accurate(context, reference)

    def expanded(self):
        return [cache.double() * scale.view(-1, 1, 1) for cache, scale in zip(self.stored, self.scales, strict=True)]

    def assert_appended(self, rotation):
        """New values have the nearest codes. So have new keys, after their rotation and its one rounding."""
        expected = [cache.clone() for cache in self.old]
        for sequence, tokens in enumerate(pairwise(self.bounds) if self.k is not None else ()):
            slots = slice(self.lengths[sequence], self.key_counts[sequence])
            k, v = (x[:, slice(*tokens)] for x in (self.k, self.v))
            expected[1][sequence, :, slots] = codes_of(v[0].transpose(0, 1), self.scales.values)
            slack = 0
            if turn := _of_sequence(rotation, sequence):
                positions = torch.arange(slots.start, slots.stop)[None] if turn.positions is None else turn.positions
                k = oracle.rotate(k.double(), positions, turn.inv_freq, turn.interleaved, turn.scale)
                slack = k.abs() * torch.finfo(self.k.dtype).eps / 2 + 1e-5
            low, high = (codes_of(x[0].transpose(0, 1), self.scales.keys).float() for x in (k - slack, k + slack))
            expected[0][sequence, :, slots] = self.stored[0][sequence, :, slots].float().clamp(low, high).to(FP8)
            assert not self.stored[0][sequence, :, slots].isnan().any(), "a new key was not stored"
        for actual, wanted in zip(self.stored, expected, strict=True):
            assert_same_codes(actual, wanted)


def _of_sequence(rotation, sequence):
    if rotation is None or rotation.positions is None:
        return rotation
    return rotation._replace(positions=rotation.positions[None, sequence])
