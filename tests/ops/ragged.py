"""A ragged batch for the tests, held against the oracle one sequence at a time."""

from collections import Counter
from itertools import accumulate, pairwise

import torch

import ds_ops
from ds_ops.ops import kernels
from ds_ops.options import Rotation
from tests import oracle
from tests.ops.harness import FP32, HOPPER_HEAD_SIZE, assert_appended, cached_attention, options_of_sequence
from tests.ops.paging import gathered, scatter


class RaggedBatch:
    """Sequences of `lengths` that bring `counts` tokens. Unused slots hold NaN, and pages are shuffled."""

    def __init__(self, target, counts, lengths, block_size=None, *, appends=True, heads=4, **shape):
        self.target, self.counts, self.lengths, self.block_size = target, counts, lengths, block_size
        self.q, *new = (x[0] for x in target.qkv(sum(counts), sum(counts), batch=1, heads=heads, **shape))
        self.new = new if appends else [None, None]
        self.key_counts = [length + count * appends for length, count in zip(lengths, counts, strict=True)]
        self.old_caches = target.caches(lengths, max(self.key_counts) + 3, **shape)
        self.table, self.caches = None, [cache.clone() for cache in self.old_caches]
        if block_size:
            self.table, self.caches = scatter(self.old_caches, self.key_counts, block_size)
        self.bounds, self.cache_lengths = target.ints([0, *accumulate(counts)]), target.ints(lengths)
        self.tokens = [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]

    def attend(self, function=ds_ops.attention_with_cache, **options):
        state = {"cache_lengths": self.cache_lengths, "block_table": self.table, "cu_seqlens_q": self.bounds}
        return function(self.q, *self.caches, *self.new, **state, **options)

    def check(self, **options):
        before = Counter(kernels.launches)
        context = self.attend(**options)
        assert set(kernels.launches - before) == self._kernels("rotary" in options)
        self.assert_right(context, **options)

    def assert_right(self, context, broken=(), rotary=None, position_ids=None, causal=True, **options):
        """The `broken` sequences must have NaN for a result, and their caches as they were."""
        assert (context.shape, context.dtype, context.is_contiguous()) == (self.q.shape, self.q.dtype, True)
        caches, calls = self.caches, []
        if self.block_size:
            caches = [gathered(pool, self.table, self.key_counts, self.old_caches[0]) for pool in caches]
            for pool, cache in zip(self.caches, caches, strict=True):
                assert (~pool._base.isnan()).sum() == (~cache.isnan()).sum(), "an unused slot was written"
        for sequence, tokens in enumerate(self.tokens):
            is_served = self.counts[sequence] > 0 and sequence not in broken
            assert is_served or context[tokens].isnan().all()
            positions = None if position_ids is None else position_ids[None, tokens]
            rotation = rotary and Rotation(rotary.inv_freq, rotary.interleaved, rotary.scale, positions)
            new = [x[None, tokens] if x is not None and is_served else None for x in self.new]
            call = *(cache[None, sequence] for cache in self.old_caches), *new, [self.lengths[sequence]], rotation
            assert_appended(*(cache[None, sequence] for cache in caches), *call)
            if is_served:
                own = options_of_sequence(options, sequence)
                calls.append((tokens, call, own))

        def reference(dtype):
            parts = [
                cached_attention(self.q[None, at].to(dtype), *call, causal=causal, **own) for at, call, own in calls
            ]
            return torch.cat(parts, 1)[0]

        oracle.assert_accurate(torch.cat([context[tokens] for tokens, _, _ in calls]), reference)

    def _kernels(self, rotates):
        if self.target.prefill is None:
            return set()
        group = self.q.shape[1] // self.caches[0].shape[1]
        is_half = self.q.dtype is not FP32
        expected = {"partition", "decode"} if is_half else {"partition"}
        if not is_half or len(self.q) > max(16 // group, 1):
            suits_hopper = is_half and (self.block_size or 8) % 8 == 0 and self.q.shape[2] <= HOPPER_HEAD_SIZE
            expected.add(self.target.prefill if suits_hopper else "prefill_portable")
            expected |= {"append"} if rotates or self.new[0] is not None else set()
        return expected
