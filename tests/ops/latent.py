"""A call of latent attention, held against plain attention to the keys and values that its latents stand for."""

from itertools import accumulate, pairwise

import torch

from ds_ops import ops
from ds_ops.mixer_options import Latent, LongChunk
from ds_ops.options import Norm, Operands, Options
from tests import oracle
from tests.ops.delta import rms_normed
from tests.ops.harness import BF16, DECODE_TOKENS, FP32, same_bits
from tests.ops.paging import gathered, scatter

ROPES = {"halves": (False, False), "interleaved": (True, False), "split pairs": (True, True)}


class LatentCall:
    """Sequences of `lengths` that each bring `tokens`, or in a ragged batch a list of them, and then `spare` ones.

    A negative length is a dummy's. Unused slots hold NaN. With `is_exact` the caches are exactly T long.
    """

    def __init__(
        self,
        target,
        tokens,
        lengths,
        block_size=None,
        *,
        heads=16,
        sizes=(128, 128, 512, 64),
        rope="halves",
        dtype=BF16,
        spare=0,
        is_exact=False,
    ):
        self.target, self.lengths, self.block_size, self.is_exact = target, lengths, block_size, is_exact
        self.plain, value_size, rank, rotary = sizes
        self.has_kernels = (rank, rotary) == (512, 64) and dtype is not FP32
        self.is_ragged = isinstance(tokens, list)
        self.counts = tokens if self.is_ragged else [tokens] * len(lengths)
        self.bounds = [0, *accumulate(self.counts)]
        self.key_counts = [
            length + count if length >= 0 else 0 for length, count in zip(lengths, self.counts, strict=True)
        ]
        rows = (1, self.bounds[-1] + spare) if self.is_ragged else (len(lengths), tokens)

        # As in a model, q, the latent and the rotary key are columns of one projection.
        self.widths, self.heads = [heads * (self.plain + rotary), rank, rotary], heads
        self.projected = 2 * target.randn(*rows, sum(self.widths), dtype=dtype)
        norm = Norm(False, 1 + 0.3 * target.randn(rank, dtype=dtype), None, 0.01)
        interleaved, splits_pairs = ROPES[rope]
        up = rank**-0.5 * target.randn(heads, self.plain + value_size, rank, dtype=dtype)
        self.latent, self.scale = Latent(norm, up, splits_pairs), 0.8 * (self.plain + rotary) ** -0.5
        self.rotation = target.rotation(rotary, interleaved, 1.1, torch.randint(100_000, rows).to(target.device))
        capacity = max(self.key_counts) + (0 if is_exact else 3)
        self.old = [target.randn(len(lengths), 1, capacity, width, dtype=dtype) for width in (rank, rotary)]
        for sequence, length in enumerate(lengths):
            self.old[0][sequence, :, max(length, 0) :] = self.old[1][sequence, :, max(length, 0) :] = torch.nan

    def arguments(self, mask=None):
        """Those of `attend_latent`, with copies of all that it writes."""
        table, caches = None, [cache.clone() for cache in self.old]
        if self.block_size:
            table, caches = scatter(self.old, self.key_counts, self.block_size)
        q, k, v = self._parts(self.projected.clone())
        lengths = None if self.is_exact else self.target.ints(self.lengths)
        operands = Operands(q, *caches, k, v, lengths, self.target.ints(self.bounds) if self.is_ragged else None)
        return operands, self.latent, self.rotation, Options(self.scale, True, mask=mask, block_table=table)

    def attend(self, arguments, long=()):
        """Also proves which kernels ran. `long` numbers the sequences that are `LongChunk`s."""
        chunks = [LongChunk(each, self.bounds[each], self.counts[each], self.key_counts[each]) for each in long]
        tokens = self.projected.shape[1]
        expanded = tokens if self.is_exact and tokens > DECODE_TOKENS else sum(chunk.tokens for chunk in chunks)
        expected = {"latent"} | ({"decode"} if expanded < tokens else set()) if self.has_kernels else set()
        if expanded:
            expected.add("prefill_portable" if self.projected.dtype is FP32 else self.target.prefill)
        with self.target.launching_all(expected):
            return ops.attend_latent(*arguments, chunks)

    def check(self, mask=None, long=()):
        arguments = self.arguments(mask)
        self.assert_right(self.attend(arguments, long), arguments)

    def assert_right(self, out, arguments):
        (_, *caches), options, dtype = arguments[0][:3], arguments[3], self.projected.dtype
        assert out.shape == (*self.projected.shape[:2], self.heads, self.latent.up.shape[1] - self.plain)
        assert out.dtype == dtype and out.is_contiguous()
        if self.block_size:
            pools, table = caches, options.block_table
            caches = [gathered(pool, table, self.key_counts, old) for pool, old in zip(pools, self.old, strict=True)]
            for pool, cache in zip(pools, caches, strict=True):
                assert (~pool._base.isnan()).sum() == (~cache.isnan()).sum(), "an unused slot was written"

        served = [(number, slice(*ends)) for number, ends in enumerate(pairwise(self.bounds)) if ends[0] < ends[1]]
        served = [(number, tokens) for number, tokens in served if self.lengths[number] >= 0]
        out = out.flatten(0, 1)
        is_served = torch.zeros(len(out), dtype=torch.bool, device=out.device)
        is_new = torch.zeros(self.old[0].shape[:3], dtype=torch.bool, device=out.device)
        for number, tokens in served:
            is_served[tokens] = is_new[number, 0, self.lengths[number] : self.key_counts[number]] = True
        for part, name in enumerate(("latents", "rotary keys")):
            assert same_bits(caches[part][~is_new], self.old[part][~is_new]), f"other {name} than the new ones changed"
            oracle.assert_accurate(
                caches[part][is_new], lambda dtype, part=part: self._new(dtype)[1 + part][is_served], f"the new {name}"
            )
        assert out[~is_served].isnan().all(), "a token of no sound sequence is not NaN"

        def reference(dtype):
            new = self._new(dtype)
            return torch.cat([self._expanded(number, *(x[at] for x in new), options.mask) for number, at in served])

        oracle.assert_accurate(out[is_served], reference, "the result [served token, head, value]")

    def _parts(self, projected):
        q, k, v = projected.split(self.widths, 2)
        return q.unflatten(2, (self.heads, -1)), k[:, :, None], v[:, :, None]

    def _new(self, dtype):
        """The turned queries, normed latents and turned rotary keys of all tokens."""
        q, k, v = self._parts(self.projected.to(dtype))
        inv_freq, interleaved, scale, positions, _ = self.rotation
        turned = oracle.rotate(torch.cat((q[..., self.plain :], v), 2), positions, inv_freq, interleaved, scale)
        if self.latent.splits_pairs:
            turned = turned.unflatten(3, (-1, 2)).mT.flatten(3)
        q = torch.cat((q[..., : self.plain], turned[:, :, :-1]), 3)
        return [x.flatten(0, 1) for x in (q, rms_normed(k[:, :, 0], self.latent.norm), turned[:, :, -1])]

    def _expanded(self, sequence, q, new_latents, new_rotary_keys, mask):
        stored = (old[sequence, 0, : self.lengths[sequence]].to(q.dtype) for old in self.old)
        latents, rotary_keys = map(torch.cat, zip(stored, (new_latents, new_rotary_keys), strict=True))
        up = self.latent.up.to(q.dtype)
        k, v = (latents @ up.flatten(0, 1).T).unflatten(1, up.shape[:2]).tensor_split([self.plain], 2)
        k = torch.cat((k, rotary_keys[:, None].expand(-1, self.heads, -1)), 2)
        mask = None if mask is None else mask[None, sequence]
        return oracle.attention(q[None], k[None], v[None], scale=self.scale, causal=True, mask=mask)[0]
