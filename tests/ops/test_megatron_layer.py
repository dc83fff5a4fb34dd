"""examples/megatron_layer.py: Megatron's views of the projection and the cache go through the op as they lie."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig

import ds_ops
from ds_ops.ops import kernels
from examples import megatron_layer
from tests import oracle
from tests.models import megatron_oracle

HIDDEN, HEADS, CAPACITY, BATCH = 96, 4, 64, 2

with_both_layouts = pytest.mark.parametrize("kv_heads", [HEADS, 2], ids=["multi-head", "grouped"])


def config_of(kv_heads):
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": kv_heads, "head_dim": 64}
    return LlamaConfig(hidden_size=HIDDEN, intermediate_size=80, num_hidden_layers=1, vocab_size=8, **heads)


def attention_of(kv_heads, device, dtype):
    """With a cache that is wider than the batch, and NaN wherever nothing was written."""
    attention = megatron_layer.Attention(HIDDEN, HEADS, kv_heads, 64, CAPACITY, BATCH + 1).to(device, dtype)
    for cache in attention.buffers():
        cache.fill_(torch.nan)
    return attention.requires_grad_(False)


def projection(tokens, kv_heads, device):
    torch.manual_seed(0)
    return torch.randn(tokens, BATCH, (HEADS + 2 * kv_heads) * 64).to(device, torch.bfloat16)


@with_both_layouts
@torch.no_grad()
def test_the_layer_loads_a_checkpoints_keys_and_computes_its_layer(device, kv_heads):
    config = config_of(kv_heads)
    (shard,) = megatron_oracle.random_shards(config, 1)
    layer = megatron_layer.Layer(attention_of(kv_heads, device, torch.float32), HIDDEN, 80).to(device)
    layer.load_state_dict({key.removeprefix("layers.0."): x for key, x in shard.items() if key.startswith("layers")})
    x = torch.randn(24, BATCH, HIDDEN).to(device)
    masked = (torch.arange(24) < torch.tensor([[0], [5]])).to(device)

    steps = [layer(x[start:end], start, masked[:, :end]) for start, end in ((0, 20), (20, 21), (21, 24))]
    exact = megatron_oracle.layer([shard], config, 0, x.double(), mask=~masked[:, None, None])
    torch.testing.assert_close(torch.cat(steps), exact.float(), rtol=1e-4, atol=1e-4)


@with_both_layouts
def test_half_precision_steps_are_accurate_and_write_only_their_slots(device, kv_heads):
    attention, mixed = attention_of(kv_heads, device, torch.bfloat16), projection(60, kv_heads, device)
    steps = [attention.attend(mixed[start:end], start) for start, end in ((0, 37), (37, 38), (38, 40), (40, 60))]
    config = config_of(kv_heads)
    oracle.assert_accurate(torch.cat(steps, 1), lambda dtype: megatron_oracle.attention(mixed.to(dtype), config))
    assert torch.equal(attention.cache_v[:60, :BATCH], mixed.view(60, BATCH, kv_heads, -1, 64)[:, :, :, -1])
    for cache in attention.buffers():
        assert cache[60:].isnan().all() and cache[:, BATCH:].isnan().all()


@with_both_layouts
def test_the_op_is_given_views(device, kv_heads):
    attention, mixed = attention_of(kv_heads, device, torch.bfloat16), projection(20, kv_heads, device)
    with mock.patch.object(ds_ops, "attention_with_cache", wraps=ds_ops.attention_with_cache) as op:
        attention.attend(mixed, 0)
    owners = mixed, attention.cache_k, attention.cache_v, mixed, mixed
    shared = [x.untyped_storage().data_ptr() == y.data_ptr() for x, y in zip(op.call_args.args, owners, strict=True)]
    assert shared == [kv_heads == HEADS, True, True, True, True]


@with_both_layouts
@pytest.mark.parametrize("tokens", [1, 40], ids=["decode", "prefill"])
def test_the_kernels_copy_nothing_but_grouped_queries(device, kv_heads, tokens):
    if device.type != "cuda":
        pytest.skip("the fallback copies")
    attention, mixed = attention_of(kv_heads, device, torch.bfloat16), projection(tokens, kv_heads, device)
    attention.attend(mixed, 0)  # loads the kernels, and moves the frequencies
    before = Counter(kernels.launches)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        attention.attend(mixed, tokens // 2)
    launched = sorted((kernels.launches - before).elements())
    assert [name.partition("_")[0] for name in launched] == (["decode"] if tokens == 1 else ["append", "prefill"])
    assert sum(event.name == "aten::copy_" for event in profiler.events()) == (kv_heads < HEADS)


def test_a_step_past_the_cache_is_refused(device):
    with pytest.raises(ValueError, match="2 tokens at 63 do not fit in a cache of 64"):
        attention_of(2, device, torch.bfloat16).attend(projection(2, 2, device), 63)


def test_the_example_shows_that_steps_equal_one_pass(capsys):
    megatron_layer.main()
    differences = re.findall(r"(multi-head|grouped), torch.(\w+) .* are (\S+) from", capsys.readouterr().out)
    assert [name for name, _, _ in differences] == ["multi-head", "grouped"]
    for _, dtype, difference in differences:
        assert float(difference) <= 16 * torch.finfo(getattr(torch, dtype)).eps  # 4 steps of the largest values
