"""Sequences laid end to end, with `cu_seqlens`."""

import pytest
import torch

import ds_ops
from tests.ops.harness import BF16, FP16, FP32, check_packed, same_bits

LENGTHS = {
    "one": ([200], [200]),
    "mixed": ([1, 130, 17, 256, 64], [1, 130, 17, 256, 64]),
    "more keys": ([1, 70, 200], [300, 71, 450]),
    "fewer keys": ([40, 150, 9], [3, 20, 9]),
    "empty ones": ([0, 0, 50, 0, 20, 140, 0], [0, 30, 50, 0, 0, 150, 10]),
    "few tokens": ([1, 2, 1], [90, 2, 7]),
    "many": ([3, 0, 9, 1] * 50, [5, 1, 9, 40] * 50),
}


def packed(target, q_lengths, k_lengths, **shape):
    return [x[0] for x in target.qkv(sum(q_lengths), sum(k_lengths), batch=1, **shape)]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_each_sequence_attends_to_itself(target, dtype, causal, lengths):
    check_packed(target, *packed(target, *lengths, dtype=dtype), *lengths, causal=causal)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 72), (FP16, 128), (BF16, 256)], ids=str)
def test_other_head_sizes_pack_too(target, dtype, size):
    lengths = LENGTHS["more keys"]
    check_packed(target, *packed(target, *lengths, heads=10, size=size, dtype=dtype), *lengths, causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("option", ["window", "softcap", "shared slopes", "own slopes"])
def test_options_count_positions_within_each_sequence(target, causal, option):
    options = {
        "window": {"window": 33},
        "softcap": {"softcap": 2.0},
        "shared slopes": {"alibi_slopes": target.slopes(1, 4)},
        "own slopes": {"alibi_slopes": target.slopes(3, 4)},
    }[option]
    lengths = LENGTHS["more keys"]
    check_packed(target, *packed(target, *lengths), *lengths, causal=causal, **options)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_one_sequence_leaves_its_neighbours_alone(target, dtype, causal):
    lengths = [70, 30, 150]
    q, k, v = packed(target, lengths, lengths, dtype=dtype)
    clean = check_packed(target, q, k, v, lengths, lengths, causal=causal)
    q[70:100] = k[70:100] = v[70:100] = torch.nan
    bounds = target.ints([0, 70, 100, 250])
    context = ds_ops.attention(q, k, v, causal=causal, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    assert torch.equal(context[:70], clean[:70])
    assert torch.equal(context[100:], clean[100:])


def test_bounds_may_be_strided_or_on_the_cpu(target):
    lengths = [70, 30, 150]
    q, k, v = packed(target, lengths, lengths)
    expected = check_packed(target, q, k, v, lengths, lengths)
    strided = target.ints([0, -1, 70, -1, 100, -1, 250])[::2]
    for bounds in (strided, strided.cpu()):
        assert same_bits(ds_ops.attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds), expected)


def test_no_keys_at_all_give_zeros(target):
    q, k, v = packed(target, [20, 30], [0, 0])
    context = ds_ops.attention(q, k, v, cu_seqlens_q=target.ints([0, 20, 50]), cu_seqlens_k=target.ints([0, 0, 0]))
    assert torch.equal(context, torch.zeros_like(q))


def test_no_sequences_give_an_empty_result(target):
    q, k, v = packed(target, [], [])
    assert ds_ops.attention(q, k, v, cu_seqlens_q=target.ints([0]), cu_seqlens_k=target.ints([0])).shape == q.shape


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    ("q_bounds", "k_bounds", "spoilt"),
    [
        ([0, 40, 80, 120, 160], [0, 40, 2**31 - 1, 120, 160], slice(40, 120)),
        ([0, 40, 80, 120, 160], [0, 40, -(2**31), 120, 160], slice(40, 120)),
        ([0, 40, 80, 120, 160], [0, 40, 80, 120, 161], slice(120, 160)),
        ([0, 40, 80, 120, 10**6], [0, 40, 80, 120, 160], slice(120, 160)),
        ([-7, 40, 80, 120, 160], [0, 40, 80, 120, 160], slice(0, 40)),
        ([0, 40, 80, 30, 10], [0, 40, 80, 120, 160], slice(80, 160)),
        ([0, 40, 80, 120, 120], [0, 40, 80, 120, 160], slice(120, 160)),
    ],
)
def test_a_bad_bound_raises_on_a_cpu_and_gives_its_sequences_nan_on_a_gpu(target, dtype, q_bounds, k_bounds, spoilt):
    lengths = [40] * 4
    q, k, v = packed(target, lengths, lengths, dtype=dtype)
    bounds = {"cu_seqlens_q": target.ints(q_bounds), "cu_seqlens_k": target.ints(k_bounds)}
    if target.device.type == "cpu":
        with pytest.raises(ValueError, match="cu_seqlens_"):
            ds_ops.attention(q, k, v, **bounds)
        return
    expected = check_packed(target, q, k, v, lengths, lengths)
    expected[spoilt] = torch.nan
    torch.testing.assert_close(ds_ops.attention(q, k, v, **bounds), expected, rtol=0, atol=0, equal_nan=True)


def test_lengths_in_place_of_their_running_sum_leave_no_row_unwritten(target):
    if target.device.type == "cpu":
        pytest.skip("the host sees these bounds, and refuses them")
    q, k, v = packed(target, [700, 300], [700, 300])
    check_packed(target, q, k, v, [700, 300], [700, 300])  # leaves finite numbers in the memory of the next result
    context = ds_ops.attention(
        q, k, v, cu_seqlens_q=target.ints([0, 700, 300]), cu_seqlens_k=target.ints([0, 700, 300])
    )
    assert context[:700].isfinite().all() and context[700:].isnan().all()
