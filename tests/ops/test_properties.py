"""Seeded random shapes, options and sequences of calls."""

from typing import NamedTuple

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.harness import BF16, FP16, FP32, check_attend, check_cached, check_packed

examples = settings(max_examples=150 if torch.cuda.is_available() else 50)


class Build(NamedTuple):
    """What a kernel is compiled for. Other tests compile most of these too."""

    dtype: torch.dtype = BF16
    size: int = 64
    features: tuple[str, ...] = ()


ALL_FEATURES = ("softcap", "alibi_slopes", "mask", "key_bias")
PLAIN_BUILDS = [Build(), Build(size=56), Build(size=72), Build(size=128), Build(FP16), Build(FP32)]
MASKED_BUILDS = [Build(dtype, 64, features) for dtype in (BF16, FP32) for features in (("mask",), ALL_FEATURES)]
PACKED_BUILDS = [Build(features=("softcap",)), Build(features=("alibi_slopes",))]

seeds = st.integers(0, 2**16)
token_counts = st.integers(1, 16) | st.integers(17, 280)
key_counts = st.integers(0, 40) | st.integers(0, 700)
head_counts = st.tuples(st.sampled_from([1, 2, 4, 5, 7]), st.integers(1, 3))
bands = st.fixed_dictionaries({"causal": st.booleans(), "window": st.none() | st.integers(1, 300)})


def shape_of(build, heads):
    group, kv_heads = heads
    return {"heads": group * kv_heads, "kv_heads": kv_heads, "size": build.size, "dtype": build.dtype}


def draw_features(data, target, build, batch, heads, tokens, keys):
    def or_one(size):
        return data.draw(st.sampled_from([size, 1]))

    def length():
        return data.draw(st.just(keys) | st.integers(0, keys + 9))

    makers = {
        "softcap": lambda: data.draw(st.sampled_from([1.0, 20.0])),
        "alibi_slopes": lambda: target.slopes(or_one(batch), heads),
        "mask": lambda: target.keep(or_one(batch), or_one(heads), or_one(tokens), length()),
        "key_bias": lambda: target.randn(or_one(batch), or_one(heads), 1, length(), dtype=build.dtype),
    }
    features = {feature: makers[feature]() for feature in build.features}
    if sink_dtype := data.draw(st.sampled_from([None, None, BF16, FP16, FP32])):  # any build takes sinks
        features["sinks"] = target.sinks(heads, data.draw(st.sampled_from([2, 30, 300])), sink_dtype)
    return features


@examples
@given(
    data=st.data(),
    seed=seeds,
    build=st.sampled_from(PLAIN_BUILDS + MASKED_BUILDS),
    batch=st.integers(1, 3),
    heads=head_counts,
    tokens=token_counts,
    keys=key_counts.filter(bool),
    band=bands,
)
def test_any_batched_call_is_accurate(target, data, seed, build, batch, heads, tokens, keys, band):
    torch.manual_seed(seed)
    shape = shape_of(build, heads)
    features = draw_features(data, target, build, batch, shape["heads"], tokens, keys)
    check_attend(target, *target.qkv(tokens, keys, batch=batch, **shape), **band, **features)


@examples
@given(
    data=st.data(),
    seed=seeds,
    build=st.sampled_from(PLAIN_BUILDS + PACKED_BUILDS),
    heads=head_counts,
    lengths=st.lists(st.tuples(st.just(0) | token_counts, key_counts), min_size=1, max_size=6).filter(
        lambda lengths: all(map(sum, zip(*lengths, strict=True)))
    ),
    band=bands,
)
def test_any_packed_call_is_accurate(target, data, seed, build, heads, lengths, band):
    torch.manual_seed(seed)
    shape = shape_of(build, heads)
    q_lengths, k_lengths = zip(*lengths, strict=True)
    q, k, v = target.qkv(sum(q_lengths), sum(k_lengths), batch=1, **shape)
    features = draw_features(data, target, build, len(lengths), shape["heads"], None, None)
    check_packed(target, q[0], k[0], v[0], q_lengths, k_lengths, **band, **features)


@settings(examples, max_examples=examples.max_examples // 2)
@given(
    data=st.data(),
    seed=seeds,
    build=st.sampled_from(PLAIN_BUILDS + MASKED_BUILDS),
    heads=head_counts,
    lengths=st.lists(key_counts, min_size=1, max_size=4),
    calls=st.lists(
        st.tuples(st.sampled_from(["append", "append", "read", "rewind"]), token_counts), min_size=1, max_size=5
    ),
    rotary=st.none() | st.tuples(st.integers(1, 28), st.booleans()),
    band=bands,
)
def test_any_sequence_of_calls_keeps_the_cache_right(target, data, seed, build, heads, lengths, calls, rotary, band):
    torch.manual_seed(seed)
    shape, batch = shape_of(build, heads), len(lengths)
    capacity = max(lengths) + sum(tokens for _, tokens in calls)
    caches = target.caches(lengths, capacity, kv_heads=shape["kv_heads"], size=build.size, dtype=build.dtype)
    rotation = rotary and target.rotation(2 * rotary[0], interleaved=rotary[1])

    for action, tokens in calls:
        if action == "rewind":  # as after rejected draft tokens, whose keys stay behind in the cache
            lengths = [data.draw(st.integers(0, length)) for length in lengths]
        q, k, v = target.qkv(tokens, tokens, batch=batch, **shape)
        if action == "read":
            k = v = None
        features = draw_features(data, target, build, batch, shape["heads"], tokens, capacity)
        check_cached(target, q, *caches, k, v, lengths, rotation, **band, **features)
        if k is not None:
            lengths = [length + tokens for length in lengths]
