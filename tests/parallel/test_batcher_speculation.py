"""A Batcher's rounds on two real ranks."""

import copy
from unittest import mock

import pytest
import torch.distributed as dist

from ds_ops import Batcher, Sampling
from ds_ops.models.drafter import Drafter
from tests.batching.drafters import akin, assert_some_are_accepted, glide_for, paced, watching_drafts
from tests.batching.oracle import alone
from tests.batching.test_drafts import glide_drafts
from tests.loading.eagle_checkpoints import eagle_for
from tests.parallel.test_batcher import PROMPTS, split


def generate(engine, untouched, new_tokens, **drafting):
    """The Batcher, and on the first rank its drafts."""
    with (
        paced(0, 1, 3, 3),
        watching_drafts() as seen,
        Batcher(engine, cache_tokens=192, step_tokens=24, **drafting) as batcher,
    ):
        results = batcher.generate(PROMPTS, Sampling(max_new_tokens=new_tokens))
    assert [each.tokens for each in results] == [alone(untouched, each, new_tokens) for each in PROMPTS]
    assert bool(seen) == (dist.get_rank() == 0)
    return batcher, seen


def drafts_with_a_small_model(family, device):
    engine, untouched = split(family, device)
    batcher, seen = generate(engine, untouched, 20, drafter=akin(untouched, 0.04))
    if seen:
        assert_some_are_accepted(batcher)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_small_model_drafts_whole_on_each_rank(ranks, device, family):
    ranks.run(drafts_with_a_small_model, family, device)


def drafts_as_on_one_rank(folder, device):
    engine, untouched = split("llama", device)
    glide, eagle = glide_for(untouched), eagle_for(untouched)
    _, seen = generate(engine, untouched, 8, drafter=copy.deepcopy(glide))
    assert all(chain == glide_drafts(glide, untouched, text, len(chain)) for text, chain in seen)
    _, seen = generate(engine, untouched, 8, drafter=eagle.save(folder / str(dist.get_rank())))
    assert all(chain == eagle.drafts(untouched, text, len(chain)) for text, chain in seen)
    generate(engine, untouched, 20, prompt_lookup_num_tokens=3)


def test_glide_eagle_and_lookup_draft_as_on_one_rank(ranks, device, tmp_path):
    ranks.run(drafts_as_on_one_rank, tmp_path, device)


def drafts_differently_on_each_rank(device):
    engine, untouched = split("llama", device)
    logits = Drafter.logits
    with mock.patch.object(Drafter, "logits", lambda *each: logits(*each).roll(dist.get_rank(), 2)):
        batcher, seen = generate(engine, untouched, 20, drafter=untouched)
    assert batcher.draft_counts.accepted == sum(len(chain) for _, chain in seen)


def test_all_ranks_check_the_first_ones_drafts(ranks, device):
    ranks.run(drafts_differently_on_each_rank, device)
