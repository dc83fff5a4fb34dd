"""EAGLE-3 checkpoints load as they are published, and compute what their description says."""

import copy

import pytest
import torch

from ds_ops.cache.store import FixedStore
from ds_ops.inject.drafters import DrafterReader
from ds_ops.inject.tiers import fused_forward
from ds_ops.models.batch import LAST_TOKEN, Batch, Taps
from tests.loading.eagle_checkpoints import LAYOUTS, eagle_for, tapped_states
from tests.models.twins import inject, random_model, token_ids

VARIANTS = {
    "plain": {},
    "all tokens": {"draft_vocabulary": None},
    "own embedding": {"own_embedding": True},
    "the target's head": {"own_head": False, "draft_vocabulary": None},
    "rows of the target's head": {"own_head": False},
    "narrower": {"width": 64, "own_embedding": True},
    "biases": {"biases": True},
    "qwen3": {"head_norms": True},
    "window": {"window": 5},
    "rope": {"theta": 500.0, "slowdown": 4.0},
    "partial rope": {"rotated": 0.5},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm and norm_output": {"fc_norm": True, "norm_output": True},
    "two taps": {"taps": (2, 1)},
    "two layers": {"layers": 2},
}


class Pair:
    """A drafter as ds_ops reads it, with its target."""

    def __init__(self, drafter, model, device, dtype=torch.float32):
        self.model = inject(copy.deepcopy(model), device, dtype).module
        self.target = fused_forward(self.model).runner().decoder
        self.reader = DrafterReader()
        self.drafter = self.read(drafter)

    def read(self, drafter):
        return self.reader.read(drafter, self.model, self.target)

    def tapped(self, ids):
        eagle = self.drafter.eagle
        states = torch.empty(*ids.shape, eagle.merger.inputs, dtype=eagle.dtype, device=eagle.device)
        batch = batch_of(self.target, ids, 0, taps=Taps(eagle.taps, states), logit_rows=LAST_TOKEN)
        assert self.target(batch, store_for(self.target, len(ids))).shape[1] == 1
        return states

    def logits(self, ids, known):
        """Those of each entry from the last one with a state of the target's, which reads `known` tokens."""
        eagle, store = self.drafter.eagle, store_for(self.drafter.decoder, len(ids))
        states, logits = eagle.merge(self.tapped(ids[:, :known])), []
        eagle.remember(batch_of(eagle, ids[:, 1 : known - 1], 0, states=states[:, : known - 2]), store)
        states, start = states[:, known - 2 :], known - 2
        while (end := start + states.shape[1]) < ids.shape[1]:
            before = states.clone()
            rows = LAST_TOKEN if end % 2 else torch.tensor([end - start - 1], device=ids.device)
            following = eagle(
                batch_of(eagle, ids[:, start + 1 : end + 1], start, states=states, logit_rows=rows), store
            )
            assert torch.equal(states, before)
            logits.append(self.drafter.logits(following))
            states, start = following, end
        return torch.cat(logits, 1).cpu()


def store_for(decoder, sequences):
    return FixedStore([decoder.keeps.allocate(layer, sequences, 64) for layer in range(len(decoder.layers))])


def batch_of(decoder, ids, start, **fields):
    positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
    return Batch(ids, positions, start, decoder.rotations(positions), **fields)


def expected_logits(eagle, model, ids, known, tapped=None):
    eagle, ids, logits = eagle.double(), ids.cpu(), []
    states = eagle.merge((tapped_states(model, ids[:, :known], eagle.taps) if tapped is None else tapped).double())
    for end in range(known, ids.shape[1]):
        following, scores = eagle(states, ids[:, 1 : end + 1])
        states = torch.cat([states, following[:, -1:]], 1)
        logits.append(scores[:, -1:])
    return torch.cat(logits, 1)


def assert_computes(pair, eagle, model):
    ids = token_ids(2, 16, pair.target.device)
    expected = expected_logits(eagle, model, ids, 12)
    torch.testing.assert_close(pair.logits(ids, 12).double(), expected, rtol=2e-4, atol=2e-4)


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_computes_what_its_description_says(device, model, tmp_path, layout, variant):
    eagle = eagle_for(model, **VARIANTS[variant])
    pair = Pair(eagle.save(tmp_path, layout), model, device)
    assert_computes(pair, eagle, model)
    vocabulary = pair.drafter.vocabulary
    if eagle.draft_vocabulary is None:
        assert vocabulary is None
    else:
        assert (vocabulary.dtype, vocabulary.device) == (torch.int32, device)
        assert vocabulary.tolist() == eagle.tokens.tolist()


def test_a_taught_drafter_is_mostly_right_and_needs_both_its_states_and_its_attention(model):
    prompts = token_ids(2, 8, "cpu")
    eagle = eagle_for(model, taught=prompts, new_tokens=24)
    ids = model.generate(prompts, max_new_tokens=24, do_sample=False)
    states = eagle.merge(tapped_states(model, ids[:, :-2], eagle.taps))

    def right(states, sees=None):
        return (eagle.tokens[eagle(states, ids[:, 1:-1], sees=sees)[1].argmax(-1)] == ids[:, 2:])[:, 7:].float().mean()

    assert right(states) > 0.6
    assert right(states.roll(1, 1)) < 0.2
    assert right(states, torch.eye(states.shape[1], dtype=torch.bool)) < 0.3
    sequence = ids[0].tolist()
    assert any(eagle.drafts(model, sequence[:end], 3) == sequence[end : end + 3] for end in range(9, 20))
