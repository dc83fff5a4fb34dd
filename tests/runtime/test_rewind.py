"""However a generation ends, the cache's recurrent states are those after its tokens, though the device ran further."""

import copy
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import ds_ops
from ds_ops.inject.fused import own_loop
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import prefill
from tests.cache.test_mixers import assert_same_cache, assert_unchanged, tensors_of
from tests.inject.both_tiers import letter_tokenizer
from tests.models.twins import left_padded, token_ids, twins, with_few_tokens
from tests.runtime.test_endurance import Interrupt
from tests.runtime.test_observer import StopAt
from tests.runtime.test_steps import as_on_a_gpu  # noqa: F401

LOOKUP = {"prompt_lookup_num_tokens": 4}
with_and_without_rounds = pytest.mark.parametrize("drafting", [{}, LOOKUP], ids=["steps", "rounds"])


@pytest.fixture(params=["in step", "ahead"])
def pair(request, device, monkeypatch):
    if request.param == "ahead":
        request.getfixturevalue("as_on_a_gpu")
    else:
        monkeypatch.setattr("ds_ops.runtime.capturing.graph_obstacle", lambda _: "none is wanted")
    return twins("qwen3_5_text", device, {"max_out_tokens": 8})


@pytest.fixture
def rewind():
    with mock.patch.object(own_loop, "rewind", wraps=own_loop.rewind) as spy:
        yield spy


def assert_same_output(engine, untouched, drafting, **call):
    ours = engine.generate(**call, **drafting, return_dict_in_generate=True)
    theirs = untouched.generate(**call, return_dict_in_generate=True)
    assert ds_ops.report(engine).loop.startswith("ds_ops")
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_same_cache(ours[CACHE_NAME], theirs[CACHE_NAME])
    return ours.sequences


@with_and_without_rounds
@pytest.mark.parametrize("place", [0, 1, 6])
def test_after_an_end_token(device, pair, drafting, place):
    ids = token_ids(1, 7, device)
    end = int(pair[1].generate(ids, max_new_tokens=place + 1)[0, -1])
    assert assert_same_output(*pair, drafting, input_ids=ids, max_new_tokens=20, eos_token_id=end).shape[1] < 20


@with_and_without_rounds
@pytest.mark.parametrize("pad", [0, 7])
def test_after_rows_that_end_at_different_times(device, pair, drafting, pad):
    """A row that has ended is fed padding, which its states take in as transformers' do."""
    inputs = left_padded([7, 2, 5], device)
    tokens = pair[1].generate(**inputs, max_new_tokens=9)[:, 7:]
    ends = [int(tokens[row, place]) for row, place in enumerate((1, 8, 4))]
    for most in (6, 20):
        assert_same_output(*pair, drafting, **inputs, max_new_tokens=most, eos_token_id=ends, pad_token_id=pad)


@with_and_without_rounds
def test_after_a_stop_string(device, pair, drafting):
    ids, tokenizer = token_ids(1, 7, device), letter_tokenizer()
    with_few_tokens(pair[0].module, pair[1])
    stop = tokenizer.decode(pair[1].generate(ids, max_new_tokens=12)[0, -4:])
    call = {"input_ids": ids, "max_new_tokens": 30, "stop_strings": stop, "tokenizer": tokenizer}
    assert assert_same_output(*pair, drafting, **call).shape[1] < 20


@pytest.mark.parametrize("ends", [None, [96]], ids=["rows go on", "rows are padded"])
def test_after_a_criterion_has_stopped_the_rows_one_by_one(device, pair, ends):
    call = left_padded([5, 2, 4], device) | {"max_new_tokens": 20, "eos_token_id": ends, "pad_token_id": 7}
    assert_same_output(*pair, {}, **call, stopping_criteria=[StopAt([7, 13, 9])])


@with_and_without_rounds
@pytest.mark.parametrize("made", [1, 2, 6])
def test_after_an_interrupt_the_cache_holds_all_but_the_last_token_made(device, pair, drafting, made):
    def interrupt():
        raise KeyboardInterrupt

    (engine, untouched), ids = pair, token_ids(2, 9, device)
    with_few_tokens(engine.module, untouched)
    with torch.no_grad():
        cache = engine(ids[:, :4])[CACHE_NAME]
    before = copy.deepcopy(cache)
    with pytest.raises(KeyboardInterrupt):  # the streamer gets the prompt first
        engine.generate(
            ids, max_new_tokens=20, streamer=Interrupt(1 + made, interrupt), **drafting, **{CACHE_NAME: cache}
        )
    if made == 1:
        assert_unchanged(tensors_of(cache), tensors_of(before))
    else:
        assert_same_cache(cache, untouched.generate(ids, max_new_tokens=made, return_dict_in_generate=True)[CACHE_NAME])
    expected = untouched.generate(ids, max_new_tokens=12)
    again = engine.generate(expected[:, : 9 + made], max_new_tokens=12 - made, **{CACHE_NAME: cache})
    assert again.tolist() == expected.tolist()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_output_that_is_longer_than_a_chunk_of_prefill_after_an_earlier_turn(device, monkeypatch, rewind):
    engine, untouched = twins("qwen3_5_text", device)
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 10)
    inputs, caches = left_padded([9, 6], device), [DynamicCache(config=untouched.config) for _ in range(2)]
    for model, cache in zip((engine, untouched), caches, strict=True):
        with torch.no_grad():
            model(**{name: each[:, :5] for name, each in inputs.items()}, **{CACHE_NAME: cache})
        model.generate(**inputs, max_new_tokens=30, stopping_criteria=[StopAt([21, 21])], **{CACHE_NAME: cache})
    assert rewind.called
    assert_same_cache(*caches)


@pytest.mark.usefixtures("as_on_a_gpu")
@with_and_without_rounds
def test_states_are_computed_again_only_if_they_ran_on_and_the_caller_sees_them(device, drafting, rewind):
    (engine, untouched), ids = twins("qwen3_5_text", device), token_ids(1, 7, device)
    assert_same_output(engine, untouched, drafting, input_ids=ids, max_new_tokens=9)
    engine.generate(ids, max_new_tokens=20, stopping_criteria=[StopAt([12])], **drafting)
    assert not rewind.called
    assert_same_output(engine, untouched, drafting, input_ids=ids, max_new_tokens=20, stopping_criteria=[StopAt([12])])
    assert rewind.call_count == 1
