"""Training computes what drafting will: against the untouched target, and the drafter's own `forward` on pages."""

import copy

import pytest
import torch

from ds_ops import GlideInput, GlideLlamaForCausalLM
from ds_ops.models.compat import CACHE_NAME
from ds_ops.training import loss
from ds_ops.training.acceptance import Judge
from ds_ops.training.blocks import drafter_states
from ds_ops.training.corpus import FileCorpus, Rows
from ds_ops.training.drafter import drafter_config
from ds_ops.training.hyperparameters import Settings
from ds_ops.training.target import Target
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


def test_the_gradients_are_those_of_cross_entropy_against_the_targets_distribution(device, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", {device.type: 1})  # 64 tokens at a time
    untouched, target, _ = models("gemma2", device)
    ids = token_ids(5, LENGTH, device)
    counted = ids % 3 > 0
    states = [torch.randn(5, LENGTH, 8, device=device, requires_grad=True) for _ in range(2)]
    heads = [torch.randn(97, 8, device=device, requires_grad=True) for _ in range(2)]
    loss.backward(target, target.read(ids).hidden, counted, states, heads)

    wanted = untouched(ids).logits.detach().double().softmax(2)[counted]
    for state, head in zip(states, heads, strict=True):
        entropy = -(wanted * (state.double() @ head.double().T).log_softmax(2)[counted]).sum(1).mean()
        expected = torch.autograd.grad(entropy, (state, head))
        torch.testing.assert_close((state.grad, head.grad), expected, rtol=1e-4, atol=1e-6)


@torch.no_grad()
def test_on_greedy_text_the_tokens_per_pass_are_those_of_real_drafting(device):
    # With so few tokens, and so erratic a target, a random drafter is often right and often wrong.
    untouched, target, drafter = models("llama", device, vocab_size=3, initializer_range=0.5, pad_token_id=None)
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
    corpus = FileCorpus(torch.arange(1, 401), start=[999], length=10, batch_size=7, held_out=16, seed=0)
    epochs = [[corpus.batch(step) for step in steps] for steps in (range(6), range(6, 12))]
    for epoch in epochs:
        ids, counted = map(torch.cat, zip(corpus.held_out, *epoch, strict=True))
        assert ids[counted].sort().values.tolist() == [*range(1, 401), *[999] * 45]
    assert len(corpus.held_out.ids) == 3
    assert not torch.equal(epochs[0][0].ids, epochs[1][0].ids)
