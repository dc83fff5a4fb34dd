"""A Batcher's life: threads, streams, bad requests, faults, new weights and its end."""

import asyncio
import gc
import math
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from ds_ops import Batcher, Sampling
from ds_ops.batching import worker
from ds_ops.runtime.paged.runner import PagedRunner
from tests.batching.oracle import alone, assert_greedy, assert_pool_is_idle, random_prompt, settle
from tests.batching.tokenizers import byte_level_tokenizer
from tests.inject.both_tiers import twins_of
from tests.models.twins import VOCABULARY, inject, random_model, twins
from tests.runtime.test_endurance import held_bytes

PROMPT, FEW = random_prompt(40), Sampling(max_new_tokens=6)


@contextmanager
def at_pass(number, act):
    """Calls `act` in the loop's thread, before that pass."""
    passes, forward = [], PagedRunner.forward

    def counted(*arguments):
        passes.append(None)
        if len(passes) == number:
            act()
        forward(*arguments)

    with mock.patch.object(PagedRunner, "forward", counted):
        yield


def loops():
    return [thread for thread in threading.enumerate() if thread.name == "ds_ops batcher"]


def test_threads_and_event_loops_stream_their_own_requests(device):
    engine, untouched = twins("qwen3", device)
    prompts = [random_prompt(length) for length in range(1, 25)]

    async def read(prompt):
        return [piece.token async for piece in batcher.submit(prompt, Sampling(max_new_tokens=12))]

    async def read_all(own):
        return await asyncio.gather(*map(read, own))

    with Batcher(engine, cache_tokens=256) as batcher, ThreadPoolExecutor(8) as pool:
        later = [pool.submit(asyncio.run, read_all(prompts[start : start + 6])) for start in (12, 18)]
        outputs = [*pool.map(lambda x: [p.token for p in batcher.submit(x, Sampling(max_new_tokens=12))], prompts[:12])]
        outputs += [tokens for each in later for tokens in each.result()]
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert len(tokens) == 12
        assert_greedy(untouched, prompt, tokens)


def test_tokens_come_before_the_end_and_a_cancel_frees_the_pages_at_the_next_step(device):
    engine, untouched = twins("llama", device)
    gate = threading.Event()
    with at_pass(5, lambda: gate.wait(120)), Batcher(engine, cache_tokens=128) as batcher:
        request = batcher.submit(PROMPT, Sampling(max_new_tokens=80))
        pieces = iter(request)
        first = [next(pieces).token for _ in range(3)]
        with pytest.raises(TimeoutError):
            request.result(0.01)
        request.cancel()
        result = request.result(0)
        gate.set()
        assert (result.tokens, result.finish_reason, result.text) == (first, "cancelled", None)
        assert first == alone(untouched, PROMPT, 3) and not list(pieces)
        assert_pool_is_idle(batcher)
        request.cancel()
        assert [piece.token for piece in request] == first


def test_requests_that_are_cancelled_before_they_start_cost_no_pass_and_no_reading_of_the_weights(device):
    engine, _ = twins("llama", device)
    gate = threading.Event()
    with Batcher(engine, cache_tokens=128) as batcher, mock.patch.object(worker, "_checksum") as checksum:
        batcher._loop.between_steps(lambda: gate.wait(120))
        for _ in range(100):
            batcher.submit(PROMPT, FEW).cancel()
        with mock.patch.object(PagedRunner, "forward") as forward:
            gate.set()
            assert_pool_is_idle(batcher)
    assert (checksum.call_count, forward.call_count) == (0, 0)


def test_text_that_is_far_too_long_is_refused_before_it_is_tokenized(device):
    tokenizer = byte_level_tokenizer()
    engine, _ = twins("llama", device, vocab_size=len(tokenizer))
    text = "a" * 5000
    with Batcher(engine, tokenizer, cache_tokens=64) as batcher:
        for prompt in (2 * text, [{"role": "user", "content": text}, {"role": "assistant", "content": text}]):
            with pytest.raises(ValueError, match=r"\d+ characters, and the limit is 8192"):
                batcher.submit(prompt)


def test_a_reader_whose_event_loop_has_closed_harms_nobody(device):
    engine, _ = twins("llama", device)
    gate = threading.Event()
    with at_pass(1, lambda: gate.wait(120)), Batcher(engine, cache_tokens=128) as batcher:
        request = batcher.submit(PROMPT, FEW)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(anext(aiter(request)), 0.01))
        gate.set()
        assert len(request.result(600).tokens) == 6


BAD_REQUESTS = [
    ([], {}, "the prompt is empty"),
    ([1] * 128, {}, "the model takes 128"),
    ([1, VOCABULARY], {}, f"the model has tokens 0 to {VOCABULARY - 1}"),
    ([1] * 65, {}, "the pool holds a sequence of 65 tokens"),
    ([1], {"max_new_tokens": 65}, "may reach 66: raise cache_tokens"),
    ([1], {"min_new_tokens": 65}, "may reach 66"),
    ("text", {}, "no tokenizer"),
    ([1], {"stop": "x"}, "the model's tokenizer"),
    ([1], {"regex": "x"}, "the model's tokenizer"),
    ([1], {"regex": "x", "json_schema": {}}, "both given"),
    ([1], {"json_schema": {"a": object()}}, "json_schema is no JSON"),
    ([1], {"min_new_tokens": 5, "max_new_tokens": 4}, "above max_new_tokens"),
    *(
        ([1], {name: value}, name)
        for name, values in {
            "max_new_tokens": (0, 2.5, True, "3"),
            "min_new_tokens": (-1,),
            "temperature": (-1, math.nan, math.inf, "hot", 10**400),
            "top_k": (-1, 0.5),
            "top_p": (0, 1.1, math.nan),
            "min_p": (-0.1, 2),
            "repetition_penalty": (0, math.inf),
            "presence_penalty": (math.nan,),
            "frequency_penalty": (-math.inf,),
            "logit_bias": ({VOCABULARY: 1}, {-1: 1}, {"3": 1}, {3: math.nan}, {3: math.inf}, [3]),
            "seed": (1.5, "a"),
            "stop": ("", ["a", ""], [3], 3, b"a"),
            "stop_token_ids": ([VOCABULARY], 3, "a"),
            "ignore_eos": ("no",),
            "logprobs": (-1, 129),
            "prompt_logprobs": (0.5,),
            "regex": (3,),
            "adapter": ("french",),
        }.items()
        for value in values
    ),
]


def test_a_bad_request_is_refused_at_once_and_touches_no_other(device):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=64) as batcher:
        good = batcher.submit(PROMPT, Sampling(max_new_tokens=25))
        for prompt, fields, message in BAD_REQUESTS:
            sampling = Sampling(**fields)
            with pytest.raises(ValueError, match=message):
                batcher.submit(prompt, sampling)
        with pytest.raises(ValueError, match=r"pass a ds_ops\.Sampling"):
            batcher.submit([1], {"top_k": 3})
        assert good.result(600).tokens == alone(untouched, PROMPT, 25)
        with mock.patch.object(PagedRunner, "forward") as forward:
            for prompts, sampling, message in [
                ([[1], [2], []], FEW, r"prompts\[2\]: the prompt is empty"),
                ([[1], [2]], [FEW, Sampling(top_p=2)], r"prompts\[1\]: top_p"),
                ([[1], [2]], [FEW], "2 prompts and 1 settings"),
                ("text", FEW, "pass a list of prompts"),
            ]:
                with pytest.raises(ValueError, match=message):
                    batcher.generate(prompts, sampling)
            assert batcher.generate([]) == []
            assert_pool_is_idle(batcher)
        forward.assert_not_called()


def test_a_bad_grammar_is_refused_at_submit(device):
    tokenizer = byte_level_tokenizer()
    engine, _ = twins("llama", device, vocab_size=len(tokenizer))
    with Batcher(engine, tokenizer, cache_tokens=64) as batcher:
        for name, grammar in [("regex", "(a"), ("json_schema", {"type": "colour"}), ("json_schema", "{")]:
            with pytest.raises(ValueError, match=f"the {name} cannot be used"):
                batcher.submit("a", Sampling(**{name: grammar}))


def test_what_cannot_be_batched_is_refused_with_the_reason(device):
    engine, untouched = twins("llama", device)
    for arguments, options, message in [
        ((untouched,), {}, r"call ds_ops\.install"),
        ((twins_of("jais2", device)[0],), {}, "'jais2' is not a fused family"),
        (("a name",), {}, "the engine of one causal language model"),
        ((engine, "a name"), {}, "the tokenizer is a str"),
        ((engine,), {"cache_tokens": 0}, "cache_tokens is 0"),
        ((engine,), {"max_running": 1.5}, "max_running is 1.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            Batcher(*arguments, **options)
    engine.module.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="the head has a"):
        Batcher(engine)
    assert not loops()


@pytest.mark.parametrize("fields", [{}, {"temperature": 1.0, "top_k": 1}, {"repetition_penalty": 1.0001}], ids=str)
def test_nan_in_one_request_fails_it_alone_and_its_pages_harm_no_later_one(device, replays, fields):
    engine, untouched = twins("llama", device)
    engine.module.model.embed_tokens.weight.data[0] = torch.nan
    sampling = Sampling(max_new_tokens=12, logit_bias={0: -math.inf} if fields else None, **fields)
    expected = alone(untouched, PROMPT[:5], 12, suppress_tokens=[0])
    with Batcher(engine, cache_tokens=64, prefix_cache=False) as batcher:
        spoilt, good = (batcher.submit(prompt, sampling) for prompt in ([0, *PROMPT[:30]], PROMPT[:5]))
        for read in (spoilt.result, lambda: list(spoilt)):
            with pytest.raises(RuntimeError, match="NaN"):
                read()
        assert good.result(600).tokens == expected
        assert [each.tokens for each in batcher.generate([PROMPT[:5]] * 3, sampling)] == [expected] * 3
        with pytest.raises(RuntimeError, match=r"prompts\[1\] failed.*NaN"):
            batcher.generate([PROMPT[:5], [0]], sampling)
        with pytest.raises(RuntimeError, match="forbid every token"):
            batcher.submit([4], Sampling(logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf))).result(600)
        assert_pool_is_idle(batcher)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("cancels", [False, True])
def test_nan_behind_a_shared_prefix_spoils_nobody_who_shares_it(device, family, cancels):
    engine, untouched = twins(family, device)
    engine.module.model.embed_tokens.weight.data[0] = torch.nan
    sampling, gate = Sampling(max_new_tokens=6, logit_bias={0: -math.inf}), threading.Event()
    with at_pass(1, lambda: gate.wait(120)), Batcher(engine, cache_tokens=256, step_tokens=11) as batcher:
        spoilt, *sharers = (batcher.submit(PROMPT + tail, sampling) for tail in ([0, *PROMPT], [], [7]))
        if cancels:
            batcher._loop.between_steps(lambda: batcher._loop.between_steps(spoilt.cancel))
        gate.set()
        results = [each.result(600) for each in sharers] + batcher.generate([PROMPT], sampling)
    for result, tail in zip(results, ([], [7], []), strict=True):
        assert result.tokens == alone(untouched, PROMPT + tail, 6, suppress_tokens=[0])
    assert results[-1].cached_tokens == 32


@pytest.mark.parametrize("reader", ["result", "for", "async for"])
def test_steps_are_kept_short_only_while_a_stream_is_read(device, reader):
    engine, untouched = twins("llama", device)
    sizes, forward, long = [], PagedRunner.forward, random_prompt(70, 1)
    decodes, has_arrived = threading.Event(), threading.Event()

    def measured(runner, inputs, scoring):
        sizes.append(len(inputs.tokens))
        if len(sizes) == 4:
            decodes.set()
            has_arrived.wait(120)
        forward(runner, inputs, scoring)

    async def first_piece(request):
        return await anext(aiter(request))

    read = {"result": lambda _: None, "for": lambda each: next(iter(each))}
    read["async for"] = lambda each: asyncio.run(first_piece(each))
    with (
        Batcher(engine, cache_tokens=512, step_tokens=8) as batcher,
        mock.patch.object(PagedRunner, "forward", measured),
    ):
        running = batcher.submit([3], Sampling(max_new_tokens=120, ignore_eos=True))
        read[reader](running)
        decodes.wait(120)
        arrival = batcher.submit(long, FEW)
        has_arrived.set()
        result = arrival.result(600)
    assert max(sizes) == (32 if reader == "result" else 8)
    assert result.tokens == alone(untouched, long, 6)


def test_an_error_in_the_loop_fails_every_open_request_with_its_cause(device):
    engine, _ = twins("llama", device)
    cause, gate = torch.OutOfMemoryError("no room"), threading.Event()

    def fail():
        gate.wait(120)
        raise cause

    with at_pass(4, fail), Batcher(engine, cache_tokens=128, max_running=2) as batcher:
        requests = [batcher.submit(PROMPT, FEW) for _ in range(5)]
        gate.set()
        for read in (*(each.result for each in requests), lambda: list(requests[0]), lambda: batcher.submit([1])):
            with pytest.raises(RuntimeError, match="has stopped, because of OutOfMemoryError: no room") as raised:
                read()
            assert raised.value.__cause__ is cause
    assert not loops()


def test_ctrl_c_in_generate_cancels_its_requests_and_the_batcher_goes_on(device):
    engine, untouched = twins("llama", device)
    main = threading.get_ident()
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    with Batcher(engine, cache_tokens=128) as batcher:
        with at_pass(30, lambda: signal.pthread_kill(main, signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            batcher.generate([PROMPT] * 500, Sampling(max_new_tokens=80))
        assert_pool_is_idle(batcher)
        assert batcher.submit(PROMPT, FEW).result(600).tokens == alone(untouched, PROMPT, 6)


def test_leaving_the_block_cancels_what_is_open_and_frees_the_memory(device):
    engine, _ = twins("llama", device)
    for _ in range(2):  # cuBLAS keeps some memory from the first time
        before = held_bytes(device)
        with Batcher(engine, cache_tokens=128, max_running=1) as batcher:
            requests = [batcher.submit(PROMPT, Sampling(max_new_tokens=80)) for _ in range(50)]
            next(iter(requests[1]))
            assert held_bytes(device) > before
    assert requests[-1].result(0).finish_reason == "cancelled" and not loops()
    assert held_bytes(device) == before
    with pytest.raises(RuntimeError, match="is closed"):
        batcher.submit(PROMPT)
    batcher.close()


def test_a_request_keeps_its_batcher_alive_and_no_longer(device):
    engine, untouched = twins("llama", device)
    request = Batcher(engine, cache_tokens=128).submit(PROMPT, FEW)
    gc.collect()
    assert request.result(600).tokens == alone(untouched, PROMPT, 6)
    del request
    assert not loops()


def test_a_batcher_and_a_model_that_were_made_in_inference_mode_work(device):
    with torch.inference_mode():
        engine, untouched = twins("llama", device)
        with Batcher(engine, cache_tokens=128) as batcher:
            assert batcher.submit(PROMPT, FEW).result(600).tokens == alone(untouched, PROMPT, 6)


def test_the_default_pool_serves_the_whole_context(device):
    engine, untouched = twins("gemma2", device)
    with Batcher(engine, max_running=8) as batcher:
        assert batcher.cache_tokens == 8 * 128
        assert batcher.submit(PROMPT).result(600).tokens == alone(untouched, PROMPT, 88)


def through_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)


@pytest.mark.parametrize(
    "load",
    [
        lambda model, other: model.load_state_dict(other.state_dict()),
        lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
        through_data,
    ],
    ids=["in place", "assigned", "through data"],
)
def test_new_weights_never_hit_the_prefixes_of_the_old(device, replays, load):
    engine, untouched = twins("llama", device)
    other = random_model("llama", seed=1).to(device)
    with Batcher(engine, cache_tokens=128) as batcher:
        for model in (untouched, other):
            first, second = (batcher.submit(PROMPT, FEW).result(600) for _ in range(2))
            assert (first.cached_tokens, second.cached_tokens) == (0, 32)
            assert first.tokens == second.tokens == alone(model, PROMPT, 6)
            load(engine.module, other)


def test_weights_that_change_while_requests_run_reach_those_that_wait(device):
    engine, _ = twins("llama", device)
    other = random_model("llama", seed=1).to(device)
    change = at_pass(4, lambda: engine.module.load_state_dict(other.state_dict()))
    with change, Batcher(engine, cache_tokens=128, max_running=1) as batcher:
        _, waited = batcher.generate([PROMPT] * 2, Sampling(max_new_tokens=12))
    assert waited.tokens == alone(other, PROMPT, 12)


def test_an_adapter_of_another_kind_that_is_added_stops_the_batcher_and_is_named(device):
    peft = pytest.importorskip("peft")
    engine, _ = twins("llama", device)
    with Batcher(engine, cache_tokens=128) as batcher:
        batcher.submit(PROMPT, FEW).result(600)
        settle(batcher)
        peft.get_peft_model(engine.module, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
        with pytest.raises(RuntimeError, match="adapter"):
            batcher.submit(PROMPT, FEW).result(600)


def test_a_soak_leaves_memory_flat(device):
    rounds, requests = (10, 2000) if device.type == "cuda" else (3, 30)
    engine = inject(random_model("qwen3"), device, torch.bfloat16)
    kinds = [{}, {"temperature": 0.8, "top_p": 0.9}, {"frequency_penalty": 0.5, "logprobs": 2}]
    draw, held = random.Random(0), []
    prompts = [PROMPT[: draw.choice([0, 32])] + random_prompt(draw.randint(1, 20), seed) for seed in range(requests)]
    settings = [Sampling(max_new_tokens=draw.randint(1, 12), **draw.choice(kinds)) for _ in prompts]
    with Batcher(engine, cache_tokens=4 * requests) as batcher:
        for _ in range(rounds):
            results = batcher.generate(prompts, settings)
            assert [len(each.tokens) for each in results] == [each.max_new_tokens for each in settings]
            assert_pool_is_idle(batcher)
            # A shape that first comes late brings a graph, which holds its result.
            graphs = batcher._worker._runner._pass.graphs._graphs.values()
            held.append(held_bytes(device) - sum(graph.result.untyped_storage().nbytes() for graph in graphs))
            assert not batcher._loop._open
    assert held[-1] <= held[1]
