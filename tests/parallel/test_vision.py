"""`VisionAttention` with its three heads split over two ranks."""

import pytest
import torch
import torch.distributed as dist

from ds_ops import VisionAttention
from tests.models.test_vision import EMBED, HEADS, SIZE, both_layouts, bounds_of, layer_of, written_out


@torch.no_grad()
def heads_held(device, parallel):
    whole, seeded = (layer_of(device, parallel, process_group=group) for group in (None, dist.group.WORLD))
    loaded = VisionAttention(EMBED, HEADS, HEADS * SIZE, parallel, process_group=dist.group.WORLD).to(device).eval()
    loaded.load_state_dict(whole.state_dict())
    loaded.load_state_dict(loaded.state_dict())
    x, angles = torch.randn(1, 60, EMBED).to(device), torch.rand(60, 16).to(device)
    exact = written_out(whole, x.double(), images=[25, 35], angles=angles)
    for layer in (seeded, loaded):
        torch.testing.assert_close(layer(x, bounds_of([25, 35]), angles).double(), exact, rtol=1e-4, atol=1e-4)
    return loaded.qkv_proj.weight.untyped_storage().nbytes() // (3 * SIZE * EMBED * 4)


@both_layouts
def test_two_ranks_equal_one_from_a_seed_and_from_the_whole_weights(ranks, device, parallel):
    assert ranks.run(heads_held, device, parallel) == [2, 1]


def with_one_head():
    with pytest.raises(ValueError, match="cannot split 1 heads over 2 ranks"):
        VisionAttention(8, 1, 8, True, process_group=dist.group.WORLD)


def test_more_ranks_than_heads_are_refused_on_every_rank(ranks):
    ranks.run(with_one_head)
