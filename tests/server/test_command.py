"""The process of `python -m ds_ops serve`: its start, its ranks and its end."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from transformers import AutoConfig

from ds_ops.__main__ import main
from ds_ops.server import listener
from tests.batching.oracle import assert_greedy
from tests.server import servers
from tests.server.conftest import KEY
from tests.server.servers import PATIENCE, wait_until
from tests.server.test_completions import ENDLESS
from tests.server.test_faults import LONG
from tests.server.test_refusals import COMPLETE, error_of


def engine_of(server):
    [engine] = psutil.Process(server.process.pid).children()
    return engine


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_the_start_shows_its_progress_and_a_curl_line_that_works(server):
    log = server.log.read_text()
    assert log.index("Loading the weights") < log.index("Making the KV pool") < log.index(server.url)
    assert "warning: anyone" not in log
    listening = [
        each.laddr.ip for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]
    [curl] = (line for line in log.splitlines() if line.startswith("curl "))
    run = subprocess.run(curl, shell=True, env=servers.environment(DS_OPS_API_KEY=KEY), capture_output=True)
    if run.returncode == 127:
        pytest.skip("there is no curl")
    assert json.loads(run.stdout)["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drafter", "small", "--prompt-lookup-num-tokens", "4"], "give only one"),
        (["--num-assistant-tokens", "4"], "give --drafter or"),
        (["--prompt-lookup-num-tokens", "64"], "--prompt-lookup-num-tokens is 64"),
        (["--api-key", ""], "the API key is empty"),
        (["--client-timeout", "0"], "client_timeout is 0"),
        (["--served-name", ""], "give --served-name some text"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_loads(flags, message, capsys):
    assert main(["serve", "./absent", *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./absent", "--port", str(taken.getsockname()[1])]) == 1
    assert "give another --host or --port" in capsys.readouterr().err


def test_a_port_that_is_taken_while_the_model_loads_is_refused_too():
    with listener.bind("127.0.0.1", 0, 1) as slower, listener.bind(*slower.getsockname(), 1) as faster:
        listener.listen(faster)
        with pytest.raises(ValueError, match="give another --host or --port"):
            listener.listen(slower)


def test_a_model_off_the_fused_tier_is_refused_and_an_open_host_is_warned_of(tmp_path, capsys, monkeypatch):
    """The socket never listens, since the start fails."""
    monkeypatch.delenv("DS_OPS_API_KEY", raising=False)
    AutoConfig.for_model("olmo").save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), "--host", "0.0.0.0", "--port", "0"]) == 1
    said = capsys.readouterr().err
    assert "'olmo' is not a fused family" in said and "anyone who can reach 0.0.0.0" in said


@pytest.mark.slow
def test_a_checkpoints_code_is_not_run(tmp_path, capsys):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert main(["serve", str(tmp_path), "--port", "0"]) == 1
    assert "cannot load the configuration" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_sigterm_lets_a_running_request_finish(folder, tmp_path):
    with servers.command(folder, tmp_path / "log", "--shutdown-timeout", str(PATIENCE)) as server:
        engine = engine_of(server)
        engine.suspend()
        with ThreadPoolExecutor() as pool:
            connection = server.send(COMPLETE, LONG | {"max_tokens": 200})
            assert server.fetch("/health")[0] == 200  # by now it has read the request
            for process in (server.process, engine):  # as a service manager does
                process.terminate()
            reply = pool.submit(lambda: json.load(connection.getresponse()))
            wait_until(lambda: refuses_connections(server))
            engine.resume()
            assert reply.result()["usage"]["completion_tokens"] == 200
        assert server.process.wait(PATIENCE) == 0 and has_ended(engine)
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "signals"), [(0.2, [signal.SIGTERM]), (PATIENCE, [signal.SIGINT] * 2)])
def test_a_request_that_outlasts_the_stop_gets_an_error(folder, tmp_path, timeout, signals):
    with servers.command(folder, tmp_path / "log", "--shutdown-timeout", str(timeout)) as server:
        stream = server.complete("a", ENDLESS, max_tokens=30000, stream=True)
        unfinished = server.send(COMPLETE, b"{", Content_Length="2")
        for number in signals:
            server.process.send_signal(number)
            wait_until(lambda: refuses_connections(server))
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log.read_text()
        unfinished.close()


@pytest.mark.slow
def test_a_killed_engine_fails_the_requests_and_the_process(folder, tmp_path):
    with servers.command(folder, tmp_path / "log") as server, ThreadPoolExecutor() as pool:
        stream = server.complete("a", ENDLESS, max_tokens=30000, stream=True)
        whole = pool.submit(server.fetch, COMPLETE, LONG)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        engine_of(server).kill()
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        error_of(whole.result(), 503)
        assert server.process.wait(PATIENCE) == 1
        assert server.log.read_text().splitlines()[-1].startswith("error: the engine has stopped")


@pytest.mark.slow
def test_a_killed_server_leaves_no_engine(folder, tmp_path):
    with servers.command(folder, tmp_path / "log") as server:
        engine = engine_of(server)
        server.process.kill()
        wait_until(lambda: has_ended(engine))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_a_launcher_starts_two_ranks_that_give_the_models_tokens_and_stop_in_order(
    folder, tmp_path, untouched, launcher
):
    port = str(servers.free_port())
    module, *flags = {
        "torchrun": ["torch.distributed.run", "--nproc-per-node", "2", "--master-port", port, "-m"],
        "deepspeed": ["deepspeed.launcher.runner", "--num_gpus", "2", "--master_port", port, "--module"],
    }[launcher]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if launcher == "deepspeed" and torch.cuda.is_available():
        pytest.skip("this launcher shows the GPUs to its ranks again")
    with servers.command(
        folder, tmp_path / "log", launcher=[sys.executable, "-m", module, *flags], **variables
    ) as server:
        assert "2 ranks" in server.log.read_text()
        processes = psutil.Process(server.process.pid).children(recursive=True)
        stream = server.complete([5, 6, 7], ENDLESS, max_tokens=60, stream=True)
        # deepspeed passes no signal on to the process that it starts for each host.
        (processes[0] if launcher == "deepspeed" else server.process).terminate()
        tokens = [token for chunk in stream for token in chunk.choices[0].token_ids]
        assert len(tokens) == 60
        assert_greedy(untouched, [5, 6, 7], tokens)
        wait_until(lambda: all(map(has_ended, processes)))
        assert "terminate called" not in server.log.read_text()
