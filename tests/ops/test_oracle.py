"""The oracle agrees with definitions that are not ours, and its tolerance catches small faults."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tests import oracle
from tests.ops.harness import BF16, FP16, FP32, Target, frequencies

CPU = Target(torch.device("cpu"), None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_attention_is_torchs_with_a_causal_mask_aligned_to_the_last_key():
    q, k, v = CPU.qkv(5, 12, dtype=torch.float64)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, attn_mask=causal_lower_right(5, 12), enable_gqa=True)
    torch.testing.assert_close(oracle.attention(q, k, v, causal=True), expected.transpose(1, 2))


def test_a_sink_is_one_more_key_whose_value_is_zeros():
    (q, k, v), sinks = CPU.qkv(5, 12, dtype=torch.float64), CPU.sinks(4, 12, torch.float64)
    longer = (torch.cat((x, torch.zeros_like(x[:, :1])), 1).transpose(1, 2) for x in (k, v))
    bias = torch.cat((sinks.new_zeros(4, 1, 12), sinks.view(4, 1, 1)), 2)
    expected = scaled_dot_product_attention(q.transpose(1, 2), *longer, attn_mask=bias, enable_gqa=True)
    torch.testing.assert_close(oracle.attention(q, k, v, sinks=sinks), expected.transpose(1, 2))


@pytest.mark.parametrize("keys", [20, 11_000])
@pytest.mark.parametrize("times", [0, 2])
def test_the_tolerance_catches_a_sink_that_does_not_count_once(keys, times):
    (q, k, v), sinks = CPU.qkv(1, keys), CPU.sinks(4, keys)
    faulty = oracle.attention(q.double(), k, v, sinks=sinks + torch.tensor(times).log()).to(BF16)
    with pytest.raises(AssertionError, match="too far from float64"):
        oracle.assert_accurate(faulty, lambda dtype: oracle.attention(q.to(dtype), k, v, sinks=sinks))


@pytest.mark.parametrize(
    ("causal", "seen"), [(True, [[0, 1, 1, 0], [0, 0, 1, 1]]), (False, [[0, 1, 1, 1], [0, 0, 1, 1]])]
)
def test_a_window_of_two_sees_the_neighbours(causal, seen):
    assert oracle.visible(2, 4, "cpu", causal=causal, window=2)[0, 0].tolist() == seen


def test_rotation_is_a_product_of_complex_numbers():
    x, positions = CPU.randn(2, 3, 4, 8, dtype=torch.float64), torch.tensor([[0, 5, 900]])
    turn = torch.exp(1j * (positions[..., None, None] * frequencies(8)).double())
    neighbours = torch.view_as_real(torch.view_as_complex(x.view(2, 3, 4, 4, 2)) * turn).flatten(3)
    torch.testing.assert_close(oracle.rotate(x, positions, frequencies(8), interleaved=True), neighbours)
    halves = torch.complex(*x.chunk(2, 3)) * turn
    torch.testing.assert_close(oracle.rotate(x, positions, frequencies(8)), torch.cat((halves.real, halves.imag), 3))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("fault", ["a lost key", "a gain", "one NaN"])
def test_the_tolerance_catches_a_small_fault(dtype, fault):
    q, k, v = CPU.qkv(20, 100, dtype=dtype)

    def reference(dtype):
        return oracle.attention(q.to(dtype), k, v)

    faulty = reference(torch.float64)
    oracle.assert_accurate(faulty.to(dtype), reference)
    if fault == "a lost key":
        faulty = oracle.attention(q.double(), k[:, 1:], v[:, 1:])
    elif fault == "a gain":
        faulty *= 1 + 8 * torch.finfo(dtype).eps
    else:
        faulty[1, 7, 2, 9] = torch.nan
    with pytest.raises(AssertionError, match=r"1 NaN(.|\n)*worst at \[1, 7, 2, 9\]" if fault == "one NaN" else "0 NaN"):
        oracle.assert_accurate(faulty.to(dtype), reference)
