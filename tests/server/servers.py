"""Servers for tests: the real command in a process, and its parts in threads, where a test can reach the engine."""

import asyncio
import copy
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import torch
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from ds_ops import Batcher
from ds_ops.server import listener
from ds_ops.server.app import make_app
from ds_ops.server.engine import messages
from ds_ops.server.engine.link import Link
from ds_ops.server.engine.relay import Relay
from ds_ops.server.options import KEY_VARIABLE, Options
from ds_ops.server.protocol.model import Model
from tests.models.twins import inject

CHECKOUT = Path(__file__).parents[2]
NAME = "small/model"
PATIENCE = 600 if torch.cuda.is_available() else 120  # a start may have to compile kernels


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it has not happened"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Address:
    def __init__(self, port, key=None):
        self.port, self.headers = port, {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=0, timeout=PATIENCE)

    def send(self, path, body=None, **headers):
        """The connection, with a request on it. `body` is JSON, bytes, an iterator of those, or None for a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def complete(self, prompt, extra=None, **fields):
        return self.client.completions.create(
            model=NAME, prompt=prompt, extra_body=extra, **{"temperature": 0} | fields
        )

    def chat(self, messages, extra=None, **fields):
        fields = {"temperature": 0, "max_tokens": 200} | fields
        return self.client.chat.completions.create(model=NAME, messages=messages, extra_body=extra, **fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        names = name, f"ds_ops:{name}"
        return sum(sample.value for family in families for sample in family.samples if sample.name in names)

    def wait_until_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        wait_until(lambda: not any(map(self.metric, gauges)))


def environment(**more):
    """The server runs where the tests' `device` would: on a GPU if there is one."""
    kept = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, "DS_OPS_BACKEND")}
    return kept | {"OMP_NUM_THREADS": "1"} | more


@contextmanager
def running(command, log, **variables):
    """A process, which does not outlive the block. Nor do its children."""
    with log.open("w") as file:
        options = {"stdout": file, "stderr": subprocess.STDOUT, "cwd": CHECKOUT, "env": environment(**variables)}
        process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


@contextmanager
def command(folder, log, *flags, launcher=(sys.executable, "-m"), key=None, **variables):
    """`python -m ds_ops serve`, once it has printed its address."""
    flags = "--port", "0", "--served-name", NAME, "--dtype", "float32", "--cache-tokens", "32768", *flags
    variables |= {KEY_VARIABLE: key} if key else {}
    with running([*launcher, "ds_ops", "serve", folder, *flags], log, **variables) as process:
        wait_until(lambda: "\ncurl " in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        server = Address(int(re.search(r"base URL is http://[\d.]+:(\d+)", log.read_text())[1]), key)
        server.process, server.log = process, log
        with server.client:
            yield server


@contextmanager
def in_threads(model, tokenizer, device, cache_tokens=2**15, **settings):
    options = Options(model=NAME, api_key=None, **settings)
    engine, (ours, theirs) = inject(copy.deepcopy(model), device), socket.socketpair()
    batcher = Batcher(engine, tokenizer, cache_tokens=cache_tokens, max_running=options.max_running)
    relay = Relay(batcher, theirs)

    def run_engine():
        with theirs, suppress(RuntimeError):
            relay.serve("in a thread")

    async def run_http():
        await link.open(ours)
        await http_server.serve([listening])
        link.close()
        await asyncio.sleep(0)

    threads = [threading.Thread(target=run_engine), threading.Thread(target=lambda: asyncio.run(run_http()))]
    threads[0].start()
    ready = messages.receive(ours)
    link = Link(ready, options.capacity)
    app = make_app(options, Model(NAME, tokenizer, ready), link)
    http_server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    listening = listener.bind("127.0.0.1", 0, options.client_timeout)
    listening.listen()
    server = Address(listening.getsockname()[1])
    server.batcher, server.relay, server.link = batcher, relay, link
    threads[1].start()
    try:
        with server.client:
            yield server
    finally:
        http_server.should_exit = True
        for thread in reversed(threads):
            thread.join()


@contextmanager
def held(server):
    """Keeps the engine of a server in threads from its next step."""
    is_held, may_go_on = threading.Event(), threading.Event()
    server.batcher._loop.between_steps(lambda: (is_held.set(), may_go_on.wait()))
    assert is_held.wait(PATIENCE)
    try:
        yield
    finally:
        may_go_on.set()
