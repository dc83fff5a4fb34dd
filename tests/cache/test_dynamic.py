"""A cache behaves as transformers' own does, whatever is done to it between two steps."""

import copy
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad
from transformers import DynamicCache

from ds_ops import ops
from ds_ops.cache import memory
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import prefill
from tests.models.twins import (
    WINDOW,
    assert_ran_on_ds_ops,
    assert_same_logits,
    left_padded,
    stepwise_logits,
    token_ids,
    twins,
)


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
    "shallow copy": copy.copy,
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
def test_steps_append_in_place_to_one_workspace_of_kv_heads_also_after_a_reorder(device):
    engine, _ = twins("llama", device, {"max_out_tokens": 150})
    cache = engine(token_ids(3, 10, device))[CACHE_NAME]
    cache.reorder_cache(torch.tensor([1, 1, 0], device=device))
    first = cache.layers[1].keys
    assert first.untyped_storage().nbytes() == 3 * 2 * 50 * 64 * 4
    stepwise_logits(engine, token_ids(3, 2, device), [1, 1], cache=cache)
    assert cache.layers[1].keys.data_ptr() == first.data_ptr()


def fork(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


def test_whatever_is_done_to_a_cache_and_its_forks_no_tensor_that_was_handed_out_changes(device):
    models = twins("llama", device, {"max_out_tokens": 24})

    def act(model, caches, action, which, size, seed):
        cache, ids = caches[which % len(caches)], token_ids(2, size, device, seed)
        if action == "step":
            return model(ids, **{CACHE_NAME: cache}).logits
        if action == "generate":
            mask = ids.new_ones(2, cache.get_seq_length() + size)
            return model.generate(ids, attention_mask=mask, max_new_tokens=size, **{CACHE_NAME: cache})
        if action == "crop" and cache.get_seq_length() > size:
            cache.crop(-size)
        elif action == "reorder":
            cache.reorder_cache(torch.tensor([size % 2, 0], device=device))
        elif action == "fork":
            caches.append(fork(cache))
        return None

    actions = st.sampled_from(["step", "step", "generate", "crop", "reorder", "fork"])

    @settings(max_examples=20)
    @given(st.lists(st.tuples(actions, st.integers(0, 2), st.integers(1, 3)), min_size=4, max_size=10))
    @torch.no_grad()
    def check(script):
        caches, handed_out = [[model(token_ids(2, 6, device))[CACHE_NAME]] for model in models], []
        for seed, line in enumerate([*script, *(("step", which, 1) for which in range(3))]):
            layers = [layer for cache in caches[0] for layer in cache.layers]
            handed_out += [(each, each.clone()) for layer in layers for each in (layer.keys, layer.values)]
            assert_same_logits(*(act(model, own, *line, seed) for model, own in zip(models, caches, strict=True)))
        assert all(torch.equal(tensor, before) for tensor, before in handed_out)

    check()
    assert_ran_on_ds_ops(models[0])


def through_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    assert b"ds_ops" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize(("family", "cropped"), [("llama", 0), ("llama", 5), ("gemma3_text", 0)])
@torch.no_grad()
def test_a_saved_or_copied_cache_is_a_plain_one_that_holds_only_its_tokens(device, duplicate, family, cropped):
    engine, untouched = twins(family, device)
    ids = token_ids(2, 20, device)
    cache = engine(ids[:, :19])[CACHE_NAME]
    if cropped:
        cache.crop(-cropped)
    twin = duplicate(cache)
    assert type(twin) is DynamicCache
    for tensor in (each for layer in twin.layers for each in (layer.keys, layer.values)):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    rest = slice(19 - cropped, None)
    assert_same_logits(untouched(ids[:, rest], **{CACHE_NAME: twin}).logits, untouched(ids).logits[:, rest])


@torch.no_grad()
def test_a_cache_that_the_first_release_saved_loads_and_goes_on(device):
    """That release pickled the class `ds_ops.models.kv_cache.KVCache`, with layers that were views of a workspace."""
    engine, untouched = twins("gemma3_text", device)
    ids = token_ids(2, 20, device)
    cache = untouched(ids[:, :18])[CACHE_NAME]
    for layer in cache.layers:
        layer.keys, layer.values = (pad(each, (0, 0, 3, 9))[:, :, 3:-9] for each in (layer.keys, layer.values))
    saved = pickle.dumps(cache, 2).replace(
        b"transformers.cache_utils\nDynamicCache", b"ds_ops.models.kv_cache\nKVCache"
    )
    loaded = pickle.loads(saved)
    assert type(loaded).__name__ == "KVCache"
    assert_same_logits(stepwise_logits(engine, ids[:, 18:], [1, 1], cache=loaded), untouched(ids).logits[:, 18:])


@pytest.mark.parametrize("family", ["gpt_neox", "mistral", "gemma3_text"])
@pytest.mark.parametrize("with_config", [True, False])
def test_a_dynamic_cache_of_the_callers_is_filled_and_passes_between_engine_and_model(device, family, with_config):
    engine, untouched = twins(family, device, {"max_out_tokens": 4})
    ids, cache = token_ids(2, 36, device), DynamicCache(config=untouched.config if with_config else None)
    turns = zip([engine, untouched, engine, untouched], ids.chunk(4, 1), strict=True)
    logits = [stepwise_logits(model, piece, [7, 1, 1], cache=cache) for model, piece in turns]
    assert cache.get_seq_length() == 36
    assert_same_logits(torch.cat(logits, 1), stepwise_logits(untouched, ids, [36]))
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


@pytest.mark.parametrize("records_past", [False, True])
@torch.no_grad()
def test_sliding_layers_show_the_tokens_that_transformers_would(device, records_past):
    models = twins("gemma3_text", device, {"max_out_tokens": 4})
    caches = [DynamicCache(config=model.config) for model in models]
    for tokens in (WINDOW - 2, 1, 1, 5, 3):
        for model, cache in zip(models, caches, strict=True):
            if records_past:
                cache.activate_past_recording()
            model(token_ids(2, tokens, device), **{CACHE_NAME: cache})
        for _ in range(2):
            assert caches[0].get_seq_length() == caches[1].get_seq_length()
            assert_same_logits(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))
            for cache in caches if records_past else ():
                cache.crop(-1 if tokens == 5 and cache.layers[0].keys.shape[2] > WINDOW else 0)
    assert_ran_on_ds_ops(models[0])


@pytest.mark.parametrize("family", ["gemma3_text", "opt", "bloom"])
def test_a_long_prompt_goes_through_in_chunks_with_the_same_logits(device, family, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 40)
    engine, untouched = twins(family, device)
    ids, mask = left_padded([25, 70], device).values()
    mask[1, 30:33] = 0
    attend, sizes = ops.attend_cached, []
    monkeypatch.setattr(ops, "attend_cached", lambda call, *rest: sizes.append(call.q.shape[1]) or attend(call, *rest))
    ours = stepwise_logits(engine, ids, [5, 65], mask)
    assert max(sizes) == 20
    assert_same_logits(ours[mask.bool()], stepwise_logits(untouched, ids, [70], mask)[mask.bool()])


SLOT_BYTES = 2 * 2 * 64 * 4  # K and V of one token in one layer of the small Llama


def capacity(cache):
    return cache.layers[0].keys.untyped_storage().nbytes() * 2 // SLOT_BYTES


@torch.no_grad()
def test_the_workspace_doubles_up_to_the_models_context_and_passes_it_only_for_a_longer_sequence(device):
    engine, _ = twins("llama", device, {"max_out_tokens": 40})
    cache, capacities = DynamicCache(), []
    for tokens in (10, 31, 40, 47, 1):
        engine(token_ids(1, tokens, device), **{CACHE_NAME: cache})
        capacities.append(capacity(cache))
    assert capacities == [40, 80, 128, 128, 256]


@torch.no_grad()
def test_scarce_memory_gives_less_spare_room_and_then_a_cpu_refuses_and_a_gpu_tries(device, monkeypatch):
    engine, untouched = twins("llama", device, {"max_out_tokens": 20})
    ids = token_ids(1, 40, device)
    cache = engine(ids[:, :20])[CACHE_NAME]
    monkeypatch.setattr(memory, "free_bytes", lambda _: 30 * SLOT_BYTES)
    engine(ids[:, 20:21], **{CACHE_NAME: cache})
    assert capacity(cache) == 23
    if device.type == "cuda":  # the figure may be too low, as on unified memory
        assert_same_logits(engine(ids[:, 21:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 21:])
        assert capacity(cache) == 40
        return
    needed = (2 * (40 - 23) + 23) * SLOT_BYTES
    with pytest.raises(torch.OutOfMemoryError, match=f"needs {needed:,} more bytes .* has {30 * SLOT_BYTES:,} free"):
        engine(ids[:, 21:], **{CACHE_NAME: cache})
    assert_same_logits(engine(ids[:, 21:23], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 21:23])


@torch.no_grad()
def test_a_workspace_that_an_edit_has_left_unused_is_freed_before_the_next_one_is_sized(device, monkeypatch):
    engine, _ = twins("llama", device)
    cache = engine(token_ids(3, 5, device))[CACHE_NAME]
    old, is_held, free_bytes = weakref.ref(cache.layers[0].keys._base), [], memory.free_bytes
    cache.batch_select_indices(torch.tensor([0, 2]))
    monkeypatch.setattr(memory, "free_bytes", lambda where: is_held.append(old() is not None) or free_bytes(where))
    engine(token_ids(2, 1, device), **{CACHE_NAME: cache})
    assert is_held == [False]


def test_free_memory_is_the_drivers_figure_under_an_allocator_without_statistics(monkeypatch):
    def no_statistics(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (123, 1000))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", no_statistics)
    assert memory.free_bytes(torch.device("cuda", 0)) == 123


@pytest.mark.parametrize("failures", [1, 2])
@torch.no_grad()
def test_a_growth_that_fails_half_way_is_tried_without_spare_room_and_leaves_the_cache_whole(
    device, monkeypatch, failures
):
    engine, untouched = twins("llama", device, {"max_out_tokens": 8})
    ids = token_ids(1, 12, device)
    cache = engine(ids[:, :8])[CACHE_NAME]
    zeros, calls = torch.zeros, []

    def fails_for_the_second_layer(*arguments, **options):
        calls.append(arguments)
        if len(calls) in (3, 6)[:failures]:
            raise torch.OutOfMemoryError
        return zeros(*arguments, **options)

    monkeypatch.setattr(torch, "zeros", fails_for_the_second_layer)
    if failures == 2:
        with pytest.raises(torch.OutOfMemoryError, match=r"the KV workspace needs .* free"):
            engine(ids[:, 8:], **{CACHE_NAME: cache})
    assert_same_logits(engine(ids[:, 8:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 8:])


@torch.no_grad()
def test_a_batch_that_no_device_could_hold_is_refused_and_the_engine_goes_on(device):
    engine, untouched = twins("llama", device)
    with pytest.raises(torch.OutOfMemoryError, match=r"needs [\d,]{15,} more bytes .* has [\d,]+ free"):
        engine(token_ids(1, 100, device).expand(10**7, -1))
    ids = token_ids(1, 5, device)
    assert_same_logits(engine(ids).logits, untouched(ids).logits)
