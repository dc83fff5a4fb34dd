"""Bad input: the error names the argument and both numbers, nothing is written, and the next call works."""

import math

import pytest
import torch

import ds_ops
from ds_ops import ops
from ds_ops.options import Operands, Options, Rotation
from tests.ops.harness import BF16, FP32, frequencies, same_bits


def ones(*shape, dtype=BF16):
    """A stand-in that takes no memory, and that `on` makes anew on the device under test."""
    return torch.ones((), dtype=dtype).expand(shape)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def elsewhere(*shape, dtype=BF16):
    """On the CPU when the call is on a GPU, and on the meta device when it is on the CPU."""
    return torch.ones(shape, dtype=dtype, device="meta")


def on(device, value):
    if not torch.is_tensor(value):
        return value
    if value.is_meta:
        return value if device.type == "cpu" else torch.ones_like(value, device="cpu")
    if not any(value.stride()):
        return torch.ones((), dtype=value.dtype, device=device).expand(value.shape)
    return value.to(device)


def assert_refused(device, function, good, changes, error, message):
    good = {name: on(device, value) for name, value in good.items()}
    caches = {name: value for name, value in good.items() if name.endswith("_cache")}
    before = {name: cache.clone() for name, cache in caches.items()}
    with pytest.raises(error, match=message):
        function(**{**good, **{name: on(device, value) for name, value in changes.items()}})
    assert all(same_bits(caches[name], before[name]) for name in caches)
    assert function(**good).isfinite().all()


def randn(*shape):
    return torch.randn(shape, dtype=BF16)


def cases(*rows):
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=[row[2] for row in rows])


SHARED = [
    ({"q": None}, TypeError, "q must be a tensor, not NoneType"),
    ({"q": ones(3, 4, 64)}, ValueError, r"q must have 4 dimensions.*not 3: \[3, 4, 64\]"),
    ({"q": ones(2, 3, 4, 64, dtype=torch.float64)}, TypeError, "q must be .*float32, not torch.float64"),
    ({"q": ones(2, 3, 4, 64, dtype=FP32)}, TypeError, "is torch.bfloat16 and q is torch.float32"),
    ({"q": ones(5, 3, 4, 64)}, ValueError, "batch of 2 and q has a batch of 5"),
    ({"q": ones(2, 3, 4, 32)}, ValueError, "head size of 64 and q has a head size of 32"),
    ({"q": ones(2, 3, 4, 0)}, ValueError, "q has a head size of 0"),
    ({"q": ones(2, 3, 5, 64)}, ValueError, "q has 5 heads.* 2 KV heads"),
    ({"q": ones(2, 3, 1, 64)}, ValueError, "q has 1 heads.* 2 KV heads"),
    ({"q": ones(2, 2**30, 4, 64)}, ValueError, "q spans 1073741824 tokens.*1073741823"),
    ({"q": ones(2, 2**27, 4, 64)}, ValueError, "q has .* 1073741824 rows.*1073741823"),
    ({"k": ones(2, 3, 2, 64, dtype=FP32)}, TypeError, "k is torch.float32 and q is torch.bfloat16"),
    ({"v": ones(2, 3, 2, 64, dtype=FP32)}, TypeError, "v is torch.float32 and q is torch.bfloat16"),
    ({"v": ones(2, 3, 2, 32)}, ValueError, r"v must have k's shape.*64\], not \[2, 3, 2, 32\]"),
    ({"k": elsewhere(2, 3, 2, 64)}, ValueError, "k is on (meta|cpu), and the call runs on c"),
    ({"v": elsewhere(2, 3, 2, 64)}, ValueError, "v is on (meta|cpu), and the call runs on c"),
    ({"k": [1.0]}, TypeError, "k must be a tensor, not list"),
    *(
        ({"scale": bad}, ValueError, f"scale must be above 0.*not {bad}")
        for bad in (0, -1.0, math.nan, math.inf, 1e-60)
    ),
    *(({"softcap": bad}, ValueError, f"softcap must be above 0.*not {bad}") for bad in (0.0, -3, math.nan, math.inf)),
    ({"softcap": 3e38}, ValueError, r"softcap must be above 0, from 1e-18 to 1e\+18, not 3e\+38"),
    ({"scale": torch.ones(1)}, TypeError, "scale must be a Python number, not Tensor"),
    ({"causal": None}, TypeError, "causal must be True or False, not None"),
    *(({"window": bad}, ValueError, f"window must be at least 1.*not {bad}") for bad in (0, -1)),
    *(({"window": bad}, TypeError, "window must be an int or None") for bad in (4.0, True, (4, 0), math.inf)),
    ({"alibi_slopes": ones(3, dtype=FP32)}, ValueError, r"alibi_slopes.*\[2 or 1, 4\], not \[1, 3\]"),
    ({"alibi_slopes": ones(3, 4, dtype=FP32)}, ValueError, r"alibi_slopes.*\[2 or 1, 4\], not \[3, 4\]"),
    ({"alibi_slopes": ones(4, dtype=torch.int64)}, TypeError, "alibi_slopes.*float32, not torch.int64"),
    ({"alibi_slopes": elsewhere(4, dtype=FP32)}, ValueError, "alibi_slopes is on"),
    ({"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes must be a tensor"),
    ({"sinks": ones(2)}, ValueError, r"sinks must be \[H\] = \[4\].*not \[2\]"),
    ({"sinks": ones(1, 4)}, ValueError, r"sinks must be \[H\] = \[4\].*not \[1, 4\]"),
    ({"sinks": ones(4, dtype=torch.float64)}, TypeError, "sinks must be .*float32, not torch.float64"),
    ({"sinks": elsewhere(4)}, ValueError, "sinks is on"),
    ({"sinks": [1.0] * 4}, TypeError, "sinks must be a tensor"),
    ({"mask": ones(3, 9)}, ValueError, r"mask must broadcast.*\[2, 4, 3, T\], not \[3, 1, 1, 9\]"),
    ({"mask": ones(2, 2, 3, 9)}, ValueError, r"mask must broadcast.*not \[2, 2, 3, 9\]"),
    ({"mask": ones(2, 1, 9, 9)}, ValueError, r"mask must broadcast.*not \[2, 1, 9, 9\]"),
    ({"mask": ones(1, 2, 4, 3, 9)}, ValueError, "mask must have at most 4 dimensions.*not 5"),
    ({"mask": ones(2, 10)}, ValueError, "mask covers 10 keys.* 9"),
    ({"mask": ones(2, 9, dtype=torch.complex64)}, TypeError, "mask must be.*not torch.complex64"),
    ({"mask": elsewhere(2, 9)}, ValueError, "mask is on"),
]


@cases(
    *SHARED,
    ({"k": ones(9, 2, 64)}, ValueError, "k must have 4 dimensions.*not 3"),
    ({"k": ones(2, 9, 0, 64), "v": ones(2, 9, 0, 64)}, ValueError, "4 heads.* 0 KV heads"),
    ({"k": ones(2, 2**30, 2, 64), "v": ones(2, 2**30, 2, 64)}, ValueError, "k spans 1073741824 tokens"),
    ({"mask": ones(2, 8)}, ValueError, "mask covers 8 keys, and k has 9"),
)
def test_attention_refuses(device, changes, error, message):
    good = {"q": randn(2, 3, 4, 64), "k": randn(2, 9, 2, 64), "v": randn(2, 9, 2, 64)}
    assert_refused(device, ds_ops.attention, good, changes, error, message)


@cases(
    ({"cu_seqlens_q": None}, ValueError, "cu_seqlens_q is missing"),
    ({"cu_seqlens_k": None}, ValueError, "cu_seqlens_k is missing"),
    ({"cu_seqlens_k": [0, 4, 9]}, TypeError, "cu_seqlens_k must be a tensor, not list"),
    ({"q": ones(1, 5, 4, 64)}, ValueError, r"q must have 3 dimensions, \[total, H, D\], not 4"),
    ({"k": ones(1, 9, 2, 64)}, ValueError, r"k must have 3 dimensions, \[total, Hkv, D\], not 4"),
    ({"q": ones(5, 3, 64)}, ValueError, "q has 3 heads.* 2 KV heads"),
    ({"mask": ones(2, 9)}, ValueError, "mask cannot be given with cu_seqlens"),
    ({"cu_seqlens_q": ints(0, 2, 5).long()}, TypeError, "cu_seqlens_q must be torch.int32, not torch.int64"),
    ({"cu_seqlens_q": ints(0, 5)}, ValueError, "cu_seqlens_q has 2 entries and cu_seqlens_k has 3"),
    ({"cu_seqlens_q": ints(0, 2, 5)[None]}, ValueError, r"cu_seqlens_q must be \[B \+ 1\].*not \[1, 3\]"),
    ({"cu_seqlens_q": ints(0), "cu_seqlens_k": ints(0)}, ValueError, r"cu_seqlens_q must be \[B \+ 1\].*not \[1\]"),
    ({"alibi_slopes": ones(3, 4, dtype=FP32)}, ValueError, r"alibi_slopes.*\[2 or 1, 4\], not \[3, 4\]"),
)
def test_packed_attention_refuses(device, changes, error, message):
    good = {"q": randn(5, 4, 64), "k": randn(9, 2, 64), "v": randn(9, 2, 64)}
    good |= {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 4, 9)}
    assert_refused(device, ds_ops.attention, good, changes, error, message)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (ints(1, 4, 9), "cu_seqlens_k must start at 0, not 1"),
        (ints(0, 10, 9), "cu_seqlens_k falls from 10 to 9"),
        (ints(0, 4, 8), "cu_seqlens_k must end at the total of 9 tokens, not 8"),
    ],
)
def test_bounds_on_the_cpu_are_checked_whatever_the_device(device, bounds, message):
    q, k = randn(5, 4, 64).to(device), randn(9, 2, 64).to(device)
    with pytest.raises(ValueError, match=message):
        ds_ops.attention(q, k, k, cu_seqlens_q=ints(0, 2, 5), cu_seqlens_k=bounds)


def good_cached_call():
    tensors = {"q": randn(2, 3, 4, 64), "k": randn(2, 3, 2, 64), "v": randn(2, 3, 2, 64)}
    return {**tensors, "k_cache": randn(2, 2, 9, 64), "v_cache": randn(2, 2, 9, 64), "cache_lengths": ints(6, 0)}


ROTARY = ds_ops.Rotary(frequencies(64))


@cases(
    *SHARED,
    ({"k": None}, ValueError, "k is missing"),
    ({"v": None}, ValueError, "v is missing"),
    ({"k": ones(2, 4, 2, 64), "v": ones(2, 4, 2, 64)}, ValueError, r"k must be.*\[2, 3, 2, 64\].*not \[2, 4, 2, 64\]"),
    ({"k": ones(2, 3, 4, 64), "v": ones(2, 3, 4, 64)}, ValueError, r"k must be.*\[2, 3, 2, 64\].*not \[2, 3, 4, 64\]"),
    ({"k_cache": ones(2, 9, 64)}, ValueError, "k_cache must have 4 dimensions.*not 3"),
    ({"v_cache": ones(2, 2, 8, 64)}, ValueError, r"v_cache must have k_cache's shape, \[2, 2, 9, 64\], not \[2, 2, 8"),
    ({"v_cache": ones(2, 2, 9, 64, dtype=FP32)}, TypeError, "v_cache is torch.float32 and q is torch.bfloat16"),
    ({"k_cache": elsewhere(2, 2, 9, 64)}, ValueError, "k_cache is on"),
    ({"v_cache": elsewhere(2, 2, 9, 64)}, ValueError, "v_cache is on"),
    ({"k_cache": ones(2, 2, 9, 64)}, ValueError, "k_cache is written, but overlaps itself"),
    ({"v_cache": ones(2, 2, 9, 64)}, ValueError, "v_cache is written, but overlaps itself"),
    ({"k_cache": randn(2, 2, 2, 64), "v_cache": randn(2, 2, 2, 64)}, ValueError, "k_cache holds 2 tokens.* needs 3"),
    ({"k_cache": ones(2, 2, 2**30, 64), "v_cache": ones(2, 2, 2**30, 64)}, ValueError, "k_cache spans 1073741824"),
    ({"cache_lengths": None}, TypeError, "cache_lengths must be a tensor, not NoneType"),
    ({"cache_lengths": 6}, TypeError, "cache_lengths must be a tensor, not int"),
    ({"cache_lengths": ints(6, 0).long()}, TypeError, "cache_lengths must be torch.int32, not torch.int64"),
    ({"cache_lengths": ints(6)}, ValueError, r"cache_lengths must be \[B\] = \[2\], not \[1\]"),
    ({"cache_lengths": elsewhere(2, dtype=torch.int32)}, ValueError, "cache_lengths is on"),
    ({"rotary": frequencies(64)}, TypeError, "rotary must be a ds_ops.Rotary, not Tensor"),
    ({"rotary": ds_ops.Rotary(frequencies(66))}, ValueError, "rotary turns 66 channels, and the head size is 64"),
    ({"position_ids": ints(0, 1, 2)[None]}, ValueError, "position_ids.*give rotary too"),
    ({"rotary": ROTARY, "position_ids": ints(0, 1, 2)}, ValueError, r"position_ids.*\[2 or 1, 3\], not \[3\]"),
    ({"rotary": ROTARY, "position_ids": ints(0, 1)[:, None]}, ValueError, r"position_ids.*not \[2, 1\]"),
    ({"rotary": ROTARY, "position_ids": ones(2, 3, dtype=FP32)}, TypeError, "position_ids.*int64, not torch.float32"),
    ({"rotary": ROTARY, "position_ids": elsewhere(2, 3, dtype=torch.int64)}, ValueError, "position_ids is on"),
)
def test_attention_with_cache_refuses(device, changes, error, message):
    assert_refused(device, ds_ops.attention_with_cache, good_cached_call(), changes, error, message)


@cases(
    ({"cache_lengths": ints(6, 7)}, ValueError, r"k_cache holds 9 tokens.*cache_lengths\[1\] needs 10"),
    ({"cache_lengths": ints(10, 0), "k": None, "v": None}, ValueError, r"holds 9 tokens.*cache_lengths\[0\] needs 10"),
    ({"cache_lengths": ints(6, -1)}, ValueError, r"cache_lengths\[1\] is -1"),
)
def test_lengths_on_the_cpu_are_checked(changes, error, message):
    assert_refused(torch.device("cpu"), ds_ops.attention_with_cache, good_cached_call(), changes, error, message)


def test_caches_that_share_memory_are_not_written(device):
    call = {name: tensor.to(device) for name, tensor in good_cached_call().items()}
    with pytest.raises(ValueError, match="k_cache and v_cache are the same memory"):
        ds_ops.attention_with_cache(**{**call, "v_cache": call["k_cache"]})
    for strides in ((0, 576, 64, 1), (1152, 512, 64, 1), (1152, 576, 32, 1)):
        with pytest.raises(ValueError, match="k_cache is written, but overlaps itself"):
            ds_ops.attention_with_cache(**{**call, "k_cache": call["k_cache"].as_strided((2, 2, 9, 64), strides)})


@cases(
    ({"inv_freq": frequencies(64).bfloat16()}, TypeError, "inv_freq must be torch.float32, not torch.bfloat16"),
    ({"inv_freq": elsewhere(32, dtype=FP32)}, ValueError, "inv_freq is on"),
    ({"inv_freq": ones(32, dtype=FP32)}, ValueError, "inv_freq must be a contiguous vector"),
    ({"rotary_scale": math.inf}, ValueError, "rotary's scale must be finite, .* not inf"),
    ({"key_bias": ones(2, 4, 3, 9)}, ValueError, r"key_bias must broadcast.*\[2, 4, 1, T\], not \[2, 4, 3, 9\]"),
    ({"key_bias": ones(2, 4, 1, 9, dtype=torch.bool)}, TypeError, "key_bias must be.*not torch.bool"),
    ({"key_bias": elsewhere(2, 4, 1, 9)}, ValueError, "key_bias is on"),
    ({"key_bias": ones(2, 4, 1, 2**30)}, ValueError, "key_bias spans 1073741824 tokens"),
)
def test_the_internal_op_checks_what_only_it_takes(device, changes, error, message):
    def attend(inv_freq, rotary_scale=1.0, key_bias=None, **tensors):
        rotation, options = Rotation(inv_freq, scale=rotary_scale), Options(1.0, key_bias=key_bias)
        return ops.attend_cached(Operands(**tensors), rotation, options)

    assert_refused(device, attend, {**good_cached_call(), "inv_freq": frequencies(64)}, changes, error, message)


@cases(
    ({"scores": ones(4, 3, 9)}, ValueError, "scores must have 4 dimensions.*not 3"),
    ({"scores": ones(2, 4, 3, 9, dtype=torch.int64)}, TypeError, "scores must be.*not torch.int64"),
    ({"scores": ones(2, 4, 3, 2**30)}, ValueError, "scores spans 1073741824 tokens"),
    ({"mask": ones(2, 3, 3, 9)}, ValueError, r"mask must broadcast.*\[2, 4, 3, T\], not \[2, 3, 3, 9\]"),
)
def test_softmax_refuses(device, changes, error, message):
    def softmax(scores, mask=None):
        return ops.softmax(scores, Options(1.0, mask=mask))

    assert_refused(device, softmax, {"scores": randn(2, 4, 3, 9)}, changes, error, message)
