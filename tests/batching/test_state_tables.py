"""The slots of recurrent states, with no model. The make-believe device also notes what each slot has seen."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.state_tables import LEAST_SLOTS, StateTables
from ds_ops.cache.pages import NO_PAGE, PAGE_SIZE
from tests.batching.test_scheduler import Rig, served


class StateRig(Rig):
    def __init__(self, pages, slots, windows=(None,), prefix_cache=True, **limits):
        super().__init__(pages, windows, prefix_cache, **limits)
        self.scheduler.tables = StateTables(pages, slots, windows, prefix_cache)
        self.pool = self.scheduler.tables.slots
        self.states = {}  # by slot: the weights and the tokens that it has seen
        self.passes = 0

    def run(self, plan):
        fed, place, runs = dict(plan.fed), 0, []
        for sequence, start, count in zip(plan.sequences, plan.starts, plan.counts, strict=True):
            place += count
            text = [*sequence.tokens, *([self.flight[1][fed[place - 1]]] if place - 1 in fed else [])]
            runs.append((self.slots_of(sequence, text[:start]), text[: start + count]))
        self.write(runs)
        self.passes += 1
        return super().run(plan)

    def run_round(self, plan, drafts, draw):
        """The states take the accepted tokens, and stay as they are if there are none."""
        sequences = [each for each in plan.sequences if each in self.open]
        before = [(self.slots_of(each, each.tokens[:-1]), len(each.tokens)) for each in sequences]
        super().run_round(plan, drafts, draw)
        pairs = zip(sequences, before, strict=True)
        self.write([(slots, each.tokens[:-1]) for each, (slots, length) in pairs if len(each.tokens) > length])

    def slots_of(self, sequence, stored):
        source, target = sequence.source_slot, sequence.target_slot
        assert NO_PAGE not in (source, target)
        assert not stored or self.states[source] == (self.weights, tuple(stored)), "it reads a stale state"
        assert self.pool._users[target] == 1 and target not in self.pool._keys, "it writes what others may read"
        return source, target

    def write(self, runs):
        readers = Counter(slot for slots, _ in runs for slot in set(slots))
        for (_, target), tokens in runs:
            assert readers[target] == 1
            self.states[target] = self.weights, tuple(tokens)

    def check_pages(self):
        super().check_pages()
        pool, scheduler = self.pool, self.scheduler
        used = Counter(slot for each in scheduler.running for slot in {each.source_slot, each.target_slot})
        assert sorted([*used, *pool._empty, *pool._idle]) == list(range(pool.size))
        assert pool._users == [used[slot] for slot in range(pool.size)]
        assert {slot: key for key, slot in pool._pages.items()} == pool._keys
        assert all(each.source_slot == each.target_slot == NO_PAGE for each in scheduler.waiting)


@settings(max_examples=100)
@given(
    st.integers(0, 10**6),
    st.sampled_from([(None,), (None, 20)]),
    st.sampled_from([0, 3, 12, 100]),
    st.sampled_from([LEAST_SLOTS, 3, 5, 40]),
    st.sampled_from([True, True, False]),
    st.fixed_dictionaries(
        {
            "max_running": st.sampled_from([1, 3, 100]),
            "step_tokens": st.sampled_from([4, 7, 40, 300]),
            "costly_length": st.sampled_from([20, 10**6]),
            "busy_running": st.sampled_from([1, 128]),
        }
    ),
    st.sampled_from([(0,), (0, 1, 3, 20), (7,)]),
)
def test_no_slot_is_read_stale_written_while_shared_or_leaked_and_every_sequence_ends(
    seed, windows, spare, slots, cached, limits, drafts
):
    draw = random.Random(seed)
    rig = StateRig(PageTables(1, windows, False).needed_for(150) + spare, slots, windows, cached, **limits)
    stems, sequences = [[draw.randrange(3) for _ in range(110)] for _ in range(2)], []
    for _ in range(70):
        chance = draw.random()
        if chance < 0.15:
            stem = draw.choice([*stems, *(each.tokens.tolist() for each in sequences[-2:])])
            prompt = stem[: draw.choice([draw.randint(0, 110), 110])] + [
                draw.randrange(3) for _ in range(draw.randint(1, 5))
            ]
            sequences.append(rig.add(prompt, draw.randint(1, 35), draw.random() < 0.2))
        elif chance < 0.19 and rig.open:
            rig.remove(draw.choice(rig.open))
        elif chance < 0.2:
            rig.change_weights()
        else:
            rig.step(draw.choice(drafts), draw)
    rig.drain()
    assert rig.pool.available == slots and rig.scheduler.tables.pool.available == rig.scheduler.tables.pool.size


def test_a_chats_next_turn_finds_the_answer_or_else_the_prompt_but_for_its_ending():
    rig = StateRig(100, 8, step_tokens=300)
    first = served(rig, range(100), 40)
    assert served(rig, [*first.tokens, 1, 2]).cached_tokens == 128
    # A template may drop the answer's reasoning, and the last tokens of the prompt with it.
    assert served(rig, [*range(95), *[0] * 20]).cached_tokens == 80


def test_a_long_answer_keeps_one_state():
    rig = StateRig(100, 20)
    served(rig, [0], 200)
    assert len(rig.pool._keys) == 1


def test_the_second_request_with_a_system_prompt_keeps_its_state_for_all_later_ones():
    rig = StateRig(200, 8, step_tokens=300)
    found = [served(rig, [*range(100), *[number] * 50]).cached_tokens for number in range(4)]
    assert found == [0, 0, 96, 96]


def test_requests_that_arrive_together_compute_their_prefix_about_once():
    rig = StateRig(1000, 64, step_tokens=32)
    for number in range(20):
        rig.add([*range(512), number], 2)
    rig.drain()
    assert rig.computed <= 512 + 20 * (2 + PAGE_SIZE)


@pytest.mark.parametrize(("length", "prefix_cache", "passes"), [(60, True, 1), (200, False, 1), (200, True, 2)])
def test_a_prompt_takes_a_pass_more_only_to_keep_a_state_that_saves_much(length, prefix_cache, passes):
    rig = StateRig(100, 8, prefix_cache=prefix_cache, step_tokens=300)
    served(rig, range(length))
    assert rig.passes == passes and len(rig.pool._keys) == passes - 1


def test_as_many_sequences_run_as_there_are_slots():
    rig = StateRig(100, 3)
    for number in range(5):
        rig.add([number], 40)
    assert [len(rig.step().sequences) for _ in range(35)] == [3] * 35
    rig.drain()
    assert not rig.scheduler.preemptions
