"""Latent attention against plain attention to the expanded keys and values, in float64."""

import pytest
import torch

from ds_ops import ops
from ds_ops.ops import latent
from tests.ops.harness import FP16, FP32, once_on_each_device, same_bits
from tests.ops.latent import ROPES, LatentCall
from tests.ops.scores import LONG, make_peaks

pytestmark = once_on_each_device
DEEPSEEK, GLM = {"heads": 16, "sizes": (128, 128, 512, 64)}, {"heads": 20, "sizes": (192, 256, 512, 64)}
each_shape = pytest.mark.parametrize("shape", [DEEPSEEK, GLM, {"heads": 3}], ids=["deepseek", "glm", "three heads"])
# Up to 256 tokens in all are folded by a kernel of ours, more by cuBLAS, and a prompt's keys are expanded.
each_path = pytest.mark.parametrize("tokens", [1, 5, 70], ids=["few", "many", "prompt"])


@each_shape
@pytest.mark.parametrize(
    ("tokens", "lengths"),
    [
        (1, [300]),
        (1, [0, 31, 32, 33, 63, 64, 1, 200]),
        (1, [40] * 9),
        (3, [0, 150]),
        (8, [90]),
        (16, [0, 17, 250]),
        (16, [5, 40] * 5),
        (16, [33] * 17),
        (19, [0, 45]),  # long chains of drafts
        (64, [7, 100]),
        (1, [450] * 42),
        (1, [290] * 60),
    ],
    ids=str,
)
def test_a_step_is_accurate_for_uneven_lengths(target, shape, tokens, lengths):
    LatentCall(target, tokens, lengths, **shape).check()


@each_shape
@pytest.mark.parametrize(("tokens", "length"), [(1, 70), (16, 0), (17, 0), (150, 0), (40, 100)])
def test_caches_that_are_exactly_long_enough_need_no_lengths(target, shape, tokens, length):
    LatentCall(target, tokens, [length] * 2, is_exact=True, **shape).check()


@each_path
@pytest.mark.parametrize("rope", ROPES)
def test_each_form_of_rope_turns_the_queries_and_the_stored_key(target, tokens, rope):
    LatentCall(target, tokens, [50, 50], heads=7, rope=rope, is_exact=True).check()


@each_path
def test_float16_is_accurate(target, tokens):
    LatentCall(target, tokens, [200, 200], dtype=FP16, is_exact=True).check()


@pytest.mark.parametrize("sizes", [(16, 16, 512, 64), (80, 48, 512, 64), (256, 16, 512, 64)], ids=str)
def test_the_fold_takes_any_multiple_of_16_channels(target, sizes):
    LatentCall(target, 2, [40, 9], heads=5, sizes=sizes).check()


@each_path
def test_nan_in_hidden_padding_does_not_leak(target, tokens):
    call = LatentCall(target, tokens, [130] * 3, heads=3, is_exact=True)
    keep = torch.ones(3, 130 + tokens, dtype=torch.bool, device=target.device)
    keep[0, :97], keep[1, :130] = False, target.keep(130)
    for cache in call.old:
        cache[:, 0][~keep] = torch.nan
    call.check(keep[:, None, None])


def test_the_padding_of_a_prompt_sees_no_key_and_gives_zeros(target):
    keep = torch.arange(70, device=target.device) >= target.ints([[0], [33]])
    LatentCall(target, 70, [0, 0], heads=3, is_exact=True).check(keep[:, None, None])


def test_a_prompts_heads_are_expanded_a_few_at_a_time(target, monkeypatch):
    monkeypatch.setattr(latent, "_EXPANDED_BYTES", 3 * 2 * 60 * 192 * 2)  # three heads' keys and values
    LatentCall(target, 40, [20], heads=7, is_exact=True).check()


@pytest.mark.parametrize("block_size", [5, 16, 64])
@pytest.mark.parametrize(("tokens", "lengths"), [(1, [0, 15, 16, 64, 333]), (6, [60, 0, 127])], ids=str)
def test_shuffled_pages_are_read_and_written_where_the_table_says(target, block_size, tokens, lengths):
    LatentCall(target, tokens, lengths, block_size, **GLM).check()


@pytest.mark.parametrize("block_size", [None, 16], ids=["contiguous", "paged"])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_dummy_row_gives_nan_and_stores_nothing(target, block_size, tokens):
    LatentCall(target, tokens, [-1, 70, -1, 0], block_size).check()


@pytest.mark.parametrize(
    ("counts", "lengths", "spare", "long"),
    [
        ([1], [0], 0, []),
        ([1, 0, 3, 1], [40, 9, 0, -1], 2, []),
        ([0, 1, 40, 0, 17, 2, 5, 0], [3, 200, 0, 0, 70, -1, 31, 8], 3, []),
        ([70], [0], 0, [0]),
        ([1, 2, 70, 1, 0, 20], [100, 0, 45, -1, 5, 9], 4, [2]),
        ([65, 0, 64, 1, 80], [0, 7, 130, 20, 16], 0, [0, 2, 4]),
        ([1, 64], [20, 16], 3, [1]),
    ],
    ids=["one token", "few", "many", "a long chunk alone", "one among steps", "long chunks side by side", "then spare"],
)
@pytest.mark.parametrize("shape", [DEEPSEEK, GLM], ids=["deepseek", "glm"])
def test_any_ragged_batch_is_accurate_and_spare_tokens_are_nan(target, counts, lengths, spare, long, shape):
    LatentCall(target, counts, lengths, 16, spare=spare, rope="split pairs", **shape).check(long=long)


def test_more_steps_than_a_block_has_threads_are_accurate(target):
    counts = [1, 30, 2, 0, 1] * (20 if target.prefill else 2)
    LatentCall(target, counts, [7 * number % 90 for number in range(len(counts))], 16, heads=3).check()


def test_a_batch_of_more_sequences_than_the_gpu_has_multiprocessors_is_accurate(target):
    LatentCall(target, 1, torch.randint(100, (150 if target.prefill else 10,)).tolist(), 16).check()


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("keys", [700, LONG], ids=["one round", "two rounds"])
def test_a_few_keys_that_hold_the_weight_survive_the_merge_of_many_splits(target, tokens, keys):
    call = LatentCall(target, tokens, [keys, 40], heads=20 if target.prefill else 3)
    make_peaks(call.old[1], keys)
    call.check()


@pytest.mark.parametrize("block_size", [None, 256], ids=["contiguous", "paged"])
def test_100_000_keys_are_accurate(target, block_size):
    LatentCall(target, 2, [100_000 if target.prefill else 2000], block_size, heads=4).check()


@each_path
def test_the_same_call_gives_the_same_bits(target, tokens):
    call = LatentCall(target, tokens, [1500, 1500], heads=3, is_exact=True)
    first, *others = (call.attend(call.arguments()) for _ in range(3))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize(("tokens", "block_size"), [(1, None), (5, 16), ([1, 20], 16)], ids=str)
def test_a_graph_follows_new_lengths_and_tokens(target, tokens, block_size):
    if not target.prefill:
        pytest.skip("the fallback waits for the device")
    call = LatentCall(target, tokens, [300, 300], block_size)
    arguments = operands, *_ = call.arguments()
    call.attend(arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call.attend(arguments)
    written = operands.q._base, operands.k_cache, operands.v_cache
    for lengths in ([300, 64], [0, -1]):
        operands.cache_lengths.copy_(target.ints(lengths))
        before = written[0].normal_().clone(), written[1].clone(), written[2].clone()
        expected = [each.clone() for each in (call.attend(arguments), *written)]
        for each, old in zip(written, before, strict=True):
            each.copy_(old)
        graph.replay()
        assert not out[0, 0].isnan().any()
        torch.testing.assert_close([out, *written], expected, rtol=0, atol=0, equal_nan=True)


def test_a_step_finds_caches_that_have_moved(target):
    if not target.prefill:
        pytest.skip("only the kernels read a place")
    call = LatentCall(target, 2, [100, 7])
    arguments = operands, *rest = call.arguments()
    place = torch.tensor([ops.place_of(cache) for cache in operands[1:3]], device=target.device)
    latents, rotary_keys = (torch.full_like(cache, torch.nan) for cache in operands[1:3])
    out = call.attend((operands._replace(k_cache=latents, v_cache=rotary_keys, place=place), *rest))
    call.assert_right(out, arguments)


@pytest.mark.parametrize(("tokens", "block_size"), [(3, None), ([1, 9], 16)], ids=str)
@pytest.mark.parametrize(
    ("shape", "cause"), [({"dtype": FP32}, "half precision"), ({"sizes": (24, 40, 32, 8)}, "latents of 512")]
)
def test_what_no_kernel_takes_is_named_and_accurate(target, tokens, block_size, shape, cause):
    call = LatentCall(target, tokens, [40, 0], block_size, heads=3, rope="split pairs", **shape)
    assert cause in ops.latent_obstacle(call.latent, call.plain + call.widths[2], call.widths[2])
    call.check()
