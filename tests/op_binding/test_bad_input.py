"""A refused call says why, leaves the cache and the count as they were, and the next call works."""

import deepspeed
import pytest
import torch

from ds_ops import InferenceContext, SoftmaxContextOp, SoftmaxOp, WorkspaceOp
from tests.op_binding.bad_calls import NAMES, assert_refused
from tests.op_binding.rig import Rig


@pytest.fixture
def rig(device):
    return Rig(device, rotary_dim=64)


def test_a_bad_argument_is_refused_at_any_point_of_a_sequence(rig):
    def assert_each_refused(**point):
        for name in NAMES:
            assert_refused(rig, name, 2, **point)

    assert_each_refused(is_prompt=True)
    rig.prompt(2, 5, between=lambda: assert_each_refused(is_prompt=True, layer_id=1))
    assert_each_refused(is_prompt=True)
    assert_each_refused(is_prompt=False)
    rig.append(between=lambda: assert_each_refused(is_prompt=False, layer_id=1))


@pytest.mark.parametrize("is_prompt", [True, False])
def test_heads_or_a_device_unlike_the_stored_ones_are_refused(rig, is_prompt):
    rig.prompt(2, 5)
    with rig.refuses("holds 2 KV heads of size 64.*brings 1 KV heads of size 64.*num_kv"):
        rig.call(rig.noise(2, 1, 6 * 64), num_kv=1, is_prompt=is_prompt)
    with rig.refuses("holds 2 KV heads of size 64.*brings 2 KV heads of size 128"):
        rig.call(rig.noise(2, 1, 8 * 128), is_prompt=is_prompt)
    with rig.refuses(f"on {rig.device}.*on meta"):
        rig.call(rig.qkv(2, 1).to("meta"), is_prompt=is_prompt)
    rig.append()


def test_a_refused_first_call_does_not_settle_the_heads(rig):
    with rig.refuses("position_ids"):
        rig.call(rig.noise(2, 3, 6 * 64), num_kv=1, is_prompt=True, position_ids=rig.index(0))
    rig.prompt(2, 3)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("rotary_dim", 66, "rotary_dim must be at most the head size, 64, and is 66"),
        ("rotary_dim", 7, "rotary_dim.*multiple of 2.*7"),
        ("rope_theta", 0, "rope_theta must be above 0, and is 0"),
        ("window_size", 0, "window_size must be at least 1, and is 0"),
    ],
)
def test_a_bad_setting_is_refused(device, monkeypatch, setting, value, message):
    rig = Rig(device, rotary_dim=64, local_attention=True)
    rig.prompt(2, 5)
    with monkeypatch.context() as patch, rig.refuses(message):
        patch.setattr(rig.config, setting, value)
        rig.call(rig.qkv(2, 1))
    rig.append()


def test_a_config_of_an_unknown_dtype_is_refused(rig):
    rig.config.dtype = torch.float64
    with pytest.raises(ValueError, match=r"config\.dtype.*float64"):
        SoftmaxContextOp(rig.config)


def test_a_workspace_allocated_for_another_dtype_is_refused(rig):
    WorkspaceOp(Rig(rig.device, dtype=torch.float16).config, context=rig.context).allocate_workspace(256, 4, 1, 4, 2)
    with rig.refuses(f"allocated for torch.float16.*{rig.dtype}"):
        rig.call(rig.qkv(2, 3), is_prompt=True)


def test_a_call_before_allocate_workspace_is_refused(rig):
    rig.op = SoftmaxContextOp(rig.config, context=InferenceContext())
    with pytest.raises(RuntimeError, match="allocate_workspace"):
        rig.call(rig.qkv(2, 3), is_prompt=True)


def test_an_append_that_overflows_is_refused_and_a_shorter_one_fits(rig):
    rig.prompt(2, 38)
    with rig.refuses("the KV workspace holds 40 tokens, and this call needs 41: raise max_out_tokens"):
        rig.call(rig.qkv(2, 3))
    rig.append(2)


def test_rows_that_missed_a_token_cannot_go_on(rig):
    rig.prompt(3, 5)
    with rig.refuses("holds 3 sequences, and this call goes on with 4"):
        rig.call(rig.qkv(4, 1))
    rig.append(rows=2)
    with rig.refuses("holds 2 sequences, and this call goes on with 3"):
        rig.call(rig.qkv(3, 1), token_idx=rig.index(7))
    rig.append()


def test_a_layer_that_missed_the_prompt_cannot_go_on(rig):
    rig.prompt(2, 6)
    rig.call(rig.qkv(2, 4), layer_id=1, is_prompt=True)
    with rig.refuses("layer 0 holds 0 tokens, and this call goes on from 4"):
        rig.call(rig.qkv(2, 1))


def test_a_prompt_left_half_way_cannot_go_on(rig):
    rig.prompt(2, 6)
    rig.call(rig.qkv(2, 7), is_prompt=True)
    with rig.refuses("has not passed the last layer"):
        rig.call(rig.qkv(2, 1))
    rig.prompt(2, 3)


def test_an_append_left_half_way_is_not_counted(rig):
    rig.prompt(2, 6)
    rig.call(rig.qkv(2, 3))
    rig.append()


def test_token_idx_cannot_go_on_from_nothing(rig):
    with rig.refuses("layer 0 holds 0 tokens.*token_idx.*is_prompt=True"):
        rig.call(rig.qkv(2, 1), token_idx=rig.index(5))


def test_a_head_count_or_a_context_of_the_wrong_type_is_refused_by_name(device):
    rig = Rig(device)
    with rig.refuses("heads and num_kv must be ints, and are 4.0 and 2"):
        rig.call(rig.qkv(2, 1), heads=4.0, is_prompt=True)
    with pytest.raises(TypeError, match=r"context must be a ds_ops\.InferenceContext or None, and is 3"):
        type(rig.op)(rig.config, context=3)


@pytest.mark.parametrize(
    ("op", "config"),
    [
        (SoftmaxContextOp, None),
        (SoftmaxContextOp, deepspeed.DeepSpeedInferenceConfig()),  # the engine's config, which has the same name
        (SoftmaxOp, None),
        (SoftmaxOp, {}),
        (WorkspaceOp, {"dtype": torch.float16}),
    ],
)
def test_something_else_for_a_config_is_refused_with_the_class_to_use(op, config):
    with pytest.raises(
        TypeError, match=rf"must be a deepspeed\.ops\.transformer.* this {type(config).__name__} has no"
    ):
        op(config)
