import copy
import weakref

import pytest
import torch

from ds_ops import InferenceContext, SoftmaxContextOp, WorkspaceOp
from tests.op_binding.rig import LAYERS, Rig


@pytest.fixture
def rig(device):
    return Rig(device, batch=6, rotary_dim=64)


def test_is_allocated_follows_allocate_release_and_retake():
    workspace = WorkspaceOp(context=InferenceContext())
    assert workspace.retake_workspace() is True  # DeepSpeed's hybrid engine retakes before anything is allocated
    states = [workspace.is_allocated()]
    workspace.allocate_workspace(256, 4, 1, 2, 2)
    states.append(workspace.is_allocated())
    workspace.release_workspace()
    states.append(workspace.is_allocated())
    assert workspace.retake_workspace() is True
    assert [*states, workspace.is_allocated()] == [False, True, False, True]


def test_the_workspace_holds_kv_heads_only_and_max_out_tokens_slots(rig):
    rig.prompt(1, 3)
    assert [x.shape for pair in rig.context.get_kv_cache() for x in pair] == [(6, 2, 40, 64)] * 2 * LAYERS
    assert rig.context.get_max_tokens_num() == 40


def test_release_frees_the_memory_and_keeps_the_sizes(rig):
    rig.prompt(2, 5)
    tensors = [weakref.ref(tensor) for pair in rig.context.get_kv_cache() for tensor in pair]
    rig.workspace.release_workspace()
    assert [tensor() for tensor in tensors] == [None] * 2 * LAYERS
    assert rig.context.get_kv_cache() is None
    rig.workspace.retake_workspace()
    with rig.refuses("layer 0 holds 0 tokens, and this call goes on from 5"):
        rig.call(rig.qkv(2, 1))
    rig.prompt(6, 40)


def test_allocating_again_starts_over_with_new_sizes_and_heads(rig):
    rig.prompt(2, 5)
    rig.batch, rig.capacity, rig.num_kv, rig.kv_heads = 7, 50, 4, 4
    rig.allocate()
    assert rig.context.current_tokens() == 1
    rig.prompt(7, 45)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, and is 0"),
        ({"num_layers": -1}, "num_layers must be at least 1, and is -1"),
        ({"max_out_tokens": 0}, "max_out_tokens must be at least 1, and is 0"),
        ({"max_out_tokens": 8, "min_out_tokens": 9}, "min_out_tokens, 9, and is 8"),
        ({"max_out_tokens": 8.0}, "max_out_tokens must be an int"),
    ],
)
def test_a_refused_allocation_keeps_the_old_workspace(rig, change, message):
    rig.prompt(2, 5)
    sizes = {"hidden_dim": 256, "num_heads": 4, "prompt_length": 1, "batch_size": 2, "num_layers": 2}
    with rig.refuses(message):
        rig.workspace.allocate_workspace(**(sizes | change))
    rig.append()


def test_with_no_config_the_first_call_chooses_the_dtype(rig):
    rig.workspace = WorkspaceOp(context=rig.context)
    rig.allocate()
    rig.prompt(2, 3)


@pytest.mark.parametrize(("rows", "repeats"), [(2, 3), (1, 6), (3, 1), (2, 2)])
def test_repeated_rows_are_interleaved_in_place_and_go_on_apart(rig, rows, repeats):
    rig.prompt(rows, 5)
    tensors = [tensor for pair in rig.context.get_kv_cache() for tensor in pair]
    expected = [tensor[:rows, :, :5].repeat_interleave(repeats, 0) for tensor in tensors]
    returned = rig.repeat(rows, repeats)
    assert all(torch.equal(*pair) for pair in zip(returned, expected, strict=True))
    assert [view.data_ptr() for view in returned] == [tensor.data_ptr() for tensor in tensors]
    rig.append(2)


@pytest.mark.parametrize(
    ("rows", "repeats", "message"),
    [
        (2, 4, "holds 6 sequences, and this call needs 8"),
        (3, 2, "holds 2 sequences, and this call goes on with 3"),
        (0, 2, "source_batch_size must be at least 1, and is 0"),
        (2, 0, "repeats must be at least 1, and is 0"),
    ],
)
def test_a_bad_repeat_is_refused(rig, rows, repeats, message):
    rig.prompt(2, 5)
    with rig.refuses(message):
        rig.workspace.repeat_kv_cache(rows, repeats)
    rig.append()


def test_a_repeat_needs_a_completed_prompt(rig):
    def assert_refused():
        with rig.refuses("completed prompt"):
            rig.workspace.repeat_kv_cache(2, 2)

    assert_refused()
    rig.prompt(2, 5, between=assert_refused)
    rig.workspace.release_workspace()
    assert_refused()


def test_ops_made_apart_and_their_deep_copies_share_the_global_context(rig, monkeypatch):
    monkeypatch.setattr("ds_ops.cache.context._GLOBAL_CONTEXT", InferenceContext())
    rig.context, rig.workspace, rig.op = InferenceContext.Instance(), WorkspaceOp(), SoftmaxContextOp(rig.config)
    rig.allocate()
    rig.prompt(2, 5)
    rig.op = copy.deepcopy(rig.op)
    rig.append()
