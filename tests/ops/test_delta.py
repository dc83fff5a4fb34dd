"""Gated delta nets against the recurrence in float64."""

import pytest
import torch

from ds_ops import ops
from ds_ops.mixer_options import DeltaStates
from tests.ops.delta import FAST_DECAYS, MIXED_DECAYS, SLOW_DECAYS, DeltaLayer, chunk_by_chunk, token_by_token
from tests.ops.harness import BF16, FP16, FP32, once_on_each_device, same_bits

pytestmark = once_on_each_device
both_kernels = pytest.mark.parametrize("tokens", [3, 70], ids=["step", "chunks"])


def test_the_oracles_two_forms_agree(target):
    layer = DeltaLayer(target, 1)
    call = layer.projection(150), layer.states.matrices[0], layer.inputs[0], torch.float64
    forms = (layer.expected(*call, rule) for rule in (chunk_by_chunk, token_by_token))
    torch.testing.assert_close(*forms, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 15, 16, 17, 63, 64, 65, 128, 200])
@pytest.mark.parametrize("length", [0, 9], ids=["new", "carried"])
def test_any_number_of_tokens_is_accurate(target, tokens, length):
    layer = DeltaLayer(target, 3)
    layer.check(layer.projection(2, tokens), layer.runs(length))


@both_kernels
@pytest.mark.parametrize("heads", [(4, 4), (2, 4), (4, 12), (1, 4)], ids=str)
@pytest.mark.parametrize("by_key_head", [False, True])
def test_each_value_head_finds_its_channels_in_either_layout(target, tokens, heads, by_key_head):
    layer = DeltaLayer(target, 2, heads, by_key_head=by_key_head)
    layer.check(layer.projection(2, tokens), layer.runs([5, 0]))


@pytest.mark.parametrize("tokens", [1, 16, 150])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_the_other_dtypes_are_accurate(target, tokens, dtype):
    layer = DeltaLayer(target, 2, dtype=dtype)
    layer.check(layer.projection(2, tokens), layer.runs([5, 0]))


@pytest.mark.parametrize("tokens", [16, 200])
@pytest.mark.parametrize("decays", [SLOW_DECAYS, FAST_DECAYS], ids=["slow", "fast"])
@pytest.mark.parametrize("likeness", [0, 0.9, 1], ids=["unrelated keys", "alike keys", "one token repeated"])
def test_any_memory_and_any_likeness_of_keys_is_accurate(target, tokens, decays, likeness):
    layer = DeltaLayer(target, 2, decays=decays)
    layer.check(layer.projection(2, tokens, likeness=likeness), layer.runs([5, 0]))


@both_kernels
def test_gates_far_from_zero_do_not_overflow(target, tokens):
    layer = DeltaLayer(target, 2)
    projected = layer.projection(2, tokens)
    projected[:, ::3, -8:] = 120 * projected[:, ::3, -8:].sign()  # b and a: exp(120) is infinite in float32
    layer.check(projected, layer.runs(5))


@both_kernels
def test_tokens_of_zeros_give_zeros(target, tokens):
    """Left padding is passed as these, and their keys have no length to divide by."""
    layer = DeltaLayer(target, 1)
    projected = layer.projection(1, tokens)
    projected[:, : tokens // 2] = 0
    assert not layer.check(projected, layer.runs(0))[: tokens // 2].any()


def test_steps_and_chunks_go_on_from_each_others_states(target):
    layer, length = DeltaLayer(target, 2), 0
    for tokens in (2, 1, 70, 1, 17, 16, 3):
        layer.check(layer.projection(2, tokens), layer.runs(length))
        length += tokens


@both_kernels
def test_a_new_sequence_takes_nothing_from_its_source(target, tokens):
    layer = DeltaLayer(target, 4)
    layer.spoil(0), layer.spoil(2), layer.spoil(3)
    layer.check(layer.projection(3, tokens), layer.runs([0, 7, 0], slots=[[0, 1, 2], [0, 1, 3]]))


@both_kernels
def test_sequences_may_share_a_source_which_stays_as_it_was(target, tokens):
    layer = DeltaLayer(target, 7)
    layer.spoil(0), layer.spoil(6)
    layer.check(layer.projection(4, tokens), layer.runs([9, 9, 4, 1], slots=[[3, 3, 5, 1], [6, 0, 5, 2]]))


@both_kernels
def test_a_dummy_or_a_slot_that_does_not_exist_gives_nan_and_changes_nothing(target, tokens):
    layer = DeltaLayer(target, 6)
    slots = [[0, 1, -1, 6, 4, 5, 2**31 - 1], [0, 1, 2, 3, 6, -(2**31), 4]]
    layer.check(layer.projection(7, tokens), layer.runs([-1, 5, 5, 5, 5, 0, 0], slots=slots))


@both_kernels
def test_a_batch_of_dummies_alone_gives_nan(target, tokens):
    layer = DeltaLayer(target, 2)
    layer.check(layer.projection(2, tokens), layer.runs([-1, -1]))


@pytest.mark.parametrize(
    ("counts", "lengths", "spare"),
    [
        ([1], [4], 0),
        ([1, 0, 2, 3], [4, 9, 0, 1], 5),
        ([1] * 20, [3] * 20, 0),
        ([16, 17, 1, 64, 15, 65], [0, 3, 3, 0, 8, 8], 0),
        ([0, 130, 0, 18, 0], [5, 0, 0, 70, 9], 40),
        ([2, 70, 1, 30, 20], [-1, -1, 6, 6, 0], 1),
    ],
    ids=["one token", "few tokens", "no chunk", "either side of each limit", "no step", "dummies"],
)
def test_any_mix_of_steps_and_chunks_is_accurate_and_spare_tokens_are_nan(target, counts, lengths, spare):
    layer = DeltaLayer(target, len(counts))
    layer.check(layer.projection(1, sum(counts) + spare), layer.runs(lengths, counts))


def test_more_sequences_than_a_warp_has_lanes_are_accurate(target):
    """On a GPU their chunks also outnumber the blocks, so each block takes several."""
    counts = [1, 18, 0, 2, 66, 17, 1] * (10 if target.prefill else 5)
    layer, order = DeltaLayer(target, 2 * len(counts), (4, 12) if target.prefill else (2, 4)), len(counts)
    sources, others = torch.randperm(2 * order).view(2, -1).tolist()
    slots = [sources, [(sources if number % 2 else others)[number] for number in range(order)]]
    layer.check(
        layer.projection(1, sum(counts)), layer.runs([number % 5 - 1 for number in range(order)], counts, slots)
    )


def test_a_block_of_a_step_takes_more_heads_than_a_warp_has_lanes(target):
    """It looks up that many at a time. Most sequences bring nothing, so that few need a slot."""
    sequences, every = 2400, 160
    counts = [2 * (number % every == every - 1) for number in range(sequences)]
    slots = [number // every if count else -1 for number, count in enumerate(counts)]
    layer = DeltaLayer(target, sequences // every)
    layer.check(layer.projection(1, sum(counts)), layer.runs([3] * sequences, counts, [slots] * 2))


@pytest.mark.parametrize(("batch", "tokens"), [(64, 1), (1, 1100)])
def test_the_heads_of_a_real_model_are_accurate(target, batch, tokens):
    if not target.prefill:
        pytest.skip("it is about more blocks than a GPU holds")
    layer = DeltaLayer(target, batch, (16, 32))
    layer.check(layer.projection(batch, tokens), layer.runs(3))


@pytest.mark.parametrize("tokens", [6, 20])
def test_a_trial_changes_nothing_and_then_only_the_accepted_tokens_count(target, tokens):
    layer = DeltaLayer(target, 6)
    projected, lengths = layer.projection(6, tokens), [5, 5, 0, 5, -1, 5]
    layer.check(projected, layer.runs(lengths, is_trial=True))
    accepted = [0, 1, 3, tokens, 2, tokens + 1]
    for row, count in zip(projected, accepted, strict=True):
        row[count:] = torch.nan
    layer.check(projected, layer.runs(lengths, accepted=accepted))


@both_kernels
def test_the_same_call_gives_the_same_bits_and_nan_stays_in_its_sequence(target, tokens):
    layer = DeltaLayer(target, 3)
    projected, runs = layer.projection(3, tokens), layer.runs(5)

    def mixed():
        states = DeltaStates(*(each.clone() for each in layer.states))
        return layer.mix(projected, runs, states), *states

    first = mixed()
    assert all(all(map(same_bits, first, mixed())) for _ in range(3))
    projected[1] = torch.nan
    spoilt = mixed()
    assert all(each[1].isnan().all() for each in spoilt[:2])
    assert all(same_bits(a[::2], b[::2]) for a, b in zip(first, spoilt, strict=True))


def captured(target, layer, *call):
    if not target.prefill:
        pytest.skip("the fallback waits for the device")
    layer.mix(*call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.mix(*call)
    return lambda: (graph.replay(), out)[1]


def test_a_graph_follows_new_bounds_lengths_and_slots(target):
    layer = DeltaLayer(target, 5)
    projected, runs = layer.projection(1, 100), layer.runs([-1] * 3, [1, 1, 1], [[0, 1, 2]] * 2)
    replay = captured(target, layer, projected, runs)
    for call in (
        ([0, 4, 4], [80, 1, 19], [[0, 1, 2], [0, 1, 3]]),
        ([9, -1, 2], [1, 1, 2], [[4, 0, 3], [4, 0, 1]]),
        ([7, 7, 0], [0, 65, 16], [[2, 1, 0], [2, 3, 0]]),
    ):
        for held, fresh in zip((projected, *runs[:3]), (layer.projection(1, 100), *layer.runs(*call)[:3]), strict=True):
            held.copy_(fresh)
        layer.check(projected, runs, replay)


@both_kernels
def test_a_graph_follows_states_that_move(target, tokens):
    layer = DeltaLayer(target, 2)
    place = torch.tensor([each.data_ptr() for each in layer.states], device=target.device)
    projected, runs = layer.projection(2, tokens), layer.runs([-1, -1], place=place)
    replay = captured(target, layer, projected, runs)
    runs.lengths.fill_(5)
    for _ in range(2):
        left, layer.states = layer.states, DeltaStates(*(each.clone() for each in layer.states))
        place.copy_(torch.tensor([each.data_ptr() for each in layer.states]))
        for each in left:
            each.fill_(torch.nan)
        layer.check(projected, runs, replay)


@pytest.mark.parametrize(
    ("dtype", "decays"), [(BF16, MIXED_DECAYS), (BF16, SLOW_DECAYS), (FP16, SLOW_DECAYS)], ids=["mixed", "slow", "fp16"]
)
def test_errors_do_not_grow_over_100_000_tokens(target, dtype, decays):
    layer = DeltaLayer(target, 1, (1, 4), dtype=dtype, decays=decays)
    tokens = 100_000 if target.prefill else 1000
    pool = layer.projection(min(tokens, 4096))  # drawing them all would take longer than the rest
    layer.check(pool[torch.randint(len(pool), (1, tokens))], layer.runs(0))


@pytest.mark.parametrize(
    ("heads", "sizes"), [((2, 4), (16, 24, 4)), ((2, 4), (128, 128, 3)), ((1, 2), (128, 128, 4))], ids=str
)
@pytest.mark.parametrize("by_key_head", [False, True])
def test_a_shape_that_no_kernel_takes_is_named_and_accurate(target, heads, sizes, by_key_head):
    layer = DeltaLayer(target, 3, heads, sizes, by_key_head=by_key_head)
    assert "the kernels take" in ops.delta_obstacle(layer.net)
    layer.check(layer.projection(1, 75), layer.runs([0, 3, 3], [2, 70, 1]))
