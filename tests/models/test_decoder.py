"""The decoder by itself, on a flat batch in pages, against the untouched model on each sequence alone."""

import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from ds_ops.cache.store import PagedStore
from ds_ops.loading.decoder import read_decoder
from ds_ops.loading.families import family_of
from ds_ops.loading.weights import read_head
from ds_ops.models.batch import Batch
from tests.models.twins import FAMILIES, assert_same_logits, random_model, stepwise_logits, token_ids, with_weights_in

PAGES_EACH = 4
PASSES = [[30, 1, 0], [1, 20, 5], [1, 1, 40], [2, 0, 1]]  # the new tokens of three sequences
TOTALS = [sum(counts) for counts in zip(*PASSES, strict=True)]


def ragged_logits(model, texts):
    """Those of each sequence's last token in each pass, with the sequence and the token's place."""
    family, device = family_of(model), model.device
    decoder, head = read_decoder(family.body_of(model), family), read_head(model, family)
    count = len(decoder.keeps.groups().windows) * 3 * PAGES_EACH
    store = PagedStore(decoder.keeps, count, slots=4)
    for memory in (*map(store.caches, range(len(decoder.keeps.layers))), store.states or ()):
        for tensor in memory:
            tensor.fill_(torch.nan)
    pages = torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(-1, 3, PAGES_EACH).int().to(device)
    lengths, logits, places = [0, 0, 0], [], []
    for counts in PASSES:
        spans = [(row, lengths[row], lengths[row] + count) for row, count in enumerate(counts) if count]
        positions = torch.cat([torch.arange(start, stop, device=device) for _, start, stop in spans])[None]
        bounds = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
        batch = Batch(
            tokens=torch.cat([texts[row][:, start:stop] for row, start, stop in spans], 1),
            positions=positions,
            lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
            rotations=decoder.rotations(positions),
            cu_seqlens=bounds,
            pages=pages,
            state_slots=torch.tensor([[3, 0, 2]] * 2, dtype=torch.int32, device=device),
            logit_rows=bounds[[row + 1 for row, _, _ in spans]].long() - 1,
        )
        logits.append(head(decoder(batch, store))[0])
        places += [(row, stop - 1) for row, _, stop in spans]
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
    return torch.cat(logits).float(), places


def logits_alone(model, texts, places):
    whole = [stepwise_logits(model, text, [text.shape[1]])[0] for text in texts]
    return torch.stack([whole[row][place] for row, place in places]).float()


@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_that_decode_beside_chunks_of_prompts_each_get_their_own_logits(device, family):
    model = random_model(family).to(device)
    texts = [token_ids(1, total, device, seed) for seed, total in enumerate(TOTALS)]
    ours, places = ragged_logits(model, texts)
    assert_same_logits(ours, logits_alone(model, texts, places))


def test_in_half_precision_a_ragged_pass_errs_at_most_twice_as_much_as_transformers_own(device):
    model = random_model("qwen3").to(device)
    halved = with_weights_in(torch.bfloat16, model)
    texts = [token_ids(1, total, device, seed) for seed, total in enumerate(TOTALS)]
    ours, places = ragged_logits(halved, texts)
    exact, theirs = (logits_alone(each, texts, places) for each in (model, halved))
    for measure in (torch.max, torch.mean):
        assert measure((ours - exact).abs()) <= 2 * measure((theirs - exact).abs())


def test_the_decoder_and_its_runner_import_nothing_of_transformers_or_deepspeed():
    script = "import sys, ds_ops.runtime.runner; assert not {'transformers', 'deepspeed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_projection_knows_the_weights_that_are_read_right_after_its_own():
    body = (model := random_model("llama")).model
    first, *_, last = read_decoder(body, family_of(model)).layers
    linears = first.mixer_branch.output, first.mlp.input, first.mlp.output
    modules = body.layers[0].mlp.gate_proj, body.layers[0].mlp.down_proj, body.layers[1].self_attn.q_proj
    assert [each.projection.following.data_ptr() for each in linears] == [each.weight.data_ptr() for each in modules]
    assert first.mixer_branch.input.projection.following is last.mlp.output.projection.following is None
