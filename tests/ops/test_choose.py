"""The choice of a token against transformers' own logits processors in float64."""

import pytest
import torch
from transformers import generation as g

from ds_ops import ops
from ds_ops.ops import kernels
from ds_ops.options import ENDS, NO_TOKEN, SEEN, Choice, Progress

LENGTH = 10


def progress_of(logits, choice, marks=None):
    batch, device = len(logits), logits.device
    return Progress(
        torch.tensor(choice, dtype=torch.float64, device=device),
        torch.zeros(batch, 1, dtype=torch.int64, device=device),
        torch.full((batch, 1), 5, device=device),
        torch.full((batch,), LENGTH, dtype=torch.int32, device=device),
        torch.zeros(batch, dtype=torch.bool, device=device),
        torch.zeros(logits.shape, dtype=torch.uint8, device=device) if marks is None else marks.clone(),
        torch.zeros(2, batch, dtype=torch.int64, pin_memory=device.type == "cuda"),
    )


def choose(logits, progress):
    before = kernels.launches["choose"]
    ops.choose(logits, progress)
    assert kernels.launches["choose"] - before == logits.is_cuda
    return progress.log[int(progress.lengths[0]) % 2].clone()


def distribution(logits, choice, seen):
    steps = [g.RepetitionPenaltyLogitsProcessor(choice.penalty), g.TemperatureLogitsWarper(choice.temperature)]
    steps += [g.TopKLogitsWarper(choice.top_k)] if choice.top_k else []
    steps += [g.TopPLogitsWarper(choice.top_p), g.MinPLogitsWarper(choice.min_p)]
    # On the logits' device, since top-p splits a tie as that device's sort orders it.
    return g.LogitsProcessorList(steps)(seen[None].to(logits.device), logits[None].double()).softmax(1)[0].cpu()


def assert_drawn_from(counts, probabilities):
    """Pearson's test on runs of tokens that each expect 50 draws or so, failing a right sampler once in a million."""
    assert not counts[probabilities == 0].any()
    expected, order = (probabilities * counts.sum()).sort(descending=True)
    assert (counts[order][expected > 20] > 0).all()
    runs = ((expected.cumsum(0) - expected) / 50).long().unique_consecutive(return_inverse=True)[1]
    runs = runs.clamp(max=max(int(runs[expected > 0].max()) - 1, 1))  # the last run is a stub
    expected, found = (torch.bincount(runs, weights) for weights in (expected, counts[order].double()))
    statistic = ((found - expected) ** 2 / expected)[expected > 0].sum()
    freedom = torch.tensor(max(int((expected > 0).sum()) - 1, 1))
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [1, 97, 4097, 50257, 262144])
def test_greedy_takes_the_first_of_the_best_tokens(device, dtype, vocabulary):
    logits = torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    logits[1] = logits[1].round().clamp(max=1)
    logits[2] -= 100
    logits[3, -1] = 9
    expected = [row.index(max(row)) for row in logits.double().tolist()]
    assert choose(logits, progress_of(logits, Choice())).tolist() == expected


SAMPLERS = [
    {},
    {"temperature": 0.6, "top_k": 12},
    {"top_p": 0.7},
    {"top_p": 0.0},
    {"min_p": 0.08},
    {"top_k": 10**9, "top_p": 0.999999},
    {"temperature": 1e6, "top_k": 7},
    {"penalty": 1.7, "temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
]


@pytest.mark.parametrize("settings", SAMPLERS, ids=str)
@pytest.mark.parametrize(
    ("vocabulary", "dtype"), [(301, torch.float32), (301, torch.bfloat16), (9001, torch.bfloat16)], ids=str
)
def test_samples_have_the_distribution_of_transformers_processors(device, settings, vocabulary, dtype):
    torch.manual_seed(0)
    choice, logits = Choice(samples=True, seed=1234, **settings), 2 * torch.randn(vocabulary)
    if dtype is torch.bfloat16:
        logits = (2 * logits).round() / 2  # many ties, which top-k keeps and top-p splits
    seen = torch.cat([logits.topk(6).indices[::2], torch.arange(20)])
    draws = 100_000 if device.type == "cuda" else 3_000_000 // vocabulary
    batch = logits.to(device, dtype).expand(min(draws, 5000), -1).contiguous()
    marks = torch.zeros(batch.shape, dtype=torch.uint8, device=device).index_fill_(1, seen.to(device), SEEN)
    progress, counts = progress_of(batch, choice, marks), 0
    for _ in range(draws // len(batch)):
        counts += choose(batch, progress).bincount(minlength=vocabulary)
        progress.marks.copy_(marks)
    assert_drawn_from(counts, distribution(batch[0], choice, seen))


def test_the_statistical_test_notices_a_temperature_that_is_a_tenth_off():
    torch.manual_seed(0)
    logits = 2 * torch.randn(301, dtype=torch.float64)
    counts = (logits / 1.1).softmax(0).multinomial(10_000, replacement=True).bincount(minlength=301)
    with pytest.raises(AssertionError):
        assert_drawn_from(counts, logits.softmax(0))


@pytest.mark.parametrize("samples", [False, True])
def test_a_sequence_moves_on_ends_no_earlier_than_allowed_and_is_then_padded(device, samples):
    logits = torch.tensor([[0.0, 900, 300, 0], [0, 0, 300, 900]], device=device)
    marks = torch.tensor([[0, ENDS, 0, 0]] * 2, dtype=torch.uint8, device=device)
    progress = progress_of(logits, Choice(samples, least_length=LENGTH + 2, pad_token=77), marks)
    assert [choose(logits, progress).tolist() for _ in range(3)] == [[2, 3], [1, 3], [77, 3]]
    assert progress.finished.tolist() == [True, False]
    assert (progress.lengths.tolist(), progress.positions.tolist()) == ([LENGTH + 3] * 2, [[8], [8]])
    assert progress.tokens.tolist() == [[0], [3]]
    assert progress.marks[1].tolist() == [0, ENDS, 0, SEEN]


def test_a_chosen_token_is_penalised_from_then_on_whatever_its_sign(device):
    logits = torch.tensor([[4.0, 3, 1], [-2, -3, -5]], device=device)
    progress = progress_of(logits, Choice(penalty=2.0))
    assert [choose(logits, progress).tolist() for _ in range(3)] == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_scores_that_are_no_distribution_give_no_token_and_spoil_no_other_row(device, value):
    logits = torch.zeros(3, 5000, device=device)
    logits[0, 4000], logits[1, 17], logits[2] = value, 100, -torch.inf
    assert choose(logits, progress_of(logits, Choice(samples=True, top_p=0.9))).tolist() == [NO_TOKEN, 17, NO_TOKEN]


@pytest.mark.parametrize("vocabulary", [128256, 600_000])
def test_a_large_vocabulary_is_cut_to_the_same_tokens_wherever_they_lie(device, vocabulary):
    torch.manual_seed(0)
    logits, likely = torch.randn(vocabulary), [0, 70_001, vocabulary - 1, 2048, 99_999]
    logits[likely] = torch.tensor([9.0, 8.9, 8.8, 8.0, 7.0])
    batch = logits.to(device).expand(40 if device.type == "cuda" else 8, -1)
    progress = progress_of(batch, Choice(samples=True, top_k=5, top_p=0.8, seed=5))
    assert {token for _ in range(3) for token in choose(batch, progress).tolist()} == set(likely[:3])


@pytest.mark.parametrize("shift", [-3000, 3000])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5, "top_k": 4}, {"top_p": 0.8}, {"min_p": 0.2}], ids=str)
def test_a_few_tokens_that_hold_all_the_weight_are_drawn_by_it_however_far_from_zero(device, shift, settings):
    torch.manual_seed(0)
    vocabulary, draws = (50_257, 2000) if device.type == "cuda" else (1000, 500)
    logits, choice = torch.randn(vocabulary), Choice(samples=True, seed=7, **settings)
    logits[torch.randperm(vocabulary)[:6]] = torch.tensor([40, 39.75, 39.5, 39, 38, 37.5])
    batch = (logits + shift).to(device).expand(draws, -1)
    counts = choose(batch, progress_of(batch, choice)).bincount(minlength=vocabulary)
    assert_drawn_from(counts, distribution(batch[0], choice, torch.zeros(1, dtype=torch.int64)))
