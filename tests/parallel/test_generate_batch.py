"""`generate_batch` on two real ranks."""

import torch
import torch.distributed as dist

from tests.batching.oracle import alone
from tests.inject.test_generate_batch import PROMPTS, SAMPLED, assert_ran_on_a_batcher, batch, tokens_of
from tests.parallel.test_batcher import split


def batches_on_all_ranks(device):
    engine, untouched = split("llama", device)
    greedy = batch(engine, [*PROMPTS, []], record_timestamps=True)
    assert tokens_of(greedy) == [*(alone(untouched, x, 6) for x in PROMPTS), []]
    torch.manual_seed(dist.get_rank())
    drawn = batch(engine, config=SAMPLED)
    assert_ran_on_a_batcher(engine)
    return greedy, drawn


def test_every_rank_gets_the_first_ranks_outputs(ranks, device):
    first, second = ranks.run(batches_on_all_ranks, device)
    assert first == second
