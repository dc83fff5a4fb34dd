"""Clients that go or stall, full queues and pools, and an engine that fails."""

import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import openai
import pytest
import torch

from benchmarks import server_clients
from ds_ops.server.engine.generation import Generation
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.model import Model
from tests.batching.oracle import assert_greedy, assert_pool_is_idle, random_prompt
from tests.server import servers
from tests.server.servers import NAME, PATIENCE, held, wait_until
from tests.server.test_completions import ENDLESS
from tests.server.test_refusals import COMPLETE, error_of

LONG = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_request(server, stream):
    server.wait_until_idle()
    cancelled = server.metric("request_cancelled_total")
    connection = server.send(COMPLETE, LONG | {"stream": stream, "n": 2})
    wait_until(lambda: server.metric("num_requests_running") == 2)
    connection.close()
    server.wait_until_idle()
    assert server.metric("request_cancelled_total") == cancelled + 2


def test_a_client_that_stops_reading_or_sending_is_let_go(untouched, tokenizer, device):
    with servers.in_threads(untouched, tokenizer, device, client_timeout=0.5) as server:
        connection = server.send(COMPLETE, LONG | {"stream": True, "logprobs": 20, "n": 8})
        wait_until(lambda: server.metric("request_cancelled_total") == 8)
        server.wait_until_idle()
        connection.close()
        error_of(server.fetch(COMPLETE, b"{", Content_Length="2"), 408)


def test_a_full_queue_refuses_and_then_has_room_again(untouched, tokenizer, device):
    with servers.in_threads(untouched, tokenizer, device, max_running=1, max_queue=2) as server:
        with held(server):
            streams = [server.complete([5], ENDLESS, stream=True) for _ in range(2)]
            with pytest.raises(openai.RateLimitError, match="the queue is full") as refused:
                server.complete([5], n=2)
            with pytest.raises(openai.BadRequestError, match="the server holds 3"):
                server.complete([5], n=4)
            streams.append(server.complete([5], ENDLESS, stream=True))
            error_of(server.fetch(COMPLETE, LONG), 429)
            streams.pop(1).close()  # while it waits
            wait_until(lambda: server.metric("request_cancelled_total"))
            streams.append(server.complete([5], ENDLESS, stream=True))
        assert refused.value.response.headers["retry-after"] == "1"
        assert [sum(len(chunk.choices[0].token_ids) for chunk in stream) for stream in streams] == [16] * 3


@pytest.mark.parametrize("stops", [False, True])
def test_bodies_that_wait_to_be_tokenized_fill_the_queue_and_hold_up_no_small_one_and_no_stop(
    untouched, tokenizer, device, monkeypatch, stops
):
    read_prompt, may_go_on, count = Model.read_prompt, threading.Event(), 40  # more than asyncio has threads
    prompts = []

    def slow_if_large(model, prompt, param):
        prompts.append(prompt)
        assert prompt != "large" or may_go_on.wait(PATIENCE)
        return read_prompt(model, prompt, param)

    monkeypatch.setattr(Model, "read_prompt", slow_if_large)
    small, large = {"prompt": "a", "max_tokens": 1}, {"prompt": "large", "max_tokens": 1, "user": "a" * 2**17}
    with servers.in_threads(untouched, tokenizer, device, max_running=1, max_queue=count) as server:
        try:
            waiting = [server.send(COMPLETE, large) for _ in range(count)]
            wait_until(lambda: server.link._unread == count)
            assert server.fetch(COMPLETE, small)[0] == 200
            waiting.append(server.send(COMPLETE, large))
            wait_until(lambda: server.link._unread == count + 1)
            error_of(server.fetch(COMPLETE, small), 429)
            if stops:
                server.link.fail_all(ApiError("the server is shutting down", status=503))
        finally:
            may_go_on.set()
        for connection in waiting:
            with closing(connection):
                assert connection.getresponse().status == (503 if stops else 200)
        assert prompts.count("large") == (4 if stops else count + 1)


def test_the_scheduler_knows_which_requests_stream(untouched, tokenizer, device):
    with servers.in_threads(untouched, tokenizer, device) as server, held(server):
        for number, stream in enumerate((True, False)):
            with closing(server.send(COMPLETE, LONG | {"stream": stream})):
                assert wait_until(partial(server.relay.jobs.get, number)).output.is_streamed == stream


def test_a_full_pool_sets_requests_back_and_all_finish(untouched, tokenizer, device):
    prompts = [random_prompt(30, seed) for seed in range(6)]
    with servers.in_threads(untouched, tokenizer, device, cache_tokens=160) as server:
        for prompt, choice in zip(prompts, server.complete(prompts, ENDLESS, max_tokens=70).choices, strict=True):
            assert len(choice.token_ids) == 70
            assert_greedy(untouched, prompt, choice.token_ids)
        assert server.metric("num_preemptions_total") > 0
        assert_pool_is_idle(server.batcher)


def test_nan_fails_its_own_request_alone(untouched, tokenizer, device):
    poisoned = type(untouched)(untouched.config).eval()
    poisoned.load_state_dict(untouched.state_dict())
    poisoned.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("~")] = torch.nan
    with servers.in_threads(poisoned, tokenizer, device) as server:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete(["a", "~"], ENDLESS, max_tokens=30000)
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.complete("~", stream=True))
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.client.responses.create(model=NAME, input="~", stream=True))
        assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
        server.wait_until_idle()


def test_an_error_in_the_engine_reaches_every_open_request_and_health(untouched, tokenizer, device):
    with servers.in_threads(untouched, tokenizer, device) as server, ThreadPoolExecutor() as pool:
        stream = server.complete("a", ENDLESS, max_tokens=30000, stream=True)
        whole = pool.submit(server.fetch, COMPLETE, LONG)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        server.batcher._loop.between_steps(lambda: 1 / 0)
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        for reply in (whole.result(), server.fetch("/health"), server.fetch(COMPLETE, LONG)):
            assert error_of(reply, 503)["code"] == "engine_stopped"


def test_a_client_that_goes_while_its_grammar_compiles_leaves_nothing(untouched, tokenizer, device):
    body = json.dumps(LONG | {"structured_outputs": {"regex": "a+"}}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
    with servers.in_threads(untouched, tokenizer, device) as server:
        with server.batcher._intake.grammars._lock:
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(head + body)
                [generation] = wait_until(lambda: list(server.link._unjudged.values()))
            wait_until(lambda: generation.is_abandoned)
            assert server.complete("a", max_tokens=1).choices  # it does not wait behind the grammar
        wait_until(lambda: server.metric("request_cancelled_total") and not server.relay.jobs)
        assert_pool_is_idle(server.batcher)


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_crowd_with_a_third_dropped_or_malformed_leaves_nothing_behind(untouched, tokenizer, device, count):
    requests = [(random_prompt(1 + number % 50, number), 2 + number % 9) for number in range(count)]
    with servers.in_threads(untouched, tokenizer, device, cache_tokens=2048) as server:
        outcomes = server_clients.run(server_clients.soak, f"http://127.0.0.1:{server.port}", requests, 32)
        assert outcomes == {"served": count - count // 3, "dropped": count // 6, "malformed": count // 3 - count // 6}
        wait_until(lambda: not (server.relay.jobs or server.link._sequences or server.batcher._loop._open))
        assert_pool_is_idle(server.batcher)
        server.wait_until_idle()
        gc.collect()
        assert not [each for each in gc.get_objects() if type(each) is Generation]
