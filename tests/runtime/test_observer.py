"""Scores, logits and stopping criteria stay on our loop and are transformers', also while a step runs ahead."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, StopStringCriteria, TopPLogitsWarper

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import capturing, graphs
from ds_ops.runtime.token_step import TokenStep
from tests.inject.both_tiers import letter_tokenizer
from tests.models.twins import FAMILIES, assert_ran_on_ds_ops, assert_same_logits, left_padded, token_ids, twins
from tests.runtime.test_loop import Recorder

ALL_OUTPUTS = dict.fromkeys(("return_dict_in_generate", "output_logits", "output_scores"), True)


class StopAt(StoppingCriteria):
    """Fires for each row at one length alone, and records its arguments."""

    def __init__(self, lengths):
        self.lengths, self.calls = lengths, []

    def __call__(self, input_ids, scores, **kwargs):
        self.calls.append((input_ids, scores))
        return torch.tensor(self.lengths, device=input_ids.device) == input_ids.shape[1]


class OverwritingGraph:
    is_alive = True

    def __init__(self, body, *_):
        self.body, self.result = body, None

    def replay(self):
        result = self.body()
        self.result = result if self.result is None else self.result.copy_(result)
        return self.result


@pytest.fixture
def running_ahead(device, monkeypatch):
    """Gives a CPU the dummy rows and the graphs of a GPU."""
    if device.type != "cuda":
        graph_rows = capturing.graph_rows
        monkeypatch.setattr(capturing, "graph_rows", lambda sequences, _: graph_rows(sequences, torch.device("cuda")))
        monkeypatch.setattr(capturing, "graph_obstacle", lambda _: None)
        monkeypatch.setattr(graphs, "capture", OverwritingGraph)


@pytest.fixture(params=["in step", "ahead"])
def either_pace(request, device, monkeypatch):
    if request.param == "ahead":
        request.getfixturevalue("running_ahead")
    else:
        monkeypatch.setattr(capturing, "graph_obstacle", lambda _: "the test wants none")


def assert_our_loop(engine):
    assert ds_ops.report(engine).loop.startswith("ds_ops, ")
    assert_ran_on_ds_ops(engine)


def assert_same_steps(ours, theirs):
    assert type(ours) is type(theirs)
    if theirs is not None:
        assert_same_logits(ours, theirs)  # which compares the dtypes and the devices too


def assert_same_output(engine, untouched, criterion=None, **request):
    """With the same stream, cache and calls of the criterion. Returns the sequences."""
    runs = []
    for model in (engine, untouched):
        streamer, own = Recorder(), [copy.deepcopy(criterion)] if criterion else []
        output = model.generate(**{"return_dict_in_generate": True} | request, streamer=streamer, stopping_criteria=own)
        runs.append((output, streamer.calls, own[0].calls if own else []))
    (ours, our_stream, our_calls), (theirs, their_stream, their_calls) = runs
    assert_our_loop(engine)
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert our_stream == their_stream
    assert_same_steps(ours.scores, theirs.scores)
    assert_same_steps(ours.logits, theirs.logits)
    for (our_ids, our_scores), (their_ids, their_scores) in zip(our_calls, their_calls, strict=True):
        torch.testing.assert_close(our_ids, their_ids, rtol=0, atol=0)
        assert_same_steps(our_scores, their_scores)
    assert ours[CACHE_NAME].get_seq_length() == theirs[CACHE_NAME].get_seq_length()
    first = next(index for index, layer in enumerate(theirs[CACHE_NAME].layers) if hasattr(layer, "keys"))
    assert_same_logits(*(output[CACHE_NAME].layers[first].keys for output in (ours, theirs)))
    return ours.sequences


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_untouched_scores_and_logits(device, running_ahead, family):
    engine, untouched = twins(family, device, {"max_out_tokens": 8})
    inputs = {"input_ids": token_ids(2, 5, device), "attention_mask": torch.ones(2, 5, dtype=torch.long, device=device)}
    assert_same_output(engine, untouched, **inputs, **ALL_OUTPUTS, max_new_tokens=7, repetition_penalty=1.3)


@pytest.mark.parametrize("outputs", [{}, {"output_scores": True}, {"output_logits": True}, ALL_OUTPUTS], ids=str)
@pytest.mark.parametrize("ends", [None, [3, 11, 40]], ids=["no end token", "end tokens"])
def test_rows_that_a_criterion_stops_go_on_as_the_untouched_models_do(device, either_pace, outputs, ends):
    engine, untouched = twins("llama", device, {"max_out_tokens": 8})
    request = {"max_new_tokens": 10, "min_new_tokens": 2, "repetition_penalty": 1.2, "pad_token_id": 7} | outputs
    for batch, latest in ((3, 99), (3, 12), (11, 13)):  # the second call has a graph from its first step on
        inputs = left_padded([5 - row % 3 for row in range(batch)], device)
        criterion = StopAt([*(6 + row * 3 % 7 for row in range(batch - 1)), latest])
        assert_same_output(engine, untouched, criterion, **inputs, **request, eos_token_id=ends)


def test_a_criterion_that_has_an_eos_token_id_brings_padding(device, either_pace):
    engine, untouched = twins("llama", device)
    criterion = StopAt([7, 11])
    criterion.eos_token_id = 5
    request = {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 7}
    sequences = assert_same_output(engine, untouched, criterion, **left_padded([4, 5], device), **request)
    assert sequences[0, 7:].tolist() == [7] * 4


def test_a_criterion_may_give_one_bool_and_follow_a_prompt_of_embeddings(device, running_ahead):
    engine, untouched = twins("llama", device)
    embeddings = untouched.get_input_embeddings()(token_ids(2, 5, device)).detach()
    request = {"max_new_tokens": 9, "stopping_criteria": [lambda ids, scores: len(scores) == ids.shape[1] == 4]}
    request |= {"inputs_embeds": embeddings, "repetition_penalty": 1.2} | ALL_OUTPUTS
    ours, theirs = (model.generate(**request) for model in (engine, untouched))
    assert ours.sequences.shape == (2, 4) and torch.equal(ours.sequences, theirs.sequences)
    assert_same_steps(ours.scores, theirs.scores)
    assert_our_loop(engine)


@pytest.mark.parametrize("place", ["argument", "generation_config", "model"])
def test_stop_strings_end_rows_wherever_they_are_stated(device, either_pace, place):
    engine, untouched = twins("llama", device)
    inputs, tokenizer = left_padded([3, 9], device), letter_tokenizer()
    settings = {"max_new_tokens": 9, "min_new_tokens": 9, "eos_token_id": 0, "pad_token_id": 0}
    whole = untouched.generate(**inputs, **settings)
    strings = tokenizer.batch_decode([whole[0, 7:11], whole[1, 12:15]])  # the first begins in the prompt
    request = settings | ALL_OUTPUTS | {"stop_strings": strings}
    if place == "generation_config":
        request = {place: GenerationConfig(**request)}
    elif place == "model":
        engine.module.generation_config.stop_strings = untouched.generation_config.stop_strings = strings
        del request["stop_strings"]
    sequences = assert_same_output(engine, untouched, **inputs, **request, tokenizer=tokenizer)
    assert sequences.shape[1] <= 15 and not sequences[0, 11:].any()
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        engine.generate(**inputs, **request)


def test_the_callers_stop_string_criterion_takes_the_place_of_stop_strings(device):
    engine, untouched = twins("llama", device)
    request, tokenizer = {"input_ids": token_ids(1, 4, device), "max_new_tokens": 8}, letter_tokenizer()
    whole = untouched.generate(**request)[0]
    request |= {"stop_strings": tokenizer.decode(whole[3:5]), "tokenizer": tokenizer}
    request["stopping_criteria"] = [StopStringCriteria(tokenizer, tokenizer.decode(whole[3:9]))]
    assert engine.generate(**request).tolist() == untouched.generate(**request).tolist() == [whole[:9].tolist()]
    assert_our_loop(engine)


@pytest.mark.parametrize(("seconds", "tokens"), [(-1.0, 1), (1e6, 6)])
def test_max_time_ends_a_call_once_it_has_passed(device, running_ahead, seconds, tokens):
    request = {"input_ids": token_ids(2, 4, device), "max_new_tokens": 6, "max_time": seconds}
    assert assert_same_output(*twins("llama", device), **request).shape[1] == 4 + tokens


def test_the_next_step_is_launched_before_the_host_judges_a_token(device, running_ahead, monkeypatch):
    engine, _ = twins("llama", device)
    request = {"input_ids": token_ids(2, 4, device), "max_new_tokens": 5, **ALL_OUTPUTS}
    engine.generate(**request)
    launch, judge, events = TokenStep.launch, StopStringCriteria.__call__, []
    monkeypatch.setattr(TokenStep, "launch", lambda self: events.append("launch") or launch(self))
    monkeypatch.setattr(
        StopStringCriteria, "__call__", lambda self, ids, _: events.append(ids.device.type) or judge(self, ids, None)
    )
    engine.generate(**request, stop_strings="no such text", tokenizer=letter_tokenizer())
    assert events == ["launch", "cpu"] * 4 + ["cpu"]


def test_sampled_scores_are_the_untouched_models_for_the_same_tokens(device, running_ahead):
    engine, untouched = twins("llama", device)
    request = {"do_sample": True, "temperature": 0.7, "top_k": 6, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.2}
    request |= {"eos_token_id": 1, "pad_token_id": 7} | ALL_OUTPUTS
    torch.manual_seed(0)
    ours = engine.generate(token_ids(3, 4, device), **request, max_new_tokens=6, stopping_criteria=[StopAt([6, 0, 0])])
    assert_our_loop(engine)
    for index, scores in enumerate(ours.scores):
        ids = ours.sequences[:, : 4 + index]
        theirs = untouched.generate(ids, attention_mask=torch.ones_like(ids), **request, max_new_tokens=1)
        assert_same_logits(scores, theirs.scores[0])
        assert_same_logits(ours.logits[index], theirs.logits[0])


def test_a_sampled_token_keeps_its_score_where_transformers_would_cut_it_off(device, monkeypatch):
    engine, _ = twins("llama", device)
    monkeypatch.setattr(TopPLogitsWarper, "__call__", lambda self, ids, scores: torch.full_like(scores, -torch.inf))
    request = {"do_sample": True, "temperature": 0.5, "top_p": 0.9, "eos_token_id": None, "max_new_tokens": 4}
    output = engine.generate(token_ids(2, 4, device), **request, **ALL_OUTPUTS)
    scores, logits, drawn = torch.stack(output.scores, 1), torch.stack(output.logits, 1), output.sequences[:, 4:, None]
    assert_same_logits(scores.gather(2, drawn), logits.gather(2, drawn) / 0.5)
    assert scores.isfinite().sum() == drawn.numel()


def test_a_criterion_that_raises_leaves_the_cache_at_what_was_streamed(device, running_ahead):
    engine, untouched = twins("llama", device)
    ids, cache, streamer = token_ids(2, 5, device), DynamicCache(), Recorder()
    expected, failing = untouched.generate(ids, max_length=14), [lambda ids, _: 1 / (ids.shape[1] - 9) > 1]
    with pytest.raises(ZeroDivisionError):
        engine.generate(ids, max_length=14, stopping_criteria=failing, streamer=streamer, **{CACHE_NAME: cache})
    assert (len(streamer.calls), cache.get_seq_length()) == (4, 7)
    assert torch.equal(engine.generate(expected[:, :8], max_length=14, **{CACHE_NAME: cache}), expected)


def test_the_engine_keeps_no_scores_after_the_call(device):
    engine, _ = twins("llama", device)
    scores = weakref.ref(engine.generate(token_ids(1, 4, device), max_new_tokens=3, **ALL_OUTPUTS).scores[0])
    gc.collect()
    assert scores() is None


@pytest.mark.parametrize("reason", ["output_scores", "output_logits", "stop_strings", "MaxTimeCriteria"])
def test_speculation_leaves_each_steps_outputs_to_transformers_and_stops_by_itself(device, reason):
    engine, untouched = twins("llama", device)
    request = {"input_ids": token_ids(1, 4, device).repeat(1, 2), "max_new_tokens": 5, "return_dict_in_generate": True}
    request |= {
        "stop_strings": {"stop_strings": "no such text", "tokenizer": letter_tokenizer()},
        "MaxTimeCriteria": {"max_time": 1e6},
    }.get(reason, {reason: True})
    ours, theirs = (model.generate(**request, prompt_lookup_num_tokens=2) for model in (engine, untouched))
    assert list(ours) == list(theirs) and torch.equal(ours.sequences, theirs.sequences)
    loop = f"transformers, because {reason} is " if reason.startswith("output") else "ds_ops, with"
    assert ds_ops.report(engine).loop.startswith(loop)
