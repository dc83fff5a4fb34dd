"""The pace of a Batcher's rounds, on a clock that the test moves."""

import random

import pytest

from ds_ops.batching.speculation import pace

STEP = 0.01


def speed_up(monkeypatch, acceptance, sizes, capture=0.06):
    """Against plain steps of the batch `sizes`, if each draft adds 8% to a step and each new shape needs a capture."""
    clock, draw, shapes, gained = [0.0], random.Random(0), set(), 0.0
    monkeypatch.setattr(pace, "perf_counter", lambda: clock[0])
    own = pace.LoopPacer(7)
    for size in sizes:
        load = pace.load_of(size, 0)
        if not (drafts := own.choose(load)):
            clock[0] += STEP
            gained += 1
            own.note_step(load)
            continue
        is_new = (size // 8, drafts) not in shapes
        shapes.add((size // 8, drafts))
        seconds = STEP * (1.05 + 0.08 * drafts) + capture * is_new
        rate = acceptance(clock[0])
        accepted = [next((place for place in range(drafts) if draw.random() >= rate), drafts) for _ in range(size)]
        clock[0] += seconds
        gained += 1 + sum(accepted) / size
        own.note_round(None if is_new else load, drafts, accepted, seconds)
    return gained * STEP / clock[0]


@pytest.mark.parametrize("sizes", [[1] * 3000, [size // 8 for size in range(2048, 8, -1)]], ids=["one", "dwindling"])
def test_a_drafter_that_never_agrees_costs_at_most_two_percent(monkeypatch, sizes):
    assert speed_up(monkeypatch, lambda _: 0, sizes) > 0.98


def test_a_good_drafter_is_not_held_back_by_its_captures(monkeypatch):
    assert speed_up(monkeypatch, lambda _: 0.8, [4] * 500) > 2


def test_drafts_come_back_when_they_pay_again(monkeypatch):
    assert speed_up(monkeypatch, lambda now: 0.8 * (now > 5), [16] * 3000) > 1.8
