"""A decode call that is like an earlier one takes a shorter way, with the same results and the same errors."""

import copy
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from ds_ops import fallback, jit, ops
from ds_ops.op_binding import decode
from ds_ops.ops import attention_kernels, choice, kernels
from ds_ops.options import Operands
from tests.op_binding.bad_calls import NAMES, assert_refused
from tests.op_binding.rig import LAYERS, Rig


class PretendBinding:
    def attend_fused(
        self, out, qkv, k_cache, v_cache, options, rotation, mask, key_bias, positions, token_idx, scratch
    ):
        if qkv.stride(2) != 1:
            return False
        _, kv_heads, _, size = k_cache.shape
        q, k, v = qkv.unflatten(2, (-1, size)).split([out.shape[2] // size, kv_heads, kv_heads], 2)
        if mask is not None and mask.dim() == 2:
            mask = mask[:, None, None]
        options = options._replace(mask=mask, key_bias=key_bias)
        rotation = rotation and rotation._replace(positions=positions)
        lengths = None if token_idx is None else (token_idx - q.shape[1]).int().reshape(1).expand(len(q))
        out.copy_(fallback.attend_cached(Operands(q, k_cache, v_cache, k, v, lengths), rotation, options).flatten(2))
        return True

    def __reduce__(self):
        raise TypeError("a loaded kernel cannot be copied")


@pytest.fixture
def rig(device, monkeypatch):
    """Past its first decode step. On a CPU, the fallback plays the kernels."""
    if device.type == "cpu":
        monkeypatch.setenv("DS_OPS_BACKEND", "auto")
        monkeypatch.setattr(jit, "extension", Mock())
        monkeypatch.setattr(choice, "_hardware_obstacle", lambda *_: None)
        monkeypatch.setattr(attention_kernels, "attend_cached", fallback.attend_cached)
        monkeypatch.setattr(attention_kernels, "load", lambda name, *_: kernels.Kernel(name, PretendBinding(), 0))
        monkeypatch.setattr(attention_kernels, "_current_queue", lambda: (-1, 0))
        monkeypatch.setattr(attention_kernels, "empty_on_current_gpu", torch._C._dynamo.guards._empty_strided_cpu)
        monkeypatch.setattr("tests.op_binding.rig.on_the_kernels", nullcontext)
    rig = Rig(device, dtype=torch.bfloat16, rotary_dim=64)
    rig.prompt(2, 5)
    rig.append()
    return rig


@pytest.fixture
def long_way(rig, monkeypatch):
    """Counts the calls that go through the ops."""
    monkeypatch.setattr(ops, "attend_cached", Mock(wraps=ops.attend_cached))
    return ops.attend_cached


def test_only_the_first_call_of_a_signature_goes_through_the_ops(rig, long_way):
    rig.append()
    assert long_way.call_count == 0
    for _ in range(2):
        rig.append(3)
        rig.append(norm_factor=0.25)
    assert long_way.call_count == 2


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("positions_dtype", [torch.int64, torch.int32])
def test_each_call_brings_its_own_mask_and_positions(rig, long_way, mask_dtype, positions_dtype):
    for _ in range(3):
        keep = torch.rand(2, rig.tokens + 1, device=rig.device) < 0.7
        positions = torch.randint(100, (2, 1), device=rig.device, dtype=positions_dtype)
        rig.append(attn_mask=keep.to(mask_dtype), position_ids=positions, rules={"mask": keep[:, None, None]})
    assert long_way.call_count == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("tokens", [1, 3])
def test_each_call_brings_its_own_token_idx(rig, long_way, dtype, tokens):
    for _ in range(3):
        rig.append(tokens, token_idx=rig.index(rig.tokens + tokens).to(dtype))
    if rig.device.type == "cuda":
        with rig.cache_unchanged():
            assert rig.call(rig.qkv(2, tokens), token_idx=rig.index(rig.capacity + 1).to(dtype))[0].isnan().all()
    assert long_way.call_count == (tokens != 1)


def test_a_placeholder_is_not_taken_for_a_mask_or_alibi_of_its_dtype(rig):
    for _ in range(2):
        rig.append(attn_mask=rig.noise(1), alibi=rig.noise(1))
        mask, alibi = rig.noise(2, 1, 1, rig.tokens + 1), rig.noise(2 * rig.heads, 1, rig.tokens + 1)
        terms = mask.float() + alibi.view(2, rig.heads, 1, -1).float()
        rig.append(attn_mask=mask, alibi=alibi, rules={"mask": terms})


def test_a_bad_argument_is_refused_after_good_calls_like_it(rig):
    rig.append(attn_mask=torch.ones(2, 7, dtype=torch.bool, device=rig.device))
    rig.append(attn_mask=torch.ones(2, 1, 1, 8, dtype=torch.bool, device=rig.device))
    rig.append(alibi=torch.zeros(2 * rig.heads, 1, 9, dtype=rig.dtype, device=rig.device))
    rig.append(position_ids=torch.full((2, 1), 9, device=rig.device))
    for name in NAMES:
        assert_refused(rig, name, 2, is_prompt=False)
    rig.append()


def test_the_workspace_is_checked_at_every_call(rig):
    rig.prompt(2, rig.capacity)
    with rig.refuses("holds 40 tokens, and this call needs 41"):
        rig.call(rig.qkv(2, 1))
    rig.prompt(1, 3)
    with rig.refuses("holds 1 sequences, and this call goes on with 2"):
        rig.call(rig.qkv(2, 1))


def test_a_changed_setting_or_backend_takes_effect_at_once(rig, long_way, monkeypatch):
    rig.config.local_attention, rig.config.window_size = True, 3
    rig.append()
    rig.config.window_size = 3.0
    with rig.refuses("window must be an int"):
        rig.call(rig.qkv(2, 1))
    rig.config.window_size = 3
    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    before = kernels.launches.total()
    for layer in range(LAYERS):
        rig.call(rig.qkv(2, 1), layer_id=layer)
    assert kernels.launches.total() == before


def test_an_input_that_the_kernel_cannot_address_gives_the_same_result(rig):
    qkv = rig.qkv(2, 1)
    expected, _, _ = rig.call(qkv)
    context, _, _ = rig.call(torch.stack([qkv, qkv], 3)[..., 0])
    assert torch.equal(context, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_another_stream_or_a_graph_does_not_share_the_plans_scratch_memory(device):
    rig = Rig(device, dtype=torch.bfloat16, rotary_dim=64, capacity=3000)
    rig.prompt(1, 2900)
    rig.append()
    (plan,) = rig.context.plans.values()
    qkv = rig.qkv(1, 1)
    plan.kernel.scratch.zero_()
    expected, _, _ = rig.call(qkv)
    assert plan.kernel.scratch.any()

    plan.kernel.scratch.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        on_a_side_stream, _, _ = rig.call(qkv)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        from_a_graph, _, _ = rig.call(qkv)
    graph.replay()
    assert torch.equal(on_a_side_stream, expected) and torch.equal(from_a_graph, expected)
    assert not plan.kernel.scratch.any()


def test_the_keys_and_values_from_inference_mode_can_be_written_outside_it(rig, long_way):
    with torch.inference_mode():
        _, keys, values = rig.call(rig.qkv(2, 1))
    assert long_way.call_count == 0
    assert not keys.zero_().any() and not values.zero_().any()


def test_a_backward_is_still_refused(rig):
    context, _, _ = rig.call(rig.qkv(2, 1).requires_grad_())
    with pytest.raises(RuntimeError, match="no backward"):
        context.sum().backward()


def test_a_copy_of_the_op_goes_on_by_itself(rig):
    rig.op = copy.deepcopy(rig.op)
    rig.context = rig.op.inference_context
    rig.append()


def test_a_signature_that_can_have_no_plan_asks_for_one_once(rig, monkeypatch):
    monkeypatch.setattr(ops, "fused_decode", Mock(return_value=None))
    for _ in range(2):
        rig.append(2)
    assert ops.fused_decode.call_count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_signature_that_is_first_seen_in_a_capture_gets_its_plan_later(rig):
    qkv = rig.qkv(2, 1)
    rig.context.plans.clear()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rig.call(qkv)
    rig.call(qkv)
    assert [plan is not None for plan in rig.context.plans.values()] == [True]


def test_the_plans_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(decode, "_MAX_PLANS", 2)
    for norm_factor in (0.2, 0.25, 0.3):
        rig.append(norm_factor=norm_factor)
        assert len(rig.context.plans) <= 2
