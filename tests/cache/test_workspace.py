import copy
import weakref

import pytest
import torch

from ds_ops.cache import Workspace

KV_HEADS, HEAD_SIZE = 2, 8


def new_keys(batch, device, kv_heads=KV_HEADS, head_size=HEAD_SIZE, dtype=torch.float32):
    return torch.empty(batch, 1, kv_heads, head_size, dtype=dtype, device=device)


def fill(workspace, device):
    """Writes noise into every slot, and returns a copy of it."""
    torch.manual_seed(0)
    for layer in range(workspace.layers):
        for view in workspace.views(layer, workspace.capacity, new_keys(workspace.batch, device)):
            view.normal_()
    return contents(workspace)


def contents(workspace):
    """[layers, 2, batch, Hkv, capacity, D]"""
    return torch.stack([torch.stack(workspace.stored(layer)) for layer in range(workspace.layers)])


def addresses(workspace):
    return [tensor.data_ptr() for layer in range(workspace.layers) for tensor in workspace.stored(layer)]


def test_a_layer_takes_memory_at_first_use_for_its_own_heads(device):
    workspace = Workspace(3, 4, 16)
    workspace.views(0, 5, new_keys(2, device))
    workspace.views(2, 5, new_keys(2, device, kv_heads=1, head_size=24, dtype=torch.float16))
    assert workspace.stored(1) is None
    assert [(x.shape, x.dtype) for x in workspace.stored(0)] == [((4, 2, 16, 8), torch.float32)] * 2
    assert [(x.shape, x.dtype) for x in workspace.stored(2)] == [((4, 1, 16, 24), torch.float16)] * 2


def test_views_are_the_first_rows_and_slots_of_the_stored_tensors(device):
    workspace = Workspace(2, 4, 16)
    expected = fill(workspace, device)
    keys, values = workspace.views(1, 5, new_keys(3, device))
    assert torch.equal(torch.stack([keys, values]), expected[1, :, :3, :, :5])
    values.fill_(7)
    expected[1, 1, :3, :, :5] = 7
    assert torch.equal(contents(workspace), expected)


@pytest.mark.parametrize(
    ("batch", "tokens", "layers", "message"),
    [
        (4, 17, 2, "holds 16 tokens, and this call needs 17: raise max_out_tokens"),
        (5, 16, 2, "holds 4 sequences, and this call needs 5: raise batch_size"),
        (4, 16, 3, "holds 2 layers, and this call needs 3: raise num_layers"),
    ],
)
def test_a_fixed_workspace_refuses_what_does_not_fit(device, batch, tokens, layers, message):
    workspace = Workspace(2, 4, 16)
    before = fill(workspace, device)
    with pytest.raises(RuntimeError, match=message):
        workspace.check_fits(batch, tokens, layers)
    with pytest.raises(RuntimeError, match=message):
        workspace.views(layers - 1, tokens, new_keys(batch, device))
    assert (workspace.layers, workspace.batch, workspace.capacity) == (2, 4, 16)
    assert torch.equal(contents(workspace), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_heads": 1}, "holds 2 KV heads.*brings 1 KV heads"),
        ({"head_size": 4}, "of size 8.*of size 4"),
        ({"dtype": torch.float16}, "float32.*float16"),
        ({"device": "meta"}, "on (cpu|cuda).*on meta"),
    ],
)
def test_a_layer_refuses_keys_of_another_kind(device, change, message):
    workspace = Workspace(1, 2, 4)
    fill(workspace, device)
    with pytest.raises(ValueError, match=message):
        workspace.views(0, 1, new_keys(2, **{"device": device, **change}))


@pytest.mark.parametrize(("sizes", "name"), [((0, 1, 1), "layers"), ((1, 0, 1), "batch"), ((1, 1, -3), "capacity")])
def test_sizes_below_one_are_refused(sizes, name):
    with pytest.raises(ValueError, match=f"{name} must be at least 1"):
        Workspace(*sizes)


def test_growing_keeps_the_contents_and_tells_of_each_layer_before_it_moves_the_next(device):
    workspace, capacities = Workspace(2, 2, 4), []
    before = fill(workspace, device)
    workspace.grow(50, lambda _: capacities.append([workspace.stored(layer)[0].shape[2] for layer in range(2)]))
    assert (workspace.capacity, capacities) == (50, [[50, 4], [50, 50]])
    assert torch.equal(contents(workspace)[..., :4, :], before)


@pytest.mark.parametrize("index", [[2, 0, 1, 3], [0, 0, 1, 1], [3, 1]])
def test_selecting_rows_works_in_place_and_touches_nothing_else(device, index):
    workspace = Workspace(2, 4, 8)
    before, places = fill(workspace, device), addresses(workspace)
    workspace.select_rows(torch.tensor(index), 5)
    expected = before.clone()
    for row, source in enumerate(index):
        expected[:, :, row, :, :5] = before[:, :, source, :, :5]
    assert torch.equal(contents(workspace), expected)
    assert addresses(workspace) == places


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0, 2], "row 2.*holds 2"),
        ([-1], "row -1"),
        ([1, 0, 0], "holds 2 sequences.*needs 3"),
        ([[1, 0]], "1-D"),
        ([1.0, 0.0], "integers"),
    ],
)
def test_a_bad_selection_changes_nothing(device, index, message):
    workspace = Workspace(1, 2, 4)
    before = fill(workspace, device)
    with pytest.raises((ValueError, RuntimeError), match=message):
        workspace.select_rows(torch.tensor(index, device=device), 4)
    assert torch.equal(contents(workspace), before)


def test_release_frees_the_memory_and_keeps_the_sizes(device):
    workspace = Workspace(2, 4, 8)
    shape = fill(workspace, device).shape
    tensors = [weakref.ref(tensor) for layer in range(2) for tensor in workspace.stored(layer)]
    workspace.release()
    assert [tensor() for tensor in tensors] == [None] * 4
    assert fill(workspace, device).shape == shape


def test_a_deep_copy_has_the_same_contents_in_memory_of_its_own(device):
    workspace = Workspace(2, 2, 4)
    before = fill(workspace, device)
    twin = copy.deepcopy(workspace)
    workspace.stored(0)[0].zero_()
    assert torch.equal(contents(twin), before)


def test_memory_taken_in_inference_mode_can_be_written_outside_it(device):
    with torch.inference_mode():
        fresh, grown = Workspace(1, 2, 4), Workspace(1, 2, 2)
        fill(fresh, device)
        fill(grown, device)
        grown.grow(4, lambda _: None)
        copied = copy.deepcopy(fresh)
    for workspace in (fresh, grown, copied):
        for view in workspace.views(0, 4, new_keys(2, device)):
            view.fill_(3)
        assert (contents(workspace) == 3).all()
