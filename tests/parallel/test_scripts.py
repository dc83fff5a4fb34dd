"""Whole scripts on two ranks: over NCCL on one GPU, and over gloo on the CPU. One that does not end fails."""

import json

import pytest
import torch

from tests.models.twins import inject
from tests.parallel import script
from tests.parallel.ranks import run_script

pytestmark = pytest.mark.slow


@pytest.fixture
def expected(device):
    """The untouched model's tokens. One rank gives them too, and leaves the kernels compiled for the scripts."""
    request = script.request(device)
    output = script.small_model().to(device).generate(**request, output_logits=True, return_dict_in_generate=True)
    best, second = torch.stack(output.logits).topk(2).values.unbind(-1)
    assert (best - second).min() > 0.05
    assert torch.equal(inject(script.small_model(), device, torch.float16).generate(**request), output.sequences)
    return output.sequences.tolist()


def check_story(story, device, folder, expected, graphs):
    """`graphs` says for each call of the story whether its steps are a CUDA graph over NCCL."""
    arguments = [story.__name__, (folder / "store").as_uri()]
    for rank, output in enumerate(run_script(script.__name__, arguments, device, folder, timeout=2 * script.HANG)):
        calls = [json.loads(line.partition(script.MARK)[2]) for line in output.splitlines() if script.MARK in line]
        assert [call["name"] for call in calls] == list(graphs), output
        for call in calls:
            assert call["tokens"] == expected, output
            assert f"rank {rank} of 2" in call["reason"] and call["loop"].startswith("ds_ops"), output
            is_graph = device.type == "cuda" and graphs[call["name"]]
            assert ("CUDA graph" in call["loop"], "no graph" in call["loop"]) == (is_graph, not is_graph), output
        assert device.type == "cpu" or {"decode", "project"} <= set(calls[0]["kernels"]), output


def test_a_script_with_its_own_group_survives_one_ranks_failed_capture_and_destroys_its_groups(
    device, tmp_path, expected
):
    graphs = {"first": True, "failed capture": False, "again": True}
    check_story(script.own_group_then_destroy_all, device, tmp_path, expected, graphs)


def test_a_script_destroys_only_its_subgroup_goes_on_generating_and_just_exits(device, tmp_path, expected):
    graphs = dict.fromkeys(("subgroup", "world", "world again"), True)
    check_story(script.destroy_a_subgroup_then_exit, device, tmp_path, expected, graphs)


def test_a_script_runs_a_batcher_and_ends(device, tmp_path, expected):
    arguments = [script.batch_then_destroy_all.__name__, (tmp_path / "store").as_uri()]
    for output in run_script(script.__name__, arguments, device, tmp_path, timeout=2 * script.HANG):
        [call] = [json.loads(line.partition(script.MARK)[2]) for line in output.splitlines() if script.MARK in line]
        assert call["tokens"] == [row[5:] for row in expected], output
        assert bool(call["replays"]) == (device.type == "cuda"), output
