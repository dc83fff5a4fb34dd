"""The example's two replicas on Ray Serve, on a CPU."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest
import yaml

from tests.batching.oracle import assert_greedy, random_prompt
from tests.server import servers
from tests.server.servers import CHECKOUT, NAME, wait_until
from tests.server.test_command import has_ended
from tests.server.test_completions import ENDLESS

pytestmark = pytest.mark.slow

# `serve run` would join any Ray that runs on this machine, so this starts one of its own first.
_RUN = """
import sys, ray
from ray.serve.scripts import cli
ray.init(address="local", namespace="serve", num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=10**8)
cli(["run", sys.argv[1]])
"""


@pytest.fixture
def cluster(folder, tmp_path):
    pytest.importorskip("ray.serve")
    config = yaml.safe_load((CHECKOUT / "examples" / "replicas.yaml").read_text())
    [application], port = config["applications"], servers.free_port()
    config["http_options"]["port"] = port
    application["args"] |= {"model": folder, "served_name": NAME, "cache_tokens": 2**15}
    application["deployments"][0]["ray_actor_options"]["num_gpus"] = 0
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    # Without this file in its home, Ray asks the clouds' metadata addresses, even with its usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command, log = [sys.executable, "-c", _RUN, tmp_path / "config.yaml"], tmp_path / "log"
    with servers.running(command, log, DS_ACCELERATOR="cpu", **private) as process:
        server = servers.Address(port)
        server.process = process

        def is_up():
            assert process.poll() is None, log.read_text()
            with suppress(ConnectionError):
                return server.fetch("/health")[0] == 200

        wait_until(is_up)
        yield server


def engines(server):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("ds_ops.server.engine" in process.cmdline())
    return found


def serving_replicas(server):
    """By the starts of each one's two processes, which its metrics show. Two engines may start in one clock tick."""
    pages = (server.fetch("/metrics")[1] for _ in range(30))
    starts = {tuple(re.findall(r"(?m)^\w*process_start_time_seconds (.+)$", page)) for page in pages}
    return {both for both in starts if len(both) == 2}


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_one_of_two_replicas_is_killed_under_load_and_comes_back(cluster, untouched, victim):
    first_two = wait_until(lambda: len(found := serving_replicas(cluster)) == 2 and found)
    answers, is_over = [], threading.Event()

    def keep_asking(prompt):
        client = cluster.client.with_options(max_retries=20)
        while not is_over.is_set():
            reply = client.completions.create(model=NAME, prompt=prompt, temperature=0, extra_body=ENDLESS)
            answers.append((prompt, reply.choices[0].token_ids))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, random_prompt(5 + number)) for number in range(4)]
        try:
            wait_until(lambda: len(answers) > 20)
            engine = engines(cluster)[0]
            (engine.parent() if victim == "replica" else engine).kill()
            enough = len(answers) + 20
            wait_until(lambda: len(answers) > enough or any(client.done() for client in clients))
        finally:
            is_over.set()
    for client in clients:
        client.result()
    for prompt, tokens in {(tuple(prompt), tuple(tokens)) for prompt, tokens in answers}:
        assert len(tokens) == 16
        assert_greedy(untouched, list(prompt), list(tokens))
    wait_until(lambda: has_ended(engine) and serving_replicas(cluster) - first_two)

    # More than Ray lets two replicas take by default.
    streams = [cluster.complete("a", ENDLESS, max_tokens=30000, stream=True) for _ in range(12)]
    assert all(next(stream).choices[0].token_ids for stream in streams)
    for stream in streams:
        stream.close()
    wait_until(lambda: cluster.metric("request_cancelled_total"))
    with pytest.raises(openai.BadRequestError, match="temperature"):
        cluster.complete("a", temperature=-1)
