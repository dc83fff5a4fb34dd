"""What an engine holds on to, and that a call which fails leaves it sound."""

import functools
import gc
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import DynamicCache

import ds_ops
from ds_ops.cache import Workspace
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import graphs
from ds_ops.runtime.step import Step
from tests.inject.both_tiers import model_of, twins_of
from tests.inject.whispers import clips, whispers
from tests.models.twins import inject, left_padded, token_ids

PACKAGE = str(Path(ds_ops.__file__).parent)


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def made(monkeypatch):
    """Weak references to each workspace, and to each step, which owns its graph."""
    references = {Workspace: [], Step: []}
    for kind in references:

        def init(self, *args, stock=kind.__init__, known=references[kind], **kwargs):
            known.append(weakref.ref(self))
            stock(self, *args, **kwargs)

        monkeypatch.setattr(kind, "__init__", init)
    return references


def alive(references):
    return sum(reference() is not None for reference in references)


def weights_of(model):
    return [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]


def used_engine(kind, device):
    """An engine that has run each of its loops, and weak references to its weights and its drafter's."""
    if kind == "whisper":
        engine, _ = whispers(device)
        engine.generate(**clips(device))
        return engine, weights_of(engine)
    engine, drafter = inject(model_of(kind), device), model_of(kind).to(device)
    for way in ({}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"assistant_model": drafter}):
        engine.generate(token_ids(1, 4, device), max_new_tokens=4, **way)
    return engine, weights_of(engine) + weights_of(drafter)


def test_a_deleted_engine_leaves_nothing_after_one_collection(device, made):
    weights = [each for kind in ("llama", "jais2", "whisper") for each in used_engine(kind, device)[1]]
    assert made[Workspace] and made[Step]
    gc.collect()
    assert (alive(weights), alive(made[Workspace]), alive(made[Step])) == (0, 0, 0)


@pytest.mark.parametrize("kind", ["llama", "jais2", "whisper"])
def test_a_destroyed_engine_frees_its_graphs_at_once_and_its_weights_with_the_last_reference(device, made, kind):
    engine, weights = used_engine(kind, device)
    model = engine.module
    engine.destroy()
    assert alive(made[Step]) == 0
    assert alive(weights) == len(weights_of(model))
    del engine, model
    assert alive(weights) == 0


def test_a_model_outlives_its_engine_and_a_method_outlives_its_model(device):
    engine, untouched = twins_of("llama", device)
    model, gone, ids = engine.module, weakref.ref(engine), token_ids(1, 4, device)
    expected = untouched.generate(ids, max_new_tokens=4).tolist()
    del engine
    assert gone() is None
    assert model.generate(ids, max_new_tokens=4).tolist() == expected
    assert ds_ops.report(model).loop.startswith("ds_ops")
    generate = model.generate
    del model
    assert generate(ids, max_new_tokens=4).tolist() == expected


@pytest.mark.parametrize("family", ["bloom", "jais2"])
def test_a_destroyed_engines_model_runs_its_own_methods_and_keeps_the_users_patch(device, family):
    model, ids = model_of(family), token_ids(1, 4, device)
    expected = model.to(device).generate(ids, max_new_tokens=4).tolist()
    patch = model.generate = lambda *args, **kwargs: type(model).generate(model, *args, **kwargs)
    inject(model, device).destroy()
    assert (model.generate, "forward" in vars(model) | vars(model.base_model)) == (patch, False)
    assert model.generate(ids, max_new_tokens=4).tolist() == expected


def test_a_wrapper_that_has_copied_our_methods_attributes_stays(device):
    engine = inject(model_of("jais2"), device)
    model = engine.module
    patch = model.generate = functools.update_wrapper(functools.partial(model.generate, max_length=6), model.generate)
    engine.destroy()
    assert model.generate is patch and model.generate(token_ids(1, 4, device)).shape == (1, 6)


def test_destroying_an_earlier_engine_leaves_the_model_to_the_later_one(device):
    model = model_of("llama")
    earlier, later = inject(model, device), inject(model, device)
    earlier.destroy()
    assert ds_ops.report(later).tier == "fused"
    later.destroy()
    assert "generate" not in vars(model)


def test_a_graph_is_freed_only_while_no_thread_captures(monkeypatch):
    was_locked, driver = [], Mock()
    driver.cuGraphExecDestroy.side_effect = lambda _: was_locked.append(graphs._lock._is_owned())
    monkeypatch.setattr(graphs, "_library", lambda: driver)
    graph = graphs.Graph(None, None)
    graph._executable.value = 1
    del graph
    assert was_locked == [True]


def test_a_second_injection_frees_the_graphs_of_the_first(device, made):
    engine, _ = used_engine("llama", device)
    assert alive(made[Step])
    inject(engine.module, device)
    assert alive(made[Step]) == 0


@pytest.mark.parametrize("kind", ["llama", "whisper"])
def test_a_workspace_goes_with_its_call(device, made, kind):
    _engine, _ = used_engine(kind, device)
    assert made[Workspace]
    assert alive(made[Workspace]) == 0


@contextmanager
def interrupted_at(count):
    """Raises KeyboardInterrupt on entry to the `count`th function of ds_ops. Gives the functions that were entered."""
    entered = []

    def trace(frame, *_):
        # A generator is also entered to be closed, where an exception cannot go anywhere.
        if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "<genexpr>":
            entered.append(frame.f_code)
            if len(entered) == count:
                raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield entered
    finally:
        sys.settrace(before)


def test_the_next_call_is_right_after_an_interrupt_in_any_file():
    cpu, tried = torch.device("cpu"), set()
    engine, untouched = twins_of("llama", cpu, num_hidden_layers=1)
    plain = left_padded([3, 7], cpu) | {"max_new_tokens": 3}
    for request in (plain, plain | {"num_beams": 2}, plain | {"assistant_model": untouched}):
        expected = untouched.generate(**request | {"assistant_model": None}).tolist()
        engine.generate(**request)
        with interrupted_at(None) as entered:
            engine.generate(**request)
        last_entries = {code.co_filename: count for count, code in enumerate(entered, 1)}
        for file in sorted(last_entries.keys() - tried):
            with pytest.raises(KeyboardInterrupt), interrupted_at(last_entries[file]):
                engine.generate(**request)
            assert engine.generate(**request).tolist() == expected, file
            tried.add(file)
    assert len(tried) > 20


def test_memory_that_runs_out_when_half_the_layers_have_grown_spoils_neither_the_cache_nor_the_engine(
    device, monkeypatch
):
    engine, untouched = twins_of("llama", device)
    ids, cache, grow = token_ids(1, 4, device), DynamicCache(), Workspace.grow
    expected = untouched.generate(ids, max_length=20)

    def grow_one_layer(workspace, capacity, after_move):
        def fail(layer):
            after_move(layer)
            raise torch.OutOfMemoryError

        grow(workspace, capacity, fail)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="the KV workspace needs"):
        patch.setattr(Workspace, "grow", grow_one_layer)
        engine.generate(ids, max_length=20, **{CACHE_NAME: cache})
    known = expected[:, : cache.get_seq_length() + 1]
    assert engine.generate(known, max_length=20, **{CACHE_NAME: cache}).tolist() == expected.tolist()
    assert engine.generate(ids, max_length=20).tolist() == expected.tolist()
