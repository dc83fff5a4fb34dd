"""The number of drafts follows what they gain and what they cost. The clock here is a formula."""

import copy
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ds_ops
from ds_ops.runtime.speculation import round as rounds
from ds_ops.runtime.speculation.pacer import Pacer
from tests.models.twins import left_padded, token_ids
from tests.runtime.test_speculation import akin, glide, pair, speculated
from tests.runtime.test_steps import as_on_a_gpu  # noqa: F401


def cost(drafts, per_draft):
    return 1 + per_draft * (drafts + 1) if drafts else 1


def speed(pacer, tokens, rate, per_draft, load=0, seed=0):
    """Against plain steps, for drafts that are each right at that rate."""
    draw, made, time = random.Random(seed), 0, 0
    while made < tokens:
        drafts = pacer.choose(load)
        accepted = next((number for number in range(drafts) if draw.random() >= rate), drafts)
        pacer.note_time(load, drafts, cost(drafts, per_draft))
        if drafts:
            pacer.note_accepted(drafts, [accepted])
        made, time = made + 1 + accepted, time + cost(drafts, per_draft)
    return made / time


def best_speed(rate, per_draft):
    return max(sum(rate**depth for depth in range(drafts + 1)) / cost(drafts, per_draft) for drafts in range(8))


@settings(max_examples=40)
@given(st.floats(0, 1), st.floats(0.01, 1))
def test_the_pace_comes_close_to_the_best_fixed_number(rate, per_draft):
    assert speed(Pacer(7), 6000, rate, per_draft) > 0.92 * best_speed(rate, per_draft)


@pytest.mark.parametrize("per_draft", [0.02, 0.1, 0.3])
def test_a_drafter_that_never_agrees_costs_little_even_in_a_short_call(per_draft):
    pacer = Pacer(7)
    for _ in range(2):
        assert speed(pacer, 128, 0, per_draft) > 0.95
        pacer.restart()


def test_hope_alone_never_tries_more_than_one_draft():
    pacer = Pacer(7)
    for _ in range(5):
        speed(pacer, 128, 0, 0.1)
        pacer.restart()
    assert pacer.needs_time(0, 2) and not pacer.needs_time(0, 1) and pacer.choose(0) == 0


def test_drafts_come_back_when_they_would_pay_again():
    pacer = Pacer(7)
    assert speed(pacer, 3000, 0, 0.1) > 0.985
    assert speed(pacer, 600, 0.9, 0.1) > 0.8 * best_speed(0.9, 0.1)


def test_each_load_has_its_own_pace():
    pacer = Pacer(7)
    for _ in range(2):
        assert speed(pacer, 1000, 0.6, 0.03, load="light") > 1.8
        assert speed(pacer, 1000, 0.6, 1.5, load="heavy") > 0.95


def test_a_stated_number_of_drafts_fixes_prompt_lookups_too(device, monkeypatch):
    monkeypatch.setattr(rounds, "Pacer", None)
    engine, untouched = pair(device)
    drafting = {"prompt_lookup_num_tokens": 5, "num_assistant_tokens": 3}
    speculated(engine, untouched, {"input_ids": token_ids(1, 4, device)}, drafting)
    assert "with 3 tokens from prompt lookup" in ds_ops.report(engine).loop


def follow(monkeypatch, counts):
    class Scripted(Pacer):
        def restart(self):
            super().restart()
            self.script = itertools.cycle(counts)

        def choose(self, load):
            return next(self.script)

    monkeypatch.setattr(rounds, "Pacer", Scripted)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("source", ["chain", "leaves", "branches", "glide", "lookup"])
def test_any_changes_of_pace_give_the_plain_tokens(device, monkeypatch, source):
    follow(monkeypatch, random.Random(1).choices([0, 0, 0, 1, 2, 3, 5], k=40))
    engine, untouched = pair(device, "gemma3_text")
    drafting = {"leaves": {"cape": True}, "branches": {"num_tree_tokens": 30}}.get(source, {})
    drafting["assistant_model"] = glide(2) if source == "glide" else akin(untouched)
    for lengths in ([7, 1, 4], [2] * 8 + [5] * 3):
        options = {"repetition_penalty": 1.2, "eos_token_id": [3, 11]}
        own = {"prompt_lookup_num_tokens": 5} if source == "lookup" else drafting
        inputs = left_padded(lengths, device) | options | {"max_new_tokens": 30}
        assert engine.generate(**inputs, **own).tolist() == untouched.generate(**inputs).tolist()
        assert ds_ops.report(engine).loop.endswith("one CUDA graph a round")


@pytest.mark.parametrize("tree", [{}, {"num_tree_tokens": 30}], ids=str)
def test_a_drafter_that_has_rested_has_missed_nothing(device, monkeypatch, tree):
    counts = [0, 0, 5, 0, 3, 0, 0, 0, 0, 5, 1, 0, 5]
    follow(monkeypatch, counts)
    engine, untouched = pair(device)
    tokens, drafting = len(counts) + sum(counts), {"assistant_model": copy.deepcopy(untouched), **tree}
    options = {"max_new_tokens": 1 + tokens, "eos_token_id": None}
    assert speculated(engine, untouched, left_padded([6, 1], device), drafting, **options) == tokens / len(counts)


@pytest.mark.parametrize(
    ("per_draft", "explicit", "least", "most"), [(0.05, None, 3, 6), (2, None, 1, 1.15), (2, 3, 3.9, 4)]
)
def test_generate_drafts_by_the_clock_unless_it_is_given_a_number(
    device, monkeypatch, per_draft, explicit, least, most
):
    class Clocked(Pacer):
        def note_time(self, load, drafts, seconds):
            assert 0 < seconds < 60
            super().note_time(load, drafts, cost(drafts, per_draft))

    monkeypatch.setattr(rounds, "Pacer", Clocked)
    engine, untouched = pair(device)
    drafting = {"assistant_model": copy.deepcopy(untouched), "num_assistant_tokens": explicit}
    options = {"max_new_tokens": 121, "eos_token_id": None}
    assert least <= speculated(engine, untouched, {"input_ids": token_ids(1, 4, device)}, drafting, **options) <= most
    assert ("up to" in ds_ops.report(engine).loop) == (explicit is None)
