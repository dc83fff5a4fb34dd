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


def test_each_row_follows_its_own_settings(device):
    torch.manual_seed(0)
    logits, draws = 2 * torch.randn(97), 5000 if device.type == "cuda" else 1500
    seen = logits.topk(2).indices
    samplers = [Choice(samples=True, **SAMPLERS[index]) for index in (1, 2, 7)]
    kinds = [Choice(temperature=0.0), Choice(penalty=100.0), *samplers]
    choices = [kind._replace(seed=seed) for seed in range(draws) for kind in kinds]
    batch = logits.to(device).expand(len(choices), -1)
    marks = torch.zeros(batch.shape, dtype=torch.uint8, device=device).index_fill_(1, seen.to(device), SEEN)
    progress = progress_of(batch, choices, marks)
    greedy, penalised, *drawn = (
        choose(batch, progress._replace(streams=torch.zeros_like(progress.lengths))).view(draws, -1).T
    )
    assert set(greedy.tolist()) == {int(logits.argmax())}
    assert set(penalised.tolist()) == {int(logits.topk(3).indices[2])}
    for tokens, choice in zip(drawn, samplers, strict=True):
        assert_drawn_from(tokens.bincount(minlength=97), distribution(batch[0], choice, seen))


def test_each_row_has_its_own_least_length_and_pad_token(device):
    logits = torch.tensor([[0.0, 9, 3]] * 3, device=device)
    marks = torch.tensor([[0, ENDS, 0]] * 3, dtype=torch.uint8, device=device)
    choices = [Choice(pad_token=70), Choice(least_length=LENGTH + 2), Choice(pad_token=80)]
    progress = progress_of(logits, choices, marks)
    assert [choose(logits, progress).tolist() for _ in range(2)] == [[1, 2, 1], [70, 1, 80]]


@pytest.mark.parametrize("vocabulary", [301, 9001])
def test_a_rows_draws_depend_on_its_seed_stream_and_length_and_not_on_its_place(device, vocabulary):
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)).to(device)

    def drawn(*rows):
        batch = logits.expand(len(rows), -1)
        progress = progress_of(batch, [choice for choice, _ in rows])
        progress = progress._replace(streams=progress.lengths.new_tensor([stream for _, stream in rows]))
        return torch.stack([choose(batch, progress) for _ in range(6)], 1).tolist()

    own = Choice(samples=True, top_p=0.95, seed=2**52 + 1)
    (alone,) = drawn((own, 3))
    others = (Choice(), 3), (own._replace(seed=1), 3), (own, 4), (Choice(samples=True, top_k=9), 3)
    _, other_seed, other_stream, _, among_others = drawn(*others, (own, 3))
    assert among_others == alone
    assert len(set(alone)) > 3
    assert other_seed != alone and other_stream != alone


def test_rows_with_choices_of_their_own_and_no_streams_draw_apart_and_repeatably(device):
    logits = torch.zeros(20, 5000, device=device)
    first, again = (choose(logits, progress_of(logits, [Choice(samples=True, seed=9)] * 20)) for _ in range(2))
    assert torch.equal(first, again) and len(first.unique()) > 15


@pytest.mark.parametrize("is_vector", [True, False])
def test_the_fallback_draws_from_torchs_generator_for_one_shared_choice(monkeypatch, is_vector):
    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    logits, choice = torch.randn(7, 301), Choice(samples=True, seed=5)
    torch.manual_seed(1)
    expected = logits.softmax(1).multinomial(1)[:, 0]
    torch.manual_seed(1)
    assert torch.equal(choose(logits, progress_of(logits, choice if is_vector else [choice])), expected)


def test_choices_for_another_number_of_rows_are_refused_before_any_sequence_moves(device):
    logits = torch.zeros(3, 9, device=device)
    progress = progress_of(logits, [Choice()] * 2)
    with pytest.raises(ValueError, match=r"the choice must be .* \[3 or 1, 9\] .* not \[2, 9\]"):
        ops.choose(logits, progress)
    assert progress.lengths.tolist() == [LENGTH] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernel_allocates_nothing_for_scores_that_fit_in_shared_memory(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    logits = torch.randn(8, 16_000, device="cuda")
    progress = progress_of(logits, Choice(samples=True, top_p=0.9))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    ops.choose(logits, progress)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert progress.lengths.tolist() == [LENGTH + 1] * 8
