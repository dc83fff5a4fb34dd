"""A cache behaves as transformers' own does, whatever is done to it between two steps."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from ds_ops import ops
from ds_ops.models.compat import CACHE_NAME
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, stepwise_logits, token_ids, twins


def drop_first_tokens(cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, 3:], layer.values[:, :, 3:]


def halve_values(cache):
    for layer in cache.layers:
        layer.values.mul_(0.5)


EDITS = {
    "crop": lambda cache: cache.crop(-4),
    "crop all": lambda cache: cache.crop(-10),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0])),
    "reorder to fewer": lambda cache: cache.reorder_cache(torch.tensor([2, 1])),
    "repeat": lambda cache: cache.batch_repeat_interleave(2),
    "select": lambda cache: cache.batch_select_indices(torch.tensor([1])),
    "assign": drop_first_tokens,
    "write in place": halve_values,
    "deep copy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_steps_after_an_edit_of_the_cache_give_the_untouched_logits(device, edit):
    engine, untouched = twins("llama", device)
    logits = []
    for model in (engine, untouched):
        cache = model(token_ids(3, 10, device))[CACHE_NAME]
        cache = edit(cache) or cache
        logits.append(stepwise_logits(model, token_ids(len(cache.layers[0].keys), 3, device), [2, 1], cache=cache))
    assert_same_logits(*logits)
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_steps_crops_and_reorders_stay_in_one_workspace_of_kv_heads(device):
    engine, _ = twins("llama", device, {"max_out_tokens": 50})
    cache = engine(token_ids(3, 10, device))[CACHE_NAME]
    first = cache.layers[1].keys
    assert first.untyped_storage().nbytes() == 3 * 2 * 50 * 64 * 4
    cache.crop(-2)
    cache.reorder_cache(torch.tensor([1, 1, 0], device=device))
    stepwise_logits(engine, token_ids(3, 2, device), [1, 1], cache=cache)
    assert cache.layers[1].keys.data_ptr() == first.data_ptr()


@pytest.mark.parametrize("with_config", [True, False])
def test_a_dynamic_cache_of_the_callers_is_filled_and_passes_between_engine_and_model(device, with_config):
    engine, untouched = twins("gpt_neox", device)
    ids, cache = token_ids(2, 12, device), DynamicCache(config=untouched.config if with_config else None)
    turns = zip([engine, untouched, engine, untouched], ids.chunk(4, 1), strict=True)
    logits = [stepwise_logits(model, piece, [2, 1], cache=cache) for model, piece in turns]
    assert cache.get_seq_length() == 12
    assert_same_logits(torch.cat(logits, 1), stepwise_logits(untouched, ids, [12]))
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_a_cache_and_its_copy_go_separate_ways(device):
    engine, untouched = twins("llama", device)
    prompt, endings = token_ids(1, 8, device), [token_ids(1, 3, device, seed) for seed in (1, 2)]
    with torch.inference_mode():
        first = engine(prompt)[CACHE_NAME]
        caches = [first, copy.deepcopy(first)]
    for step in range(3):
        for cache, ending in zip(caches, endings, strict=True):
            ours = engine(ending[:, step, None], **{CACHE_NAME: cache}).logits[:, 0]
            assert_same_logits(ours, untouched(torch.cat([prompt, ending], 1)).logits[:, 8 + step])


def test_threads_that_share_two_engines_each_get_their_own_logits(device):
    pairs = [twins("llama", device, {"max_out_tokens": 4}), twins("gpt2", device)] * 2
    ids = [token_ids(1 + seed, 30, device, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair, ids: stepwise_logits(pair[0], ids, [5] + [1] * 25), pairs, ids))
    for ours, (_, untouched), prompt in zip(results, pairs, ids, strict=True):
        assert_same_logits(ours, stepwise_logits(untouched, prompt, [30]))


@torch.no_grad()
def test_a_step_that_is_interrupted_leaves_the_cache_as_it_was(device, monkeypatch):
    engine, untouched = twins("llama", device, {"max_out_tokens": 8})
    ids = token_ids(1, 9, device)
    cache = engine(ids[:, :8])[CACHE_NAME]
    attend, calls = ops.attend_cached, []

    def interrupted_in_the_second_layer(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return attend(*arguments)

    monkeypatch.setattr(ops, "attend_cached", interrupted_in_the_second_layer)
    with pytest.raises(KeyboardInterrupt):
        engine(ids[:, :3], **{CACHE_NAME: cache})
    assert_same_logits(engine(ids[:, 8:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 8:])
