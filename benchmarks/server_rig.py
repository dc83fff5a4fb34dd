"""The server's two processes around a model with random weights, which is never written to a disk.

The benchmark's own process is the engine's, so that one Batcher is timed with HTTP and without. The other one runs this
module. The clients have a third.
"""

import functools
import gc
import http.client
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.traces import MODELS, byte_level_tokenizer, random_model
from ds_ops.server import lifetime, listener
from ds_ops.server.engine import messages
from ds_ops.server.options import Options

ROOT = Path(__file__).resolve().parent.parent
_OPTIONS = Options(model="random", api_key=None)
_PATIENCE = 120
_tokenizer = functools.cache(byte_level_tokenizer)


class Rig:
    def __init__(self, model: str) -> None:
        from benchmarks.serve_rows import Bench  # not for the other process, since it imports deepspeed
        from ds_ops.server.engine import ranks

        self.model, vocabulary = model, MODELS[model].vocab_size
        with ExitStack() as stack:
            self._connection, theirs = socket.socketpair()
            stack.enter_context(self._connection)
            with theirs, listener.bind("127.0.0.1", 0, _OPTIONS.client_timeout) as listening:
                listening.listen()
                self._url, descriptors = listener.url(listening), [theirs.fileno(), listening.fileno()]
                command = [sys.executable, "-m", __name__, *map(str, [vocabulary, *descriptors])]
                self.http = subprocess.Popen(command, cwd=ROOT, pass_fds=descriptors, stdout=subprocess.DEVNULL)
            stack.callback(self._stop_http)
            self.bench = Bench(random_model(model, "cuda"))
            for undo in (self.bench.engine.destroy, self.bench.close, gc.unfreeze):
                stack.callback(undo)
            self.batcher = self.bench.batcher(tokenizer=_tokenizer(vocabulary))
            self.batcher._loop.weights_may_change = False  # as in the server, so that only HTTP makes the difference
            ranks.warm_up(self.batcher)
            self._stack = stack.pop_all()

    def start_serving(self) -> None:
        from ds_ops.server.engine.relay import Relay

        relay = threading.Thread(target=Relay(self.batcher, self._connection).serve, args=("a benchmark",), daemon=True)
        relay.start()
        self._stack.callback(relay.join, _PATIENCE)
        self._stack.callback(self._stop_http)
        self.metric("num_requests_running")

    def clients(self, load: Callable[..., Any], requests: list[Any], *arguments: Any) -> Any:
        """Runs one of `server_clients`' functions."""
        call = pickle.dumps((load.__name__, self._url, list(map(tuple, requests)), *arguments))
        command = [sys.executable, "-m", load.__module__]
        ran = subprocess.run(command, input=call, stdout=subprocess.PIPE, cwd=ROOT, check=True, timeout=_PATIENCE)
        return pickle.loads(ran.stdout)

    def metric(self, name: str) -> float:
        with closing(http.client.HTTPConnection(self._url.removeprefix("http://"), timeout=_PATIENCE)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        [value] = (sample.value for family in families for sample in family.samples if sample.name == f"ds_ops:{name}")
        return value

    def _stop_http(self) -> None:
        self.http.kill()
        self.http.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        vars(self).clear()


def _serve_http(vocabulary: int, engine_descriptor: int, listener_descriptor: int) -> None:
    tokenizer, engine = _tokenizer(vocabulary), socket.socket(fileno=engine_descriptor)
    lifetime.serve(_OPTIONS, tokenizer, messages.receive(engine), engine, socket.socket(fileno=listener_descriptor), 0)


if __name__ == "__main__":
    _serve_http(*map(int, sys.argv[1:]))
