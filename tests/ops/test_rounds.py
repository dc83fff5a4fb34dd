"""The ops of a round of speculation, against plain Python on lists."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import ENDS, SEEN, Choice, Growth
from ds_ops.runtime.speculation.tree import Outline, new_tree
from tests.ops import test_tree
from tests.ops.test_choose import progress_of

SAMPLED = Choice(samples=True, penalty=1.7, temperature=0.8, top_k=40, top_p=0.95, seed=11)


def planted(histories, vocabulary, device, choice=None, size=1, longest_match=128):
    """Trees of up to 64 nodes, for sequences whose positions are their slots plus 3."""
    device, rows = torch.device(device), len(histories)
    progress = progress_of(torch.empty(rows, vocabulary, device=device), choice or Choice())
    progress = progress._replace(streams=torch.arange(rows, device=device).int())
    tree = new_tree(rows, Outline(63), max(map(len, histories)) + 64, device)
    for row, history in enumerate(histories):
        tree.history[row, : len(history)] = torch.tensor(history)
        progress.tokens[row], progress.lengths[row] = history[-1], len(history) - 1
        progress.positions[row] = len(history) + 2
        progress.marks[row, history[-1]] = SEEN
    tree.final_lengths.fill_(10**6)
    before = kernels.launches["tree"]
    ops.plant(progress, tree, size, longest_match)
    assert kernels.launches["tree"] - before == (device.type == "cuda")
    return progress, tree


def lay_out(tree, parents, tokens):
    """Gives every tree these parents. Returns each node's branch."""
    parents = [-1, *parents[1:]]
    tree.ancestors[:, : len(parents)] = test_tree.ancestors_of([parents], tree.ancestors.device)
    tree.tokens[:, 2 : 1 + len(parents)] = torch.tensor(tokens)[..., 1:]
    return [test_tree.branch(parents, node) for node in range(len(parents))]


def looked_up(history, count, longest_match):
    def run(end):
        pairs = list(zip(history[end::-1], history[::-1], strict=False))[:longest_match]
        return next((number for number, (one, other) in enumerate(pairs) if one != other), len(pairs))

    end, longer = max(range(len(history) - 1), key=lambda end: (run(end), end)), list(history)
    for number in range(count):
        longer.append(longer[end + 1 + number])
    return longer[len(history) :]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=40), min_size=1, max_size=3),
    st.sampled_from([1, 4, 63]),
    st.sampled_from([1, 2, 5, 128]),
)
def test_lookup_goes_on_from_the_longest_and_latest_match(device, histories, count, longest_match):
    _, tree = planted(histories, 3, device, size=1 + count, longest_match=longest_match)
    for row, history in enumerate(histories):
        assert tree.tokens[row, : 2 + count].tolist() == history[-2:] + looked_up(history, count, longest_match)
        assert tree.positions[row, : 2 + count].tolist() == list(range(len(history) + 1, len(history) + 3 + count))
        assert tree.slots[:, row].tolist() == list(range(len(history) - 2, len(history) + 63))
        assert tree.ancestors[row, count].item() % 2**64 == 2 ** (count + 1) - 1


def test_lookup_finds_a_long_match_far_back_among_shorter_ones(device):
    history = random.Random(0).choices(range(4), k=5000)
    _, tree = planted([history + history[100:140]], 4, device, size=9)
    assert tree.tokens[0, 2:10].tolist() == history[140:148]


@pytest.mark.parametrize("vocabulary", [97, 20_001])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("choice", [Choice(penalty=3.0, least_length=4), SAMPLED], ids=["greedy", "sampled"])
def test_a_nodes_first_offer_is_the_choice_of_a_sequence_that_got_there(device, vocabulary, count, choice):
    torch.manual_seed(0)
    progress, tree = planted([[1, 2], [3, 4, 5]] * 6, vocabulary, device, choice)
    tokens = [0, 10, 11, 12, 13, 14]
    branches = lay_out(tree, [0, 0, 0, 1, 3, 2], tokens)
    progress.marks[:, 15] = ENDS
    logits = torch.randn(12, 6, vocabulary, device=device) * 0.3
    logits[:, :, 10:16] += torch.tensor([6, 5.8, 5.6, 5.4, 4, 7], device=device)  # so that each mark shows
    ops.offer(logits[:, 1:], progress, tree, 1, count)
    for node, branch in list(enumerate(branches))[1:]:
        there = progress._make(field.clone() for field in progress)._replace(log=progress.log)
        there.lengths.add_(len(branch) - 1)
        there.marks[:, [tokens[each] for each in branch[1:]]] |= SEEN
        ops.choose(logits[:, node], there)
        assert tree.offers[:, node, 0].tolist() == there.tokens[:, 0].tolist()
    assert len(set(tree.offers[:, 1:6, 0].flatten().tolist())) > 2


@pytest.mark.parametrize("outputs", [50, 9001, 500_001])
def test_offers_are_the_likeliest_tokens_of_a_small_head_with_their_chances(device, outputs):
    torch.manual_seed(0)
    progress, tree = planted([[1, 2], [3, 4]], 2 * outputs, device)
    some = torch.randperm(2 * outputs)[:outputs].sort().values.int().to(device)
    logits = 4 * torch.randn(2, 1, outputs, device=device)
    tree.chances[:, 0] = 0.5
    ops.offer(logits, progress, tree, 0, 8, some)
    chances, places = logits[:, 0].double().softmax(1).topk(8)
    assert tree.offers[:, 0].tolist() == some[places].tolist()
    torch.testing.assert_close(tree.offer_chances[:, 0].double(), chances / 2, rtol=1e-3, atol=0)


@pytest.mark.parametrize("vocabulary", [97, 40_001])
def test_a_small_head_draws_what_the_whole_one_would_among_its_tokens(device, vocabulary):
    torch.manual_seed(0)
    some = torch.randperm(vocabulary)[: vocabulary // 3].sort().values.to(device)
    part = torch.randn(30, len(some), device=device)
    whole = torch.full((30, vocabulary), -torch.inf, device=device).index_copy(1, some, part)
    (ours, tree), (theirs, _) = (planted([[1, 2]] * 30, vocabulary, device, SAMPLED) for _ in range(2))
    ours.marks[:, some[::2]] = theirs.marks[:, some[::2]] = SEEN
    ops.offer(part[:, None], ours, tree, 0, 3, some.int())
    ops.choose(part, ours, some.int())
    ops.choose(whole, theirs)
    assert ours.tokens[:, 0].tolist() == theirs.tokens[:, 0].tolist() == tree.offers[:, 0, 0].tolist()
    assert torch.equal(ours.marks, theirs.marks)


@pytest.mark.parametrize("choice", [Choice(), SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("logit", [torch.nan, -torch.inf, torch.inf])
def test_a_broken_drafter_still_gives_a_tree_of_the_models_tokens(device, choice, count, logit):
    progress, tree = planted([[1, 2]], 6, device, choice)
    ops.offer(torch.full((1, 1, 6), logit, device=device), progress, tree, 0, count)
    ops.grow(progress, tree, Growth(0, 1, 10, count))
    assert set(tree.tokens[0, :12].tolist()) <= set(range(6))
    assert tree.ancestors[0, 1:11].tolist() == [1 + 2**node for node in range(1, 11)]


@settings(max_examples=25)
@given(st.integers(1, 6), st.integers(1, 57), st.booleans())
def test_a_tree_grows_by_its_trunk_and_then_by_the_likeliest_offers(device, drafts, others, has_branches):
    outline, draw = Outline(drafts, others, has_branches).with_drafts(drafts), random.Random(others)
    progress, tree = planted([[1, 2]], 1000, device)
    nodes, offers, taken = [(2, [0])], [], ()
    for growth in outline.growths():
        assert growth.size == len(nodes)
        for node in range(growth.first, growth.size):
            own = [(draw.random(), 8 * node + place, node) for place in range(growth.offers)]
            tree.offer_chances[0, node, : len(own)] = torch.tensor([chance for chance, _, _ in own])
            tree.offers[0, node, : len(own)] = torch.tensor([token for _, token, _ in own])
            offers += own
        ops.grow(progress, tree, growth)
        offers.sort(key=lambda offer: (offer[1] != 8 * growth.first, -offer[0]))
        for _ in range(growth.added):
            chance, token, parent = taken = offers.pop(0) if offers else (0, *taken[1:])
            assert tree.chances[0, len(nodes)].item() == pytest.approx(chance)
            nodes.append((token, [*nodes[parent][1], len(nodes)]))
    assert len(nodes) == outline.size and max(len(branch) for _, branch in nodes) == 1 + drafts
    for node, (token, branch) in enumerate(nodes):
        assert (tree.tokens[0, 1 + node], tree.positions[0, 1 + node]) == (token, 3 + len(branch))
        assert tree.ancestors[0, node].item() % 2**64 == sum(1 << each for each in branch)


@settings(max_examples=80)
@given(st.sampled_from([1, 2, 7, 33, 64]), st.integers(0, 2**20), st.sampled_from([0, 1, 3, 99]), st.booleans())
def test_any_tree_is_accepted_as_far_as_plain_steps_would_agree(device, size, seed, room, has_end):
    draw, end = random.Random(seed), 2 if has_end else None
    parents = [0] + [draw.randrange(max(node - draw.choice([1, 2, 64]), 0), node) for node in range(1, size)]
    tokens, followers = (draw.choices([0, 1, 2], [20, 3, 1], k=size) for _ in range(2))
    progress, tree = planted([[4, 3]], 5, device)
    branches = lay_out(tree, parents, tokens)
    tree.offers[0, :size, 0], tree.final_lengths[0] = torch.tensor(followers), 1 + room
    progress.marks[0, 2] = ENDS * has_end
    tree.rounds.fill_(3)
    ops.accept(progress, tree, size)

    def is_right(branch):
        made = [followers[node] for node in branch[:-1]]
        return made == [tokens[node] for node in branch[1:]] and end not in made and len(made) < max(room, 1)

    branch = max(filter(is_right, branches), key=len)
    made = [followers[node] for node in branch][:room]
    assert tree.path[0].tolist() == branch + branch[-1:] * (64 - len(branch))
    assert tree.log[1, 0, : 1 + len(made)].tolist() == [len(made), *made] and tree.rounds.item() == 4
    assert tree.history[0, : 2 + len(made)].tolist() == [4, 3, *made]
    assert (progress.lengths.item(), progress.positions.item()) == (1 + len(made), 4 + len(made))
    assert (progress.tokens.item(), progress.finished.item()) == ([3, *made][-1], end in made)
    assert set((progress.marks[0] & SEEN).nonzero()[:, 0].tolist()) == {3, *made}
