"""Speculation on two real ranks, with uneven shares of the heads, against one rank."""

from functools import partial

import pytest
import torch

import ds_ops
from ds_ops.inject.tiers import fused_forward
from ds_ops.models.batch import Source
from tests.batching import drafters
from tests.inject.test_drafters import SMALL_HEAD, glide_for, reading
from tests.inject.test_eagle_generate import NEW_TOKENS, PROMPTS, rows_of
from tests.loading.eagle_checkpoints import eagle_for
from tests.loading.test_eagle import VARIANTS, Pair, assert_computes, batch_of, store_for
from tests.models.twins import assert_same_logits, inject, token_ids
from tests.parallel.test_tensor_parallel import TWO, uneven_model

akin = partial(drafters.akin, noise=0.05, seed=1)


def drafting_with(kind, model, device, folder, settings):
    if kind == "lookup":
        return {"prompt_lookup_num_tokens": 3}
    makers = {
        "small model": lambda: akin(model),
        "unequal": lambda: akin(model, seed=1 + (torch.distributed.get_rank() if settings else 0)),
        "engine": lambda: inject(akin(model), device, **settings),
        "glide": lambda: glide_for(6, 3),
        "small head": lambda: glide_for(6, 3, SMALL_HEAD),
        "eagle": lambda: folder,
    }
    return {"assistant_model": makers[kind](), "num_assistant_tokens": 3}


@pytest.fixture(scope="module")
def eagle_folder(tmp_path_factory):
    eagle = eagle_for(uneven_model("llama"), taught=rows_of(PROMPTS), new_tokens=NEW_TOKENS)
    return eagle.save(tmp_path_factory.mktemp("eagle"))


def speculates(kind, device, folder, settings, options):
    model, inputs = uneven_model("llama"), {name: tensor.to(device) for name, tensor in PROMPTS.items()}
    drafting = drafting_with(kind, model, device, folder, settings) | options
    engine = inject(model, device, max_out_tokens=8, **settings)
    torch.manual_seed(torch.distributed.get_rank() if settings else 0)
    tokens = engine.generate(
        **inputs, **{name: value for name, value in drafting.items() if value is not None}, max_new_tokens=NEW_TOKENS
    )
    report = ds_ops.report(engine)
    assert report.loop.startswith("ds_ops, with ")
    return tokens.tolist(), report.tokens_per_pass


@pytest.mark.parametrize(
    ("kind", "options", "least_gain"),
    [
        ("lookup", {}, 1),
        ("small model", {}, 1.5),
        ("small model", {"cape": True}, 1.5),
        ("unequal", {}, 1.5),
        ("unequal", {"num_tree_tokens": 12}, 1.5),
        ("engine", {}, 1.5),
        ("glide", {}, 1),
        ("small head", {}, 1),
        ("eagle", {}, 2),
    ],
    ids=str,
)
def test_two_ranks_accept_what_one_does(ranks, device, eagle_folder, kind, options, least_gain):
    first, second = ranks.run(speculates, kind, device, eagle_folder, TWO, options)
    assert first == second
    assert kind == "lookup" or first == speculates(kind, device, eagle_folder, {}, options)  # lookup follows the clock
    assert first[0] == uneven_model("llama").generate(**PROMPTS, max_new_tokens=NEW_TOKENS).tolist()
    assert first[1] >= least_gain


@pytest.mark.parametrize("kind", ["small model", "glide", "eagle"])
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_assistant_tokens": None}], ids=["sampled", "paced"])
def test_the_ranks_stay_in_step(ranks, device, eagle_folder, kind, options):
    first, second = ranks.run(speculates, kind, device, eagle_folder, TWO, options)
    assert first == second


def glimpsed_logits(device, settings):
    engine, ids = inject(uneven_model("llama"), device, **settings), token_ids(2, 9, device)
    target, given, read = fused_forward(engine.module).runner().decoder, glide_for(6, 3).to(device), reading(engine)
    target(batch_of(target, ids, 0), store := store_for(target, 2))
    assert read(given).identity() == read(given).identity()
    with torch.no_grad():
        given.model.layers[0].cross_attn.o_proj.weight.neg_()  # of which a rank has a copy
    drafter = read(given)
    batch = batch_of(drafter.decoder, ids, 0, source=Source(store, 9))
    return drafter.logits(drafter.decoder(batch, store_for(drafter.decoder, 2))).cpu()


def test_a_split_glimpse_gives_the_logits_of_a_whole_one(ranks, device):
    first, second = ranks.run(glimpsed_logits, device, TWO)
    assert torch.equal(first, second)
    assert_same_logits(first, glimpsed_logits(device, {}))


def eagle_computes(device, eagle, folder):
    assert_computes(Pair(folder, uneven_model("llama"), device, **TWO), eagle, uneven_model("llama"))


@pytest.mark.parametrize("variant", ["plain", "the target's head", "rows of the target's head"])
def test_an_eagle_drafter_reads_a_split_targets_states_and_head(ranks, device, tmp_path, variant):
    eagle = eagle_for(uneven_model("llama"), **VARIANTS[variant])
    ranks.run(eagle_computes, device, eagle, eagle.save(tmp_path))


def reads_misfit(device, kind):
    model = uneven_model("llama")
    if kind == "glide":
        reading(inject(model, device, **TWO))(glide_for(4, 2))
    else:
        reading(inject(model, device))(inject(akin(uneven_model("llama")), device, **TWO))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("glide", "4 attention heads, and this one has 6 attention heads"),
        ("split engine", "the drafter is split over ranks [0, 1]"),
    ],
)
def test_every_rank_refuses_a_drafter_that_does_not_fit(ranks, device, kind, message):
    for outcome in ranks.outcomes(reads_misfit, device, kind):
        assert isinstance(outcome, ValueError) and message in str(outcome)
