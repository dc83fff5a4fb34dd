"""Scores that are far from flat. Random keys give every part of a sequence the same weight, which hides a bad merge."""

import torch

LONG = 11_000  # keys of one KV head: on some 130 SMs they are merged in two rounds, at any head size
SHIFTS = (-150, -20, -4, 0, 150)  # exp(-150) is 0 in float32, and exp(150) is infinite
PEAKS, PEAK_FACTOR = 12, 16
SHARED_CHANNEL = 16


def make_peaks(k_cache, length):
    """Lets a few of the first sequence's `length` keys in a cache [B, Hkv, capacity, D] hold all the weight."""
    k_cache[0, :, torch.randperm(length)[:PEAKS].to(k_cache.device)] *= PEAK_FACTOR


def make_shifts(q, *keys, choices=SHIFTS):
    """Prepares q and the keys in place, and returns the `shifts` that move each row's scores by one of `choices`."""
    for each in keys:
        each[..., -1].masked_fill_(~each[..., -1].isnan(), SHARED_CHANNEL)
    scores = torch.tensor(choices)[torch.randint(len(choices), (*q.shape[:-1], 1))]
    shifts = (scores * q.shape[-1] ** 0.5 / SHARED_CHANNEL).to(q)
    # A float32 result feels the rounding of the shifted scores, so there the oracle must take them too.
    is_float32 = q.dtype is torch.float32
    q[..., -1:] = shifts if is_float32 else 0
    return None if is_float32 else shifts
