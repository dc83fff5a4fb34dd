"""A cache of recurrent states, latents or shared keys is transformers' own, in its layout and in what it allows."""

import copy
import functools
import pickle

import pytest
import torch
from torch.nn.functional import pad
from transformers import DynamicCache

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import prefill
from tests.models.twins import (
    ONE_OF_EACH_MIXER,
    WITH_OTHER_MIXERS,
    assert_ran_on_ds_ops,
    assert_same_logits,
    left_padded,
    stepwise_logits,
    token_ids,
    twins,
)

each_mixer = pytest.mark.parametrize("family", ONE_OF_EACH_MIXER)


@pytest.fixture(scope="module")
def cached_twins():
    yield (cached := functools.cache(lambda family, device: twins(family, device, {"max_out_tokens": 4})))
    cached.cache_clear()


@pytest.fixture
def pair(cached_twins, family, device):
    """For tests that change neither model, and all of whose calls ds_ops serves."""
    with torch.no_grad():
        yield (models := cached_twins(family, device))
    assert_ran_on_ds_ops(models[0])


def tensors_of(cache):
    """All that its layers hold, by layer and name."""
    found = {}
    for index, layer in enumerate(cache.layers):
        held = {name: vars(layer).get(name) for name in ("keys", "values", "cumulative_length_linear")}
        held |= {name: vars(layer).get(name, {}).get(0) for name in ("recurrent_states", "conv_states")}
        found |= {(index, name): tensor for name, tensor in held.items() if tensor is not None}
    return found


def assert_same_cache(ours, theirs):
    assert ours.get_seq_length() == theirs.get_seq_length()
    assert [type(layer) for layer in ours.layers] == [type(layer) for layer in theirs.layers]
    assert_same_logits(tensors_of(ours), tensors_of(theirs))


def assert_unchanged(tensors, copies):
    torch.testing.assert_close(tensors, copies, rtol=0, atol=0)


@pytest.mark.parametrize("family", WITH_OTHER_MIXERS)
def test_the_cache_has_transformers_layout_after_each_call(device, pair):
    caches = [None, None]
    for piece in token_ids(2, 23, device).split([2, 1, 17, 1, 2], 1):  # the first is shorter than a convolution
        caches = [model(piece, **{CACHE_NAME: cache})[CACHE_NAME] for model, cache in zip(pair, caches, strict=True)]
        assert_same_cache(*caches)


@pytest.mark.parametrize("family", WITH_OTHER_MIXERS)
@pytest.mark.parametrize("first", [0, 1], ids=["ours first", "theirs first"])
def test_the_engine_and_the_untouched_model_take_turns_on_one_cache(device, pair, first):
    ids, cache, logits = token_ids(2, 40, device), None, []
    for turn, piece in enumerate(ids.split([9, 1, 1, 18, 3, 7, 1], 1), first):
        # What ds_ops leaves in inference mode must be writable outside it.
        with torch.inference_mode() if turn % 4 == 0 else torch.no_grad():
            output = pair[turn % 2](piece, **{CACHE_NAME: cache})
        cache = output[CACHE_NAME]
        logits.append(output.logits)
    assert_same_logits(torch.cat(logits, 1), pair[1](ids).logits)


@each_mixer
@pytest.mark.parametrize("order", [(0, 0, 0), (0, 1, 0), (1, 0, 1)], ids=str)
def test_turns_of_generate_go_on_from_either_models_cache(device, pair, order):
    untouched, (ids, mask) = pair[1], left_padded([9, 3], device).values()
    ours, theirs = (DynamicCache(config=untouched.config) for _ in range(2))
    for turn in order:
        call = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 5}
        tokens = pair[turn].generate(**call, **{CACHE_NAME: ours})
        assert tokens.tolist() == untouched.generate(**call, **{CACHE_NAME: theirs}).tolist()
        # The next turn has padding of its own, which leaves a hole.
        more, more_mask = left_padded([1, 4], device).values()
        ids, mask = torch.cat([tokens, more], 1), torch.cat([pad(mask, (0, 5), value=1), more_mask], 1)
    assert ds_ops.report(pair[0]).loop.startswith("ds_ops")


@each_mixer
def test_padding_on_the_right_and_in_between_gives_the_untouched_logits(device, pair):
    ids, mask = token_ids(3, 30, device), torch.ones(3, 30, dtype=torch.long, device=device)
    mask[0, 11:24] = mask[1, :4] = mask[1, 9:12] = mask[2, 20:24] = 0
    ours, theirs = (stepwise_logits(model, ids, [24, 1, 1, 4], mask)[mask.bool()] for model in pair)
    assert_same_logits(ours, theirs)
    assert_same_logits(*(model(ids, mask, use_cache=False).logits[mask.bool()] for model in pair))


@each_mixer
@pytest.mark.parametrize("chunk_tokens", [3, 60], ids=["single tokens", "chunks of 20"])
def test_a_padded_prompt_in_chunks_gives_what_it_gives_whole(device, pair, monkeypatch, chunk_tokens):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", chunk_tokens)
    length = 9 if chunk_tokens == 3 else 61
    inputs = left_padded([length, 2, length // 2], device)
    ours, theirs = (stepwise_logits(model, inputs["input_ids"], [length], inputs["attention_mask"]) for model in pair)
    assert_same_logits(*(logits[inputs["attention_mask"].bool()] for logits in (ours, theirs)))
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=4) for model in pair))


def halve(cache):
    for tensor in tensors_of(cache).values():
        if tensor.is_floating_point():
            tensor.mul_(0.5)


EDITS = {
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0])),
    "reorder to fewer": lambda cache: cache.reorder_cache(torch.tensor([2, 1])),
    "write in place": halve,
    "shallow copy": copy.copy,
    "deep copy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@each_mixer
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_steps_after_an_edit_of_the_cache_give_the_untouched_logits(device, pair, edit):
    logits = []
    for model in pair:
        cache = model(token_ids(3, 10, device))[CACHE_NAME]
        cache = edit(cache) or cache
        rows = max(len(tensor) for tensor in tensors_of(cache).values() if tensor.dim())
        logits.append(stepwise_logits(model, token_ids(rows, 3, device), [1, 2], cache=cache))
    assert_same_logits(*logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_latents_and_shared_keys_can_be_cropped(device, pair):
    ids = token_ids(2, 10, device)
    cache = pair[0](torch.cat([ids[:, :6], ids[:, :4]], 1))[CACHE_NAME]
    cache.crop(-4)
    assert_same_logits(stepwise_logits(pair[0], ids[:, 6:], [1, 3], cache=cache), pair[1](ids).logits[:, 6:])


@each_mixer
def test_a_saved_cache_is_a_plain_one_that_holds_its_tokens_alone(device, pair):
    cache, theirs = (model(token_ids(2, 10, device))[CACHE_NAME] for model in pair)
    saved = pickle.dumps(cache)
    assert b"ds_ops" not in saved
    for own in (pickle.loads(saved), copy.deepcopy(cache)):
        assert type(own) is DynamicCache
        assert_same_cache(own, theirs)
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors_of(own).values())


@each_mixer
def test_tensors_that_were_handed_out_never_change(device, pair):
    engine, ids = pair[0], token_ids(2, 10, device)
    cache, handed_out = engine(ids[:, :6])[CACHE_NAME], []
    for act in (
        lambda: engine(ids[:, 6:7], **{CACHE_NAME: cache}),
        lambda: engine(ids[:, 7:9], **{CACHE_NAME: cache}),
        lambda: cache.reorder_cache(torch.tensor([1, 0], device=device)),
        lambda: engine.generate(ids, max_new_tokens=9, **{CACHE_NAME: cache}),
        lambda: engine.generate(
            token_ids(2, 19, device), max_new_tokens=6, prompt_lookup_num_tokens=2, **{CACHE_NAME: cache}
        ),
    ):
        handed_out.append((tensors_of(cache), copy.deepcopy(tensors_of(cache))))
        act()
    for tensors, copies in handed_out:
        assert_unchanged(tensors, copies)


@each_mixer
def test_a_call_that_is_refused_leaves_the_cache_as_it_was(device, pair):
    engine, ids = pair[0], token_ids(2, 8, device)
    cache = engine(ids[:, :6])[CACHE_NAME]
    before = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=r"the cache holds .* start a new cache"):
        engine(ids[:1, 6:], **{CACHE_NAME: cache})
    with pytest.raises(ValueError, match="500"):
        engine(torch.full_like(ids[:, 6:], 500), **{CACHE_NAME: cache})
    assert_unchanged(tensors_of(cache), tensors_of(before))


@pytest.mark.parametrize("family", ["qwen3_5_text"])
def test_a_recurrent_state_is_never_cropped(device, pair):
    engine, ids = pair[0], token_ids(2, 8, device)
    cache = engine(ids[:, :6])[CACHE_NAME]
    before = copy.deepcopy(cache)
    with pytest.raises(RuntimeError, match="crop"):  # as in transformers
        cache.crop(-2)
    for length in (6, 4):
        with pytest.raises(ValueError, match="a recurrent state cannot be cropped"):
            engine.generate(ids[:, :length], max_new_tokens=2, **{CACHE_NAME: cache})
    assert_unchanged(tensors_of(cache), tensors_of(before))
    assert_same_logits(engine(ids[:, 6:], **{CACHE_NAME: cache}).logits, pair[1](ids).logits[:, 6:])


@torch.no_grad()
def test_a_cache_that_records_its_past_states_is_left_to_transformers(device):
    (engine, untouched), ids = twins("qwen3_5_text", device), token_ids(2, 8, device)
    cache = engine(ids[:, :5])[CACHE_NAME]
    for layer in cache.layers:
        if hasattr(layer, "recurrent_states"):
            layer.activate_past_recording()
    assert_same_logits(engine(ids[:, 5:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 5:])
    assert ds_ops.report(engine).unserved == {"the cache records its past states, so that it can be cropped": 1}


@each_mixer
@torch.no_grad()
def test_an_error_in_transformers_loop_leaves_the_cache_as_it_was(device, family):
    def fail(ids, scores):
        if ids.shape[1] == 11:
            raise KeyboardInterrupt
        return scores

    (engine, untouched), ids = twins(family, device), token_ids(2, 8, device)
    cache = engine(ids[:, :5])[CACHE_NAME]
    with pytest.raises(KeyboardInterrupt):
        engine.generate(ids, max_new_tokens=9, logits_processor=[fail], **{CACHE_NAME: cache})
    assert ds_ops.report(engine).loop.startswith("transformers")
    assert_same_cache(cache, untouched(ids[:, :5])[CACHE_NAME])
    assert_same_logits(engine(ids[:, 5:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, 5:])


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_a_cache_that_was_made_without_a_config_serves(device, pair):
    ids = token_ids(2, 20, device)
    assert_same_logits(stepwise_logits(pair[0], ids, [15, 1, 4], cache=DynamicCache()), pair[1](ids).logits)
