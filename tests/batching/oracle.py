"""What the untouched model gives for one prompt alone."""

import random
from threading import Event

import torch

from tests.models.twins import VOCABULARY


def random_prompt(length, seed=0):
    draw = random.Random(f"{length} {seed}")
    return [draw.randrange(1, VOCABULARY) for _ in range(length)]


def alone(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logits_of(model, tokens):
    """[tokens, V], in float64."""
    return model(torch.tensor([tokens], device=model.device)).logits[0].double().cpu()


def assert_greedy(model, prompt, tokens):
    """One pass judges them all. A token may be the runner-up only where float32 cannot tell the two apart."""
    logits = logits_of(model, prompt + tokens)[len(prompt) - 1 : -1]
    gaps = logits.amax(1) - logits[range(len(tokens)), tokens]
    assert (gaps < 1e-4).all(), f"tokens {gaps.nonzero().flatten().tolist()} are not the model's"


def assert_pool_is_idle(batcher):
    """Once the loop has handled all that was sent to it."""
    settle(batcher)
    scheduler = batcher._loop.scheduler
    assert not scheduler.has_work and scheduler.tables.pool.available == scheduler.tables.pool.size
    if slots := getattr(scheduler.tables, "slots", None):
        assert slots.available == slots.size


def settle(batcher):
    handled = Event()
    batcher._loop.between_steps(handled.set)
    assert handled.wait(120)
