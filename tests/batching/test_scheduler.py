"""The scheduler with no model. A make-believe device writes tokens to pages, and checks all that a pass would read."""

import random
from array import array
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops.batching.forecast import Forecast
from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.scheduler import IDLE_FACTOR, Limits, Scheduler
from ds_ops.batching.sequence import Sequence
from ds_ops.cache.pages import NO_PAGE, PAGE_SIZE, LayerGroups

WINDOWS = [(None,), (None, 20), (33, 33, None), (17,), (1, 16)]


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Rig:
    """Runs one plan ahead, as the loop does. A slot holds all that its K and V would depend on."""

    def __init__(self, pages, windows=(None,), prefix_cache=True, **limits):
        limits = Limits(**{"max_running": 100, "step_tokens": 64, "costly_length": 10**6} | limits)
        self.scheduler = Scheduler(PageTables(pages, windows, prefix_cache), limits)
        self.slots, self.weights, self.flight = {}, 0, None
        self.open, self.scored, self.computed = [], {}, 0

    def add(self, prompt, most, scores=False):
        sequence = Sequence(array("i", prompt), most, scores)
        self.scheduler.add(sequence)
        self.open.append(sequence)
        self.scored[sequence] = []
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def change_weights(self):
        self.land()
        self.scheduler.forget()
        self.weights += 1

    def step(self, drafts=0, draw=None):
        plan = self.scheduler.plan()
        assert plan or self.flight or not self.open, "the loop would spin"
        if drafts and plan and plan.is_decode and self.scheduler.make_round(plan, drafts):
            self.land()
            self.run_round(plan, drafts, draw)
            self.check_pages()
            return plan
        tokens = plan and self.run(plan)
        self.land()
        self.flight = plan and (plan, tokens)
        self.check_pages()
        return plan

    def drain(self):
        for _ in range(20_000):
            if not self.open:
                return
            self.step()
        raise AssertionError("a sequence starves")

    def run(self, plan):
        limits, windows = self.scheduler.limits, self.scheduler.tables.windows
        assert 0 < plan.tokens == sum(plan.counts) <= limits.step_tokens * IDLE_FACTOR
        assert len(self.scheduler.running) <= limits.max_running
        fed, place, writes, reads, texts = dict(plan.fed), 0, {}, [], {}
        for sequence, start, count in zip(plan.sequences, plan.starts, plan.counts, strict=True):
            place += count
            text = [*sequence.tokens, *([self.flight[1][fed.pop(place - 1)]] if place - 1 in fed else [])]
            assert start + count <= len(text) < sequence.limit
            length = len(sequence.tokens) + bool(self.flight and sequence in self.flight[0].drawing)
            assert plan.is_long == (length > (limits.restart_length or 10**9))
            texts[place - 1] = text
            for group, (window, table) in enumerate(zip(windows, sequence.tables, strict=True)):
                for position in range(max(start - (window or 10**9) + 1, 0), start + count):
                    slot = table[position // PAGE_SIZE], position % PAGE_SIZE
                    content = self.weights, plan.is_long, group, hash(tuple(text[: position + 1]))
                    assert slot[0] != NO_PAGE and (position < start or slot not in writes)
                    reads.append((slot, content)) if position < start else writes.update({slot: content})
        assert not fed and all(slot not in writes and self.slots[slot] == content for slot, content in reads)
        self.slots |= writes
        self.computed += plan.tokens
        for sequence, positions, first in plan.scoring:
            index = plan.sequences.index(sequence)
            assert first - sum(plan.counts[:index]) == positions.start - plan.starts[index] >= 0
            self.scored[sequence] += positions
        return [next_token(texts[place]) for place in plan.drawing_places]

    def run_round(self, plan, drafts, draw):
        """The drafts are random, so a third of them are right. A sequence may end at any token, or gain none."""
        scheduler = self.scheduler
        for sequence in [each for each in plan.sequences if each in self.open]:
            start, text = sequence.stored, [*sequence.tokens, *(draw.randrange(3) for _ in range(drafts))]
            assert start + 1 == sequence.length == len(sequence.tokens) and sequence.is_proven
            for group, (window, table) in enumerate(zip(scheduler.tables.windows, sequence.tables, strict=True)):
                for position in range(max(start - (window or 10**9) + 1, 0), len(text)):
                    slot = table[position // PAGE_SIZE], position % PAGE_SIZE
                    content = self.weights, plan.is_long, group, hash(tuple(text[: position + 1]))
                    if position >= start:
                        assert scheduler.tables.pool._users[slot[0]] == 1 and slot[0] not in scheduler.tables.pool._keys
                        self.slots[slot] = content
                    assert self.slots[slot] == content
            for _ in range(0 if draw.random() < 0.1 else scheduler.usable_drafts(sequence) + 1):
                assert plan.is_long == (len(sequence.tokens) > (scheduler.limits.restart_length or 10**9))
                sequence.tokens.append(next_token(sequence.tokens))
                if text[: len(sequence.tokens)] != sequence.tokens.tolist():
                    break
            scheduler.advance(sequence, len(sequence.tokens) - start - 1)
            assert len(sequence.tokens) <= sequence.limit
            if len(sequence.tokens) == sequence.limit or draw.random() < 0.05:
                self.remove(sequence)

    def land(self):
        (plan, tokens), self.flight = self.flight or (None, ()), None
        for sequence, token in zip(plan.drawing if plan else (), tokens, strict=True):
            if sequence in self.open:
                assert token == next_token(sequence.tokens)
                self.scheduler.tables.prove(sequence)
                sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.limit:
                    self.remove(sequence)

    def check_pages(self):
        scheduler, pool = self.scheduler, self.scheduler.tables.pool
        used = Counter(page for each in scheduler.running for table in each.tables for page in table if page != NO_PAGE)
        assert sorted([*used, *pool._empty, *pool._idle]) == list(range(pool.size))
        assert pool._users == [used[page] for page in range(pool.size)]
        assert {page: key for key, page in pool._pages.items()} == pool._keys
        assert set(pool._idle) <= set(pool._keys) and not set(pool._empty) & set(pool._keys)
        assert all(each in scheduler.running for each in scheduler.tables._unproven.values())
        assert not any(each.tables for each in scheduler.waiting)
        assert [*scheduler.running, *scheduler.waiting] == self.open


@settings(max_examples=150)
@given(
    st.integers(0, 10**6),
    st.sampled_from(WINDOWS),
    st.integers(0, 12),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "max_running": st.sampled_from([1, 3, 100]),
            "step_tokens": st.sampled_from([2, 7, 40, 300]),
            "costly_length": st.sampled_from([20, 10**6]),
            "busy_running": st.sampled_from([1, 128]),
            "restart_length": st.sampled_from([None, None, 32, 45]),
        }
    ),
    st.sampled_from([(0,), (0, 1, 3, 20), (7,)]),
)
def test_every_page_is_accounted_for_every_read_is_right_and_every_sequence_ends(
    seed, windows, spare, cached, limits, drafts
):
    draw = random.Random(seed)
    rig = Rig(PageTables(1, windows, False).needed_for(99) + spare, windows, cached, **limits)
    stems, scoring = [[draw.randrange(3) for _ in range(60)] for _ in range(2)], []
    for _ in range(60):
        chance = draw.random()
        if chance < 0.25:
            prompt = draw.choice(stems)[: draw.randint(0, 60)] + [draw.randrange(3) for _ in range(draw.randint(1, 5))]
            scores = draw.random() < 0.2
            sequence = rig.add(prompt, draw.randint(1, 35), scores)
            sequence.least_output = draw.choice([0, 35])
            scoring += [sequence] * scores
            stems.append(sequence.tokens.tolist())
        elif chance < 0.3 and rig.open:
            rig.remove(draw.choice(rig.open))
        elif chance < 0.32:
            rig.change_weights()
        else:
            rig.step(draw.choice(drafts), draw)
    rig.drain()
    assert rig.scheduler.tables.pool.available == rig.scheduler.tables.pool.size
    for sequence, positions in rig.scored.items():
        if len(sequence.tokens) > sequence.prompt_length:
            assert positions == (list(range(sequence.prompt_length - 1)) if sequence in scoring else [])


@pytest.mark.parametrize("length", range(13, 18))
def test_a_sequence_that_ends_before_its_round_publishes_no_page_that_the_round_would_have_filled(length):
    rig = Rig(10)
    first = rig.add([0] * length, 9)
    rig.step()
    assert rig.scheduler.make_round(rig.scheduler.plan(), 3)
    rig.land()
    rig.remove(first)
    assert served(rig, [*first.tokens, 1, 1]).cached_tokens == length // PAGE_SIZE * PAGE_SIZE


def served(rig, prompt, most=1):
    sequence = rig.add(prompt, most)
    rig.drain()
    return sequence


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_a_second_turn_finds_the_first_one_and_its_answer(windows):
    rig = Rig(100, windows)
    first = served(rig, range(40), 30)
    assert served(rig, [*first.tokens, 1, 2]).cached_tokens == 64
    assert served(rig, range(32)).cached_tokens == 16  # its last token must pass the model


def test_the_prefix_that_was_used_least_recently_is_evicted_and_from_its_end():
    rig = Rig(7)
    a, b, c = ([letter] * 33 for letter in range(3))
    for prompt in (a, b, a, c, [3] * 17):
        served(rig, prompt)
    assert [served(rig, prompt).cached_tokens for prompt in (a, c, b)] == [32, 32, 16]


def test_without_the_prefix_cache_nothing_is_found():
    rig = Rig(100, prefix_cache=False)
    assert [served(rig, range(50)).cached_tokens for _ in range(2)] == [0, 0]


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(1000, step_tokens=32)
    for number in range(20):
        rig.add([*range(512), number], 2)
    rig.drain()
    assert rig.computed == 512 + 20 * 2


def test_a_long_prompt_goes_in_chunks_that_shrink_and_every_decode_is_in_every_step():
    rig = Rig(1000, step_tokens=600, costly_length=1000)
    streams = [rig.add([number], 100) for number in range(5)]
    rig.step()
    long, chunks = rig.add([0] * 3000, 1), []
    while long.stored < 3000:
        plan = rig.step()
        assert plan.sequences == [*streams, long] and plan.tokens <= 600
        chunks.append(plan.counts[-1])
    assert chunks[0] == 595 and chunks[-2] == 256


@pytest.mark.parametrize("known_by", ["settings", "earlier outputs", "nothing"])
def test_a_busy_pool_takes_only_the_requests_that_it_can_hold_to_their_end(known_by):
    rig = Rig(51, prefix_cache=False, step_tokens=300, busy_running=2)
    if known_by == "earlier outputs":
        served(rig, [0], 49)
    for number in range(20):
        rig.add([number] * 32, 49).least_output = 49 if known_by == "settings" else 0
    assert len(rig.step().sequences) == (17 if known_by == "nothing" else 10)
    rig.drain()
    assert (rig.scheduler.preemptions > 0) == (known_by == "nothing")


def test_a_pool_that_is_not_busy_takes_requests_that_may_outgrow_it():
    rig = Rig(20)
    for number in range(4):
        rig.add([number], 300).least_output = 300
    assert len(rig.step().sequences) == 4


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=8), st.integers(0, 200))
def test_the_forecast_agrees_with_counting_pass_by_pass(lengths, free):
    *running, joining = (Sequence(array("i", [0] * prompt), output) for prompt, output in lengths)
    before = sum(prompt for prompt, _ in lengths[:-1])
    held = [sum(prompt + step for prompt, output in lengths if step < output) for step in range(lengths[-1][1])]
    assert Forecast(running, 30).has_room_for(joining, free) == (max(held) <= before + free)


def test_a_step_does_not_look_at_the_requests_that_wait_behind_the_first():
    class Untouchable:
        __slots__ = ()

    rig = Rig(100, max_running=2)
    for sequence in [Sequence(array("i", [1]), 9) for _ in range(3)] + [Untouchable() for _ in range(1000)]:
        rig.scheduler.add(sequence)
    assert len(rig.scheduler.plan().sequences) == 2


@given(st.lists(st.sampled_from([None, 512, 4096]), min_size=1, max_size=70))
def test_layers_of_one_window_fill_a_few_groups_and_no_two_share_a_place(windows):
    size, of_groups, places = LayerGroups.of(windows)
    assert [of_groups[group] for group, _ in places] == windows
    assert len(set(places)) == len(windows) and all(place < size for _, place in places)
    assert len(of_groups) <= 12 + len(set(windows)) - 1  # the last group of each window may be part empty
    assert len(set(windows)) > 1 or len(of_groups) == 1


def test_the_layers_of_gemma_4_31b_leave_no_place_of_a_page_empty():
    windows = [1024] * 5 + [None]
    at_a_place = [1] * 5 + [2]  # a global layer keeps half the bytes of a sliding one
    size, of_groups, _ = LayerGroups.of(windows * 10, at_a_place * 10, at_a_place * 10)
    assert size * len(of_groups) == 50 + 10 // 2
