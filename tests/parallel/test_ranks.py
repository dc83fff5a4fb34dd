"""The harness itself: were its ranks not two processes in one group, the tests beside it would show nothing."""

import os

import pytest
import torch
from deepspeed import comm


def add_up(device):
    total = torch.tensor([comm.get_rank() + 1.0], device=device)
    comm.all_reduce(total)
    return os.getpid(), comm.get_rank(), total.item(), os.environ["DS_OPS_BACKEND"]


def refuse():
    raise KeyError(comm.get_rank())


def test_the_ranks_are_two_processes_in_one_group_on_the_tests_backend(ranks, device):
    first, second = ranks.run(add_up, device)
    backend = os.environ["DS_OPS_BACKEND"]
    assert len({os.getpid(), first[0], second[0]}) == 3
    assert (first[1:], second[1:]) == ((0, 3.0, backend), (1, 3.0, backend))


def test_each_ranks_exception_comes_back(ranks):
    assert [repr(error) for error in ranks.outcomes(refuse)] == ["KeyError(0)", "KeyError(1)"]
    with pytest.raises(KeyError, match="on rank 0"):
        ranks.run(refuse)
