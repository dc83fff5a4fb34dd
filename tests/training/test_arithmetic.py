"""Training computes what drafting will: against the untouched target, and the drafter's own `forward` on pages."""

import copy
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ds_ops import GlideInput, GlideLlamaForCausalLM
from ds_ops.models.compat import CACHE_NAME
from ds_ops.training import loss, samples
from ds_ops.training.acceptance import Judge
from ds_ops.training.blocks import drafter_states, importance
from ds_ops.training.corpus import Examples, FileCorpus, Rows
from ds_ops.training.drafter import drafter_config, new_drafter
from ds_ops.training.hyperparameters import Settings
from ds_ops.training.learner import Learner
from ds_ops.training.optimizers import Muon
from ds_ops.training.samples import SampleCorpus
from ds_ops.training.target import Target
from ds_ops.training.vocabulary import head_size, likeliest_tokens
from tests.models.twins import assert_same_logits, random_model, token_ids

LENGTH = 16  # one page
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """A GPU trains in bfloat16, whose noise would hide a key too many."""
    monkeypatch.setattr(loss, "_GPU_DTYPE", torch.float32)


def models(family, device, layers=1, **options):
    untouched = random_model(family, **options)
    target = Target(copy.deepcopy(untouched), None, device)
    config = drafter_config(target, Settings(target="", layers=layers), LENGTH, glimpse=True)
    config.initializer_range = 0.1
    return untouched.to(device), target, GlideLlamaForCausalLM(config).to(device)


def pages(untouched, ids, keys):
    """The first `keys` of each sequence, in a page of its own."""
    last = untouched(ids, use_cache=True)[CACHE_NAME].layers[-1]
    table = torch.arange(len(ids), device=ids.device, dtype=torch.int32)
    return GlideInput(table[:, None], last.keys, last.values, torch.full_like(table, keys))


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"rope_parameters": YARN}), ("gpt_neox", {}), ("gptj", {}), ("gpt2", {}), ("gemma3_text", {})],
)
@torch.no_grad()
def test_a_block_sees_what_a_round_of_drafting_sees(device, family, options):
    untouched, target, drafter = models(family, device, layers=2, **options)
    ids = token_ids(2, LENGTH, device)
    for offset, starts in [(0, [0, 5, 10, 15]), (3, [0, 3, 8, 13])]:
        cache, rounds = None, []
        for start, block in zip(starts, ids.tensor_split(starts[1:], 1), strict=True):
            output = drafter(block, glide_input=pages(untouched, ids, start), use_cache=True, **{CACHE_NAME: cache})
            cache = output[CACHE_NAME]
            rounds.append(output.logits)
        states = drafter_states(drafter, ids, target.read(ids), target.rotation(LENGTH), offset)
        assert_same_logits(drafter.lm_head(states), torch.cat(rounds, 1))


@pytest.mark.parametrize("family", ["gemma2", "gptj"])  # a softcap, and a bias
@pytest.mark.parametrize("every", [1, 3])
def test_the_gradients_are_those_of_cross_entropy_against_the_targets_distribution(device, monkeypatch, family, every):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", {device.type: 1})  # 64 tokens at a time
    untouched, target, _ = models(family, device)
    ids, tokens = token_ids(5, LENGTH, device), torch.arange(0, 97, every, device=device)
    weights = (ids % 3).float()
    state = torch.randn(5, LENGTH, 8, device=device, requires_grad=True)
    head = torch.randn(len(tokens), 8, device=device, requires_grad=True)
    loss.backward(target.head_for(tokens if every > 1 else None), target.read(ids).hidden, weights, state, head)

    wanted = untouched(ids).logits.detach().double()[..., tokens].softmax(2)
    entropies = -(wanted * (state.double() @ head.double().T).log_softmax(2)).sum(2)
    expected = torch.autograd.grad((entropies * weights).sum() / weights.sum(), (state, head))
    torch.testing.assert_close((state.grad, head.grad), expected, rtol=1e-4, atol=1e-6)


def test_a_place_counts_less_the_later_it_is_in_its_block(device):
    drafter, counted = models("llama", device)[2], torch.arange(9, device=device)[None] > 0
    expected = [0, 0.75**4, 1, 0.75, 0.75**2, 0.75**3, 0.75**4, 1, 0.75]
    assert importance(drafter, counted, offset=2)[0].tolist() == pytest.approx(expected)


def test_muon_settles_on_the_steps_of_torchs(device):
    torch.manual_seed(0)
    ours = [torch.randn(shape, device=device) for shape in [(16, 48), (48, 16), (24, 16)]]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    muon = Muon([{"params": ours, "lr": 0.1, "steps": 10**6}])
    reference = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        muon.step()
        reference.step()
    for mine, other, before in zip(ours, theirs, start, strict=True):
        assert (mine - other).norm() < 0.02 * (other - before).norm()  # torch's rounds to bfloat16 fifteen times


@torch.no_grad()
def test_a_small_head_has_the_end_tokens_and_those_that_the_target_expects_in_most_sequences(device):
    untouched, target, _ = models("llama", device, initializer_range=0.5)
    ids = token_ids(6, LENGTH, device)
    counted = ids % 4 > 0
    ranking = (untouched(ids).logits.softmax(2) * counted[..., None]).sum(1).clamp(max=1).sum(0).argsort().tolist()
    target.model.config.eos_token_id, target.model.generation_config.eos_token_id = ranking[0], [ranking[1], 1000]
    batches = [Examples(Rows(*rows), target.read(rows[0])) for rows in zip(ids.split(4), counted.split(4), strict=True)]
    assert likeliest_tokens(target, batches, 20).tolist() == sorted(ranking[:2] + ranking[-18:])


@pytest.mark.parametrize(
    ("whole", "wanted", "size"),
    [(16384, None, None), (49152, None, 16384), (128256, None, 32000), (49152, 49152, None), (97, 30, 30)],
)
def test_the_size_of_the_head_follows_the_targets_vocabulary(whole, wanted, size):
    target = SimpleNamespace(head=SimpleNamespace(vocabulary=whole), end_tokens=lambda: [2])
    assert head_size(target, wanted) == size


def test_a_pool_uses_each_sample_six_times_with_the_targets_reading_of_it(device, monkeypatch):
    monkeypatch.setitem(samples._MOST_ROWS, device.type, 4)
    monkeypatch.setitem(samples._POOLED_DRAWS, device.type, 3)
    monkeypatch.setattr(samples, "CHUNK_TOKENS", 3 * LENGTH // 2)  # a draw is read in two uneven pieces
    target = models("llama", device)[1]
    corpus, resumed = (SampleCorpus(target, LENGTH, batch_size=2, held_out=2, seed=0, steps=None) for _ in range(2))
    steps = [corpus.examples(step) for step in range(60)]  # five periods, through which seven draws pass

    uses = Counter(tuple(row) for examples in steps for row in examples.rows.ids.tolist())
    assert Counter(uses.values()) == {2: 8, 4: 8, 6: 12}  # the first draws and the last stay for fewer periods
    assert not uses.keys() & set(map(tuple, corpus.held_out.ids.tolist()))
    for rows, reading in steps[::7]:
        for found, expected in zip(reading, target.read(rows.ids), strict=True):
            assert_same_logits(found, expected)
    assert torch.equal(resumed.examples(41).rows.ids, steps[41].rows.ids)


def test_a_step_does_not_wait_for_the_gpu(device, monkeypatch):
    monkeypatch.setattr(loss, "_GPU_DTYPE", torch.bfloat16)
    target, settings, tokens = models("llama", device)[1], Settings(target="", steps=9), torch.arange(0, 96, 2)
    corpus, rotation = SampleCorpus(target, 64, 64, held_out=2, seed=0, steps=4), target.rotation(64)
    started = new_drafter(drafter_config(target, settings, 64, True, len(tokens)), tokens, target, corpus.held_out, 0)
    learner = Learner(*started, target, mock.Mock(), None, settings)
    before = copy.deepcopy(dict(learner.drafter.named_parameters()))
    try:
        for step in range(3):
            learner.backward(corpus.examples(step), rotation)
            learner.update(0)
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    learner.check_finite()
    assert not [name for name, weight in learner.drafter.named_parameters() if torch.equal(weight, before[name])]


@pytest.mark.parametrize("tokens", [None, [0, 2]])
@torch.no_grad()
def test_on_greedy_text_the_tokens_per_pass_are_those_of_real_drafting(device, tokens):
    # With so few tokens, and so erratic a target, a random drafter is often right and often wrong.
    untouched, target, drafter = models("llama", device, vocab_size=3, initializer_range=0.5, pad_token_id=None)
    if tokens:
        drafter.draft_vocabulary = torch.tensor(tokens, device=device)
        drafter.lm_head.weight = torch.nn.Parameter(drafter.lm_head.weight[tokens])
    prompts = torch.cartesian_prod(*[torch.arange(3, device=device)] * 2)
    text = untouched.generate(prompts, attention_mask=torch.ones_like(prompts), max_length=LENGTH + 1, do_sample=False)
    passes = 0
    for row in text:
        start, cached = 1, pages(untouched, row[None, :LENGTH], 0)
        while start < LENGTH:
            cached.sequence_lengths[0], known = start, row[: start + 1]
            for wanted in row[start + 1 : start + 6]:
                draft = drafter(known[None], glide_input=cached).logits[0, -1].argmax()
                if draft != wanted:
                    break
                known = torch.cat([known, draft[None]])
            start, passes = len(known), passes + 1

    counted = (torch.arange(LENGTH) >= 1).expand(len(text), -1)
    found = Judge(target, Rows(text[:, :LENGTH].cpu(), counted))(drafter)
    assert 1.1 < found.tokens_per_pass == found.tokens / passes < 5
    assert found.tokens == 9 * 15


def test_an_epoch_has_each_token_of_a_file_once_unless_it_is_held_out():
    target = SimpleNamespace(device=torch.device("cpu"), read=lambda ids: None)
    corpus = FileCorpus(target, torch.arange(1, 401), start=[999], length=10, batch_size=7, held_out=16, seed=0)
    epochs = [[corpus.examples(step).rows for step in steps] for steps in (range(6), range(6, 12))]
    for epoch in epochs:
        ids, counted = map(torch.cat, zip(corpus.held_out, *epoch, strict=True))
        assert ids[counted].sort().values.tolist() == [*range(1, 401), *[999] * 45]
    assert len(corpus.held_out.ids) == 3
    assert not torch.equal(epochs[0][0].ids, epochs[1][0].ids)
