"""Seeded random calls over shapes, strides, dtypes and options at once: 5,000 on the kernels, a few on the fallback.

A case follows from its number alone. Cases come in groups that share what a kernel is compiled for. Each group
also has long cases, with many rows and with scores that are far from flat.
"""

import random
from typing import NamedTuple

import pytest
import torch

from tests.ops.harness import BF16, FP16, FP32, MANY_HEADS, check_attend, check_cached, check_packed
from tests.ops.layouts import LAYOUTS
from tests.ops.paging import check_paged
from tests.ops.scores import LONG, make_peaks, make_shifts

GROUPS, CASES = 40, 125
CASES_ON_THE_FALLBACK = 2
LONG_CASES, LARGE_CASES = 6, 12


class Build(NamedTuple):
    dtype: torch.dtype
    padded_size: int
    softcap: bool
    alibi: bool
    mask: torch.dtype | None
    key_bias: torch.dtype | None
    paged: bool


def build_of(group):
    """The dtypes and the head sizes take turns, so that each size meets two dtypes or three."""
    draw = random.Random(f"build {group}")
    dtype = [BF16, FP16, BF16, FP16, FP32][group % 5]
    softcap, alibi, masked, biased, paged = (draw.random() < chance for chance in (0.25, 0.25, 0.4, 0.15, 0.3))
    mask, key_bias = draw.choice([torch.bool, torch.bool, dtype, FP32]), draw.choice([dtype, FP32])
    size = 16 * (1 + group % 16)
    return Build(dtype, size, softcap, alibi, mask if masked else None, key_bias if biased else None, paged)


class Case:
    def __init__(self, target, number):
        torch.manual_seed(number)
        self.target, self.draw, self.build = target, random.Random(number), build_of(number // CASES)
        self.batch, kv_heads = self.draw.randint(1, 4), self.draw.randint(1, 3)
        self.heads, self.size = kv_heads * self.pick(1, 1, 2, 3, 4, 5, 7, 8), self.build.padded_size - self.pick(0, 8)
        self.shape = {"heads": self.heads, "kv_heads": kv_heads, "size": self.size, "dtype": self.build.dtype}

    def check(self):
        if self.build.paged or self.chance(0.5):
            self.cached()
        elif self.build.mask or self.build.key_bias or self.chance(0.5):
            self.batched()
        else:
            self.packed()

    def batched(self):
        tokens, keys = self.token_count(), 1 + self.key_count()
        tensors = [
            self.laid_out(x, may_expand=True) for x in self.target.qkv(tokens, keys, batch=self.batch, **self.shape)
        ]
        check_attend(self.target, *tensors, **self.options(tokens, keys))

    def packed(self):
        q_lengths = [self.token_count(), *(self.pick(0, self.token_count()) for _ in range(self.batch - 1))]
        k_lengths = [1 + self.key_count(), *(self.key_count() for _ in range(self.batch - 1))]
        tensors = self.target.qkv(sum(q_lengths), sum(k_lengths), batch=1, **self.shape)
        check_packed(self.target, *(self.laid_out(x)[0] for x in tensors), q_lengths, k_lengths, **self.options(0, 0))

    def cached(self):
        tokens, lengths = self.token_count(), [self.key_count() for _ in range(self.batch)]
        step = self.target.step(tokens, lengths, spare=self.pick(0, 1, 70), **self.shape)
        q, k_cache, v_cache, k, v = map(self.laid_out, step)
        arguments = q, k_cache, v_cache, *((k, v) if self.chance(0.8) else (None, None)), lengths
        rotation, options = self.rotation(tokens), self.options(tokens, max(lengths) + tokens)
        if self.build.paged:
            check_paged(self.target, *arguments, self.pick(7, 16, 24, 64, 128, 256), rotation, **options)
        else:
            check_cached(self.target, *arguments, rotation, **options)

    def options(self, tokens, keys):
        options = {"causal": self.chance(0.6)}
        if self.chance(0.3):
            options["window"] = self.draw.randint(1, self.pick(8, 400))
        if self.chance(0.3):
            options["scale"] = self.draw.uniform(0.3, 2) * self.size**-0.5
        if self.build.softcap:
            options["softcap"] = self.pick(1.0, 5.0, 50.0)
        if self.build.alibi:
            options["alibi_slopes"] = self.target.slopes(self.pick(1, self.batch), self.heads)
        if self.build.mask:
            options["mask"] = self.term(self.build.mask, self.pick(1, 1, tokens), keys)
        if self.build.key_bias:
            options["key_bias"] = self.term(self.build.key_bias, 1, keys)
        return options

    def term(self, dtype, tokens, keys):
        length = self.pick(keys, keys, self.draw.randint(1, keys + 9))
        shape = self.pick(1, self.batch), self.pick(1, self.heads), tokens, length
        keep = self.target.keep(*shape)
        keep[..., : self.pick(0, self.draw.randint(0, keys))] = False  # as left padding does, whole tiles too
        if dtype is torch.bool:
            return self.laid_out(keep)
        hiding = self.pick(-torch.inf, torch.finfo(dtype).min)
        return self.laid_out(self.target.randn(*shape, dtype=dtype).masked_fill(~keep, hiding))

    def rotation(self, tokens):
        if self.chance(0.4):
            return None
        channels = self.pick(self.size, 2 * self.draw.randint(1, self.size // 2))
        positions = torch.randint(200_000, (self.pick(1, self.batch), tokens)).to(self.target.device)
        return self.target.rotation(channels, self.chance(0.5), self.pick(1.0, 1.2), self.pick(None, positions))

    def laid_out(self, x, may_expand=False):
        if may_expand and self.chance(0.05):
            return x.narrow(self.draw.randrange(3), 0, 1).expand_as(x)
        return self.pick(*LAYOUTS.values())(x) if self.chance(0.3) else x

    def token_count(self):
        return self.draw.randint(1, self.pick(1, 16, 16, 140, 400))

    def key_count(self):
        return self.draw.randint(0, self.pick(20, 300, 300, 1500))

    def pick(self, *choices):
        return self.draw.choice(choices)

    def chance(self, probability):
        return self.draw.random() < probability


class LongCase(Case):
    """One KV head with a long cache. A group's cases go through the decode kernel's tiles of rows, then the prefill."""

    def __init__(self, target, number):
        super().__init__(target, number)
        turn = number % CASES
        rows = (16, 32, 64, self.pick(48, 80), 150, 400)[turn]
        self.batch, self.heads = self.pick(1, 1, 2), self.pick(5, 8, 16) if turn < 4 else self.pick(1, 2)
        self.tokens = rows // self.heads
        self.shape |= {"heads": self.heads, "kv_heads": 1}

    def check(self):
        # A softcap flattens the weights. Over more keys, which float32 sum of them errs less is then a matter of luck.
        least = LONG // 5 if self.build.softcap and self.build.dtype is FP32 else LONG
        lengths = [self.draw.randint(least, least * 5 // 4), self.key_count()][: self.batch]
        q, k_cache, v_cache, k, v = self.target.step(self.tokens, lengths, **self.shape)
        options = self.options(self.tokens, lengths[0] + self.tokens)
        if "window" in options:
            options["window"] += LONG
        if self.chance(0.7):
            make_peaks(k_cache, lengths[0])
        if not self.build.softcap:  # under which a shift would change the answer
            options["shifts"] = make_shifts(q, k_cache, k)
        rotation = self.pick(None, self.target.rotation(self.size // 2))  # it leaves the last channel alone
        arguments = self.target, q, k_cache, v_cache, k, v, lengths
        if self.build.paged:
            check_paged(*arguments, self.pick(64, 120, 256), rotation, **options)
        else:
            check_cached(*arguments, rotation, **options)


class LargeCase(Case):
    """More blocks than a GPU has SMs, for which the portable prefill gives a warp two tiles of queries."""

    def __init__(self, target, number):
        super().__init__(target, number)
        self.batch, self.heads = self.pick(1, 2), MANY_HEADS
        self.shape |= {"heads": self.heads, "kv_heads": self.pick(2, 20)}

    def token_count(self):
        return self.draw.randint(65, 280)

    def key_count(self):
        return self.draw.randint(0, self.pick(100, 500))


def has_two_tiles(build):
    return build.dtype is not FP32 and build.padded_size <= 128 and not (build.mask or build.key_bias)


def check_group(target, group, kind, turns):
    if not target.prefill and build_of(group).dtype is FP32:
        pytest.skip("the float32 fallback is the plain implementation in another order: which errs more is luck")
    failures = []
    for number in (group * CASES + turn for turn in turns):
        try:
            kind(target, number).check()
        except AssertionError as error:
            failures.append(f"case {number}: {error}")
    assert not failures, "\n".join([f"{len(failures)} cases of {build_of(group)} failed", *failures])


@pytest.mark.parametrize("group", range(GROUPS))
def test_random_cases_agree_with_float64(target, group):
    check_group(target, group, Case, range(CASES if target.prefill else CASES_ON_THE_FALLBACK))


@pytest.mark.parametrize("group", range(GROUPS))
def test_long_random_cases_with_uneven_scores_agree_with_float64(target, group):
    if not target.prefill and group >= LONG_CASES:
        pytest.skip("the fallback has no variants, so a few groups are enough")
    check_group(target, group, LongCase, range(LONG_CASES) if target.prefill else [group])


@pytest.mark.parametrize("group", [group for group in range(GROUPS) if has_two_tiles(build_of(group))])
def test_large_random_cases_agree_with_float64(target, group):
    if not target.prefill:
        pytest.skip("the fallback has no blocks")
    check_group(target, group, LargeCase, range(LARGE_CASES))
