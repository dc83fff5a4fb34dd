"""A shallow copy of an injected model, or of its engine, behaves as a shallow copy of the untouched model."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModel

import ds_ops
from tests.inject.both_tiers import model_of, on_both_tiers, twins_of
from tests.inject.whispers import clips, whispers
from tests.models.twins import assert_ran_on_ds_ops, inject, token_ids

of_either = pytest.mark.parametrize(
    "pick", [lambda engine: engine.module, lambda engine: engine], ids=["model", "engine"]
)


def with_settings(model, **settings):
    twin = copy.copy(model)
    twin.generation_config = copy.deepcopy(model.generation_config)
    twin.generation_config.update(**settings)
    return twin


@on_both_tiers
@of_either
def test_a_copy_and_its_original_each_follow_their_own_generation_config(device, family, pick):
    engine, untouched = twins_of(family, device)
    ids, results = token_ids(1, 4, device), []
    for model in (pick(engine), untouched):
        model.generation_config.max_new_tokens = 6
        twin = with_settings(model, max_new_tokens=2)
        results.append([each.generate(ids).tolist() for each in (twin, with_settings(twin, max_new_tokens=3), model)])
    assert results[0] == results[1]
    assert [len(tokens[0]) for tokens in results[0]] == [6, 7, 10]
    assert_ran_on_ds_ops(engine)


@of_either
def test_a_copy_of_whisper_follows_its_own_generation_config(device, pick):
    engine, untouched = whispers(device)
    request = clips(device) | {"return_token_timestamps": True}
    ours, theirs = (with_settings(each, max_length=4).generate(**request) for each in (pick(engine), untouched))
    assert ours["sequences"].tolist() == theirs["sequences"].tolist()
    assert ours["sequences"].shape[1] < engine.generate(**clips(device)).shape[1]
    assert ds_ops.report(engine).unserved == {}


def test_a_copy_runs_our_loop_on_the_same_weights_and_has_its_own_report(device):
    engine, _ = twins_of("llama", device)
    twin = copy.copy(engine)
    twin.generate(token_ids(1, 4, device), max_new_tokens=2)
    assert list(map(id, twin.parameters())) == list(map(id, engine.parameters()))
    assert ds_ops.report(twin).loop.startswith("ds_ops") and ds_ops.report(engine).loop is None
    twin.destroy()
    assert ds_ops.report(engine).tier == "fused"


@pytest.mark.parametrize("family", ["llama", "jais2"])
@torch.no_grad()
def test_the_forward_of_a_copied_base_model_follows_the_copys_config(device, family):
    model, ids = inject(AutoModel.from_config(model_of(family).config), device).module, token_ids(1, 4, device)
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    twin.config.use_cache = False
    assert (len(twin(ids)), len(model(ids))) == (1, 2)
    assert len(pickle.loads(pickle.dumps(twin))(ids)) == 1
    assert twin.to(device) is twin
    assert ds_ops.report(twin).unserved == {}


def test_a_users_patch_is_shared_with_the_copy_as_it_is_without_ds_ops(device):
    model = model_of("jais2")
    model.generate = (lambda self, *_: self).__get__(model)
    assert copy.copy(inject(model, device).module).generate() is model


@pytest.mark.parametrize(
    "protocol", [{"__copy__": lambda _: "own"}, {"__reduce_ex__": lambda *_: (str, ("own",))}], ids=["copy", "reduce"]
)
def test_an_untouched_model_keeps_its_own_way_of_being_copied(protocol):
    model = model_of("llama")
    model.__class__ = type("Mixed", (type(model), type("Mixin", (), protocol)), {})
    assert copy.copy(model) == "own"
