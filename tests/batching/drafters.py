"""Drafters for a Batcher's tests, and ways to steer and watch its rounds."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import torch

import ds_ops
from ds_ops.batching import inputs
from ds_ops.batching.speculation.pace import LoopPacer


def akin(model, noise=0.08, seed=0):
    """A drafter that is often right."""
    drafter, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in drafter.parameters():
        change = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        parameter.data += noise * parameter.data.std() * change
    return drafter


def glide_for(target, layers=1, **options):
    """With random weights."""
    torch.manual_seed(3)
    config = target.config
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": config.vocab_size}
    sizes |= {"large_hidden_size": config.hidden_size, "large_num_attention_heads": config.num_attention_heads}
    sizes |= {"large_head_dim": config.head_dim, "num_hidden_layers": layers, "initializer_range": 0.2}
    return ds_ops.GlideLlamaForCausalLM(ds_ops.GlideLlamaConfig(**sizes | options)).eval().to(target.device)


def paced(*counts):
    """Each step drafts one of these counts, at random and whatever the clock says. With 0 a drafter falls behind."""
    draw = random.Random(0)
    return mock.patch.object(LoopPacer, "choose", lambda *_: draw.choice(counts))


@contextmanager
def watching_drafts():
    """A list that gains a sequence's tokens and the drafts after them, for each sequence of each round."""
    seen, round_draw = [], inputs.round_draw

    def watched(jobs, chains, *rest):
        seen.extend((job.tokens.tolist(), chain) for job, chain in zip(jobs, chains, strict=True) if chain)
        return round_draw(jobs, chains, *rest)

    with mock.patch.object(inputs, "round_draw", watched):
        yield seen


def assert_some_are_accepted(batcher, least=0.1):
    rounds, drafted, accepted = batcher.draft_counts
    assert 0 < rounds <= drafted and least * drafted < accepted < drafted
