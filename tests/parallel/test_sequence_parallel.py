"""Ulysses on two ranks, bare and as `SequenceParallelAttention`, against float64 attention over the whole sequence."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from deepspeed import comm
from deepspeed.sequence.layer import DistributedAttention

import ds_ops
from tests import oracle

BATCH, TOKENS, HEAD_SIZE = 2, 48, 64
EXAMPLE = Path(__file__).parents[2] / "examples" / "whisper_sequence_parallel.py"


def qkv(device, heads=4, kv_heads=2, tokens=TOKENS, keys=TOKENS, batch=BATCH):
    torch.manual_seed(0)
    shapes = (tokens, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, HEAD_SIZE).to(device, torch.bfloat16) for shape in shapes]


def options_of(names, device, heads, tokens=TOKENS, keys=TOKENS):
    every = {
        "causal": {"causal": True},
        "window": {"window": 7},
        "scale": {"scale": 0.2},
        "padding": {"mask": torch.arange(keys, device=device) < torch.tensor([[keys], [9]], device=device)},
        "head_mask": {"mask": (torch.rand(BATCH, heads, tokens, keys) > 0.3).to(device)},
        "3d_mask": {"mask": (torch.rand(heads, tokens, keys) > 0.3).to(device)},
        "shared_mask": {"mask": (torch.rand(BATCH, 1, tokens, keys) > 0.3).to(device)},
        "alibi": {"alibi_slopes": (2 ** -torch.arange(1.0, heads + 1)).to(device)},
        "batch_alibi": {"alibi_slopes": torch.rand(BATCH, heads).to(device)},
        "sinks": {"sinks": torch.linspace(2, 5, heads).to(device)},
    }
    return {key: value for name in names.split() for key, value in every[name].items()}


def calls(q, k, v, options=None, q_tokens=None, k_tokens=None):
    """Each rank's arguments. The tokens are halved unless their counts are given."""
    counts = q_tokens, k_tokens or q_tokens, k_tokens or q_tokens
    slices = [x.split(n, -3) if n else x.tensor_split(2, -3) for x, n in zip((q, k, v), counts, strict=True)]
    return [dict(zip("qkv", own, strict=True)) | (options or {}) for own in zip(*slices, strict=True)]


def bare(by_rank):
    options = by_rank[comm.get_rank()]
    ulysses = DistributedAttention(ds_ops.attention, comm.get_world_group(), gather_idx=1)
    return ulysses(options.pop("q"), options.pop("k"), options.pop("v"), batch_dim_idx=0, **options)


def wrapped(by_rank):
    return ds_ops.SequenceParallelAttention(comm.get_world_group())(**by_rank[comm.get_rank()])


def assert_whole(slices, q, k, v, options):
    if (mask := options.get("mask")) is not None:
        options = options | {"mask": {2: mask[:, None, None], 3: mask[None], 4: mask}[mask.dim()]}
    oracle.assert_accurate(torch.cat(slices, 1), lambda dtype: oracle.attention(q.to(dtype), k, v, **options))


with_head_counts = pytest.mark.parametrize("heads, kv_heads", [(4, 4), (8, 2), (3, 3), (6, 3)])


@with_head_counts
@pytest.mark.parametrize("names", ["scale", "causal", "causal window", "window", "padding", "causal shared_mask"])
def test_attention_is_the_local_attention_of_deepspeeds_ulysses(ranks, device, heads, kv_heads, names):
    tensors, options = qkv(device, heads, kv_heads), options_of(names, device, heads)
    assert_whole(ranks.run(bare, calls(*tensors, options)), *tensors, options)


@with_head_counts
@pytest.mark.parametrize("names", ["scale", "causal window padding", "alibi head_mask sinks", "batch_alibi 3d_mask"])
@pytest.mark.parametrize("tokens", [[24, 24], [17, 31]], ids=["equal", "unequal"])
def test_two_ranks_equal_one_with_options_for_the_whole_sequence(ranks, device, heads, kv_heads, names, tokens):
    tensors, options = qkv(device, heads, kv_heads), options_of(names, device, heads)
    slices = ranks.run(wrapped, calls(*tensors, options, tokens))
    assert [each.shape[1] for each in slices] == tokens
    assert_whole(slices, *tensors, options)


@pytest.mark.parametrize("q_tokens, k_tokens", [([5, 5], [30, 18]), ([0, 1], [24, 24]), ([48, 0], [0, 48])])
def test_queries_and_keys_are_sliced_apart_and_a_rank_may_hold_none(ranks, device, q_tokens, k_tokens):
    tensors = qkv(device, tokens=sum(q_tokens))
    options = options_of("causal shared_mask", device, 4, tokens=sum(q_tokens))
    assert_whole(ranks.run(wrapped, calls(*tensors, options, q_tokens, k_tokens)), *tensors, options)


def test_a_head_count_for_which_ulysses_sizes_a_buffer_wrongly_is_served(ranks, device):
    tensors = qkv(device, 35, 35, tokens=200, keys=200, batch=1)
    assert_whole(ranks.run(wrapped, calls(*tensors)), *tensors, {})


def test_packed_sequences_may_cross_from_one_rank_to_the_next(ranks, device):
    q, k, v = qkv(device, 6, 3, batch=1)
    lengths = torch.tensor([10, 30, 8])
    bounds = torch.tensor([0, 10, 40, 48], dtype=torch.int32)
    options = {"causal": True, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds.to(device)}
    slices = ranks.run(wrapped, calls(q[0], k[0], v[0], options, [25, 23]))
    owner = torch.repeat_interleave(lengths).to(device)
    assert_whole([each[None] for each in slices], q, k, v, {"causal": True, "mask": (owner[:, None] == owner)[None]})


@pytest.mark.parametrize("batch, tokens", [(0, TOKENS), (BATCH, 0)])
@pytest.mark.parametrize("kv_heads", [2, 3])
def test_an_empty_call_gives_an_empty_result(ranks, device, batch, tokens, kv_heads):
    for out in ranks.run(wrapped, calls(*qkv(device, 6, kv_heads, tokens, tokens, batch))):
        assert (out.shape, out.dtype, out.device) == ((batch, tokens // 2, 6, HEAD_SIZE), torch.bfloat16, device)


def in_inference_mode(by_rank):
    with torch.inference_mode():
        return ds_ops.SequenceParallelAttention()(**by_rank[comm.get_rank()])


def test_the_default_group_is_all_ranks_and_inference_mode_works(ranks, device):
    tensors = qkv(device)
    assert_whole(ranks.run(in_inference_mode, calls(*tensors)), *tensors, {})


def in_a_group_of_rank_1(q, k, v):
    return ds_ops.SequenceParallelAttention(comm.new_group([1]))(q, k, v)


def refusal_or_result(function, *arguments):
    try:
        return function(*arguments)
    except TypeError as error:
        return str(error)


def test_only_the_groups_own_ranks_take_part(ranks, device):
    tensors = qkv(device)
    refusal, out = ranks.run(refusal_or_result, in_a_group_of_rank_1, *tensors)
    assert "a ProcessGroup that this rank belongs to" in refusal
    assert_whole([out], *tensors, {})


def test_it_needs_deepspeeds_process_group(monkeypatch):
    monkeypatch.setattr(comm.comm, "cdb", None)
    with pytest.raises(RuntimeError, match=r"call deepspeed.init_distributed\(\)"):
        ds_ops.SequenceParallelAttention()


def bytes_sent(by_rank):
    with mock.patch.object(comm, "all_to_all_single", wraps=comm.all_to_all_single) as exchange:
        wrapped(by_rank)
    return [call.args[1].nbytes // 2 for call in exchange.call_args_list]  # a rank keeps half


def test_a_layer_sends_the_bytes_that_the_docs_say(ranks, device):
    for sent in ranks.run(bytes_sent, calls(*qkv(device, 8, 2))):
        assert sent == [BATCH * (TOKENS // 2) * heads * HEAD_SIZE * 2 // 2 for heads in (8, 2, 2, 8)]


def _on_all(**changes):
    return [changes, changes]


def _on_rank_1(**changes):
    return [{}, changes]


def _zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def _kv(heads):
    return {"k": _zeros(2, 24, heads, 64), "v": _zeros(2, 24, heads, 64)}


def _packed(*bounds):
    tensors = {name: _zeros(24, 2, 64) for name in "qkv"}
    return tensors | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor(bounds, dtype=torch.int32))


REFUSALS = {
    "one KV head": (_on_all(**_kv(1)), "2 ranks need a KV head each, and k has 1"),
    "ungrouped heads": (_on_all(**_kv(3)), "4 heads, which is no multiple of the 3 KV heads"),
    "heads of v": (_on_all(v=_zeros(2, 24, 3, 64)), "k has 2 heads and v has 3"),
    "no batch": (_on_all(q=_zeros(24, 4, 64)), "q must have 4 dimensions"),
    "a rank's slopes": (_on_all(alibi_slopes=torch.ones(2)), r"alibi_slopes has shape \[2\], for 2 heads"),
    "a rank's heads of a mask": (_on_all(mask=torch.ones(2, 2, 1, 48)), "for 2 heads, and q has 4"),
    "a rank's slice of a mask": (_on_all(mask=torch.ones(2, 24)), "mask covers 24 keys, and k has 48"),
    "an unknown option": (_on_all(casual=True), "casual"),
    "batches": (_on_rank_1(q=_zeros(1, 24, 4, 64)), r"q is .*\[2, tokens, 4, 64\].* 0 and .*\[1, tokens, 4, 64\]"),
    "an empty batch": (_on_rank_1(q=_zeros(0, 24, 4, 64)), "the ranks disagree: q"),
    "heads": (_on_rank_1(**_kv(4)), "the ranks disagree: k"),
    "dtypes": (_on_rank_1(v=_zeros(2, 24, 2, 64, dtype=torch.float16)), "v is torch.bfloat16 .* torch.float16"),
    "no tensor": (_on_rank_1(q=None), "and None on rank 1"),
    "tokens of v": (_on_rank_1(v=_zeros(2, 23, 2, 64)), "k has 24 tokens and v has 23 on rank 1"),
    "options": (_on_rank_1(causal=True), "causal is False on rank 0 and True on rank 1"),
    "a mask": (_on_rank_1(mask=torch.ones(2, 48)), "mask is None on rank 0"),
    "a misspelt option": (_on_rank_1(casual=True), "casual is absent on rank 0"),
    "bounds": ([_packed(0, 20, 48), _packed(0, 50, 48)], r"holding \[0, 50, 48\] on rank 1"),
}


@pytest.mark.parametrize("changes, message", REFUSALS.values(), ids=REFUSALS)
def test_a_split_that_cannot_work_is_refused_on_every_rank_and_the_next_call_works(ranks, changes, message):
    tensors = qkv("cpu")
    bad = [call | change for call, change in zip(calls(*tensors), changes, strict=True)]
    for error in ranks.outcomes(wrapped, bad):
        assert isinstance(error, (ValueError, TypeError))
        assert re.search(message, str(error))
    assert_whole(ranks.run(wrapped, calls(*tensors)), *tensors, {})


def example(*arguments):
    """What the example prints, as a launcher would run it, except that the ranks' group outlives it."""
    with (
        mock.patch.object(sys, "argv", [EXAMPLE.name, *map(str, arguments)]),
        mock.patch.object(comm, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return printed.getvalue()


def save_whisper(folder, heads):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": heads, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        d_model=heads * HEAD_SIZE,
        vocab_size=8,
        max_source_positions=75,
        init_std=0.1,
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return folder


def test_whispers_encoder_on_two_ranks_equals_the_untouched_one(ranks, tmp_path):
    printed, _ = ranks.run(example, save_whisper(tmp_path, heads=3), "--dtype", "float32", "--local_rank=0")
    assert "38 + 37 frames in torch.float32" in printed
    # float32 sums in another order. Attending within a slice only is off by more than 0.1.
    assert float(re.search(r"from one rank: (\S+)", printed)[1]) < 1e-5


def test_the_example_ends_with_a_message_on_every_rank(ranks, tmp_path):
    for folder, message in ((tmp_path, "cannot load"), (save_whisper(tmp_path / "one", 1), "need a KV head each")):
        for outcome in ranks.outcomes(example, folder):
            assert isinstance(outcome, SystemExit)
            assert message in str(outcome)
