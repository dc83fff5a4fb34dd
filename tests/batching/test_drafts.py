"""The drafts are those of the drafter's own arithmetic. A wrong one would only cost speed, so no token shows it."""

import random
from array import array
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ds_ops
from ds_ops import Batcher, Sampling
from ds_ops.batching import sizing
from ds_ops.batching.speculation import lookup
from ds_ops.batching.worker import Worker
from ds_ops.cache.pages import PAGE_SIZE
from ds_ops.inject.drafters import DrafterReader
from ds_ops.models.compat import CACHE_NAME
from ds_ops.models.drafter import Drafter
from tests.batching.drafters import assert_some_are_accepted, glide_for, paced, watching_drafts
from tests.batching.oracle import alone, assert_greedy, random_prompt
from tests.batching.test_tokens import with_shared_prefixes
from tests.loading.eagle_checkpoints import eagle_for
from tests.models.twins import twins

PROMPTS = [random_prompt(length) for length in (1, 40, 17)]


def drafts_of(engine, untouched, drafter, counts, new_tokens=24, prompts=PROMPTS, **options):
    """The Batcher and its drafts, once its tokens are checked."""
    with (
        paced(*counts),
        watching_drafts() as seen,
        Batcher(engine, drafter=drafter, **{"cache_tokens": 1024, "step_tokens": 24} | options) as batcher,
    ):
        results = batcher.generate(prompts, Sampling(max_new_tokens=new_tokens))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(untouched, prompt, result.tokens)
    assert seen
    return batcher, seen


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bloom"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_accepts_all_its_own_drafts_after_pauses_set_backs_and_cached_prefixes(
    device, replays, family, temperature
):
    engine, untouched = twins(family, device)
    prompts = with_shared_prefixes(random.Random(2), 10)
    with paced(0, 0, 0, 1, 3), Batcher(engine, drafter=untouched, cache_tokens=192, step_tokens=12) as batcher:
        results = batcher.generate(prompts, Sampling(max_new_tokens=30, temperature=temperature, seed=5))
    _, drafted, accepted = batcher.draft_counts
    assert accepted == drafted > 50 and any(result.cached_tokens for result in results)


def test_the_drafter_reads_a_cached_prefix_once_and_nothing_again_between_rounds(device):
    engine, untouched = twins("llama", device)
    prefix = random_prompt(4 * PAGE_SIZE)
    with (
        mock.patch.object(Worker, "catch_up", autospec=True, side_effect=Worker.catch_up) as catch_up,
        Batcher(engine, drafter=untouched, num_assistant_tokens=3, cache_tokens=512) as batcher,
    ):
        for last in range(1, 4):
            batcher.generate([[*prefix, last, 7, 8]], Sampling(max_new_tokens=21))
    assert [len(call.args[1].tokens) for call in catch_up.call_args_list] == [len(prefix) + 2, 2, 2]
    assert batcher.draft_counts == (15, 45, 45)


@torch.no_grad()
def glide_drafts(drafter, target, tokens, count):
    """Token by token through its own forward. Each glimpses the keys before it that the target has."""
    device, text, cache = target.device, list(tokens), None
    last = target(torch.tensor([tokens[:-1]], device=device))[CACHE_NAME].layers[-1]
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for place in range(len(tokens) + count - 1):
        seen = torch.tensor([min(place, len(tokens) - 1)], dtype=torch.int32, device=device)
        glimpse = ds_ops.GlideInput(table, last.keys, last.values, seen)
        ids = torch.tensor([text[place : place + 1]], device=device)
        output = drafter(ids, glide_input=glimpse, use_cache=True, **{CACHE_NAME: cache})
        cache = output[CACHE_NAME]
        if place + 1 == len(text):
            text.append(int(output.logits.argmax()))
    return text[len(tokens) :]


@pytest.mark.parametrize("layers", [1, 2])
def test_glide_glimpses_the_targets_pages(device, replays, layers):
    engine, untouched = twins("llama", device)
    drafter = glide_for(untouched, layers)
    _, seen = drafts_of(engine, untouched, drafter, (0, 3, 3), new_tokens=9)
    assert [chain for _, chain in seen] == [glide_drafts(drafter, untouched, text, len(chain)) for text, chain in seen]


def test_a_small_head_drafts_the_targets_tokens(device):
    engine, untouched = twins("llama", device)
    whole, small = glide_for(untouched), glide_for(untouched, draft_vocab_size=40)
    tokens = torch.arange(17, 97, 2, device=device)
    small.model.load_state_dict(whole.model.state_dict())
    small.lm_head.weight.data.copy_(whole.lm_head.weight[tokens])
    small.draft_vocabulary.copy_(tokens)
    lacking = torch.full((97,), -torch.inf, device=device).index_fill(0, tokens, 0)
    whole.lm_head.register_forward_hook(lambda _, __, logits: logits + lacking)
    _, seen = drafts_of(engine, untouched, small, (2,), new_tokens=6)
    assert [chain for _, chain in seen] == [glide_drafts(whole, untouched, text, len(chain)) for text, chain in seen]


@pytest.mark.parametrize("options", [{}, {"format_version": None, "large_hidden_size": 256, "large_head_dim": None}])
@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_glide_reads_no_page_that_a_window_has_given_back(device, family, options):
    engine, untouched = twins(family, device)
    is_finite, logits = torch.ones((), dtype=torch.bool, device=device), Drafter.logits

    def watched(*arguments):
        is_finite.logical_and_((result := logits(*arguments)).isfinite().all())
        return result

    with mock.patch.object(Drafter, "logits", watched):
        drafts_of(engine, untouched, glide_for(untouched, 2, **options), (0, 0, 0, 2, 7), new_tokens=40)
    assert is_finite


@pytest.mark.parametrize("counts", [(3,), (0, 0, 1, 2, 5)], ids=str)
def test_eagle_drafts_from_the_targets_states_and_is_mostly_right(device, replays, tmp_path, counts):
    engine, untouched = twins("llama", device, num_hidden_layers=4)
    eagle = eagle_for(untouched, taught=PROMPTS, new_tokens=24)
    batcher, seen = drafts_of(engine, untouched, eagle.save(tmp_path), counts, prompts=PROMPTS * 2, cache_tokens=160)
    assert [chain for _, chain in seen] == [eagle.drafts(untouched, text, len(chain)) for text, chain in seen]
    assert_some_are_accepted(batcher, 0.3)


@pytest.mark.parametrize(
    "options", [{"layers": 2, "window": 9, "norm_output": True}, {"width": 64, "own_embedding": True}]
)
def test_an_eagle_of_another_shape_drafts_as_it_should(device, tmp_path, options):
    engine, untouched = twins("gemma3_text", device)
    eagle = eagle_for(untouched, **options)
    _, seen = drafts_of(engine, untouched, eagle.save(tmp_path, "speculators"), (0, 0, 4), new_tokens=12)
    assert [chain for _, chain in seen] == [eagle.drafts(untouched, text, len(chain)) for text, chain in seen]


def test_eagle_runs_on_a_target_whose_layers_all_have_a_window(device, tmp_path):
    engine, untouched = twins("mistral", device)
    drafter, prompt = eagle_for(untouched).save(tmp_path), random_prompt(50)
    with paced(0, 0, 0, 0, 7), Batcher(engine, drafter=drafter, cache_tokens=64) as batcher:
        assert batcher.submit(prompt, Sampling(max_new_tokens=60)).result(600).tokens == alone(untouched, prompt, 60)
    assert batcher.draft_counts.rounds


def test_a_pages_size_counts_what_the_drafter_keeps(device, tmp_path):
    engine, untouched = twins("gemma3_text", device)
    for given_drafter in (untouched, eagle_for(untouched).save(tmp_path)):
        with Batcher(engine, drafter=given_drafter, cache_tokens=64) as batcher:
            runner, pages = batcher._worker._runner, batcher._loop.scheduler.tables.pool.size
            layers = *runner._store._layers, *runner._draft_memory.store._layers
            held = {each.data_ptr(): each.nbytes for pair in layers for each in pair}
            drafter = DrafterReader().read(given_drafter, engine.module, runner.decoder)
            expected = pages * sizing.page_bytes(runner.decoder, drafter)
            assert sum(held.values()) + runner._draft_memory.states.nbytes == expected


def slow_continuation(tokens, count, longest):
    def matched(end):
        sizes = range(1, min(longest, end) + 1)
        return max((size for size in sizes if tokens[end - size : end] == tokens[-size:]), default=0)

    size, end = max(((matched(end), end) for end in range(1, len(tokens))), default=(0, 0))
    return (tokens[end:] * count)[:count] if size else []


# The bytes of these also occur across two tokens.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 12))
def test_lookup_follows_the_longest_match_and_among_those_the_latest(tokens, count, longest):
    with mock.patch.object(lookup, "LONGEST_MATCH", longest):
        assert lookup.continuation(array("i", tokens), count) == slow_continuation(tokens, count, longest)
