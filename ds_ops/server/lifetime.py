"""Runs the application on uvicorn, until a signal or the engine's end."""

import asyncio
import gc
import resource
import signal
import socket
import sys
from types import FrameType
from typing import Any

import uvicorn
import uvloop

from ds_ops.server import listener as listening
from ds_ops.server.app import make_app
from ds_ops.server.connection import Connection
from ds_ops.server.engine.link import Link
from ds_ops.server.engine.messages import Ready
from ds_ops.server.errors import ApiError
from ds_ops.server.options import Options
from ds_ops.server.protocol.model import Model

_LAST_WORDS_SECONDS = 1  # for the errors to reach their clients, and for a probe to see /health fail
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is closed as they reuse it


def serve(
    options: Options, tokenizer: Any, ready: Ready, engine: socket.socket, listener: socket.socket, grace: float
) -> None:
    """After a signal, open requests have `grace` seconds. Raises ValueError if the engine has stopped."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 are fewer than the queue
    listening.listen(listener)
    model = Model(options.name, tokenizer, ready, options.adapters)
    link = Link(ready, options.capacity)
    server = _Server(options, model, link, grace)
    gc.collect()
    gc.freeze()  # a full collection would walk all that the imports have made, and pause every stream
    if failure := uvloop.run(server.run_on(engine, listener)):
        raise ValueError(failure)


class _Server(uvicorn.Server):
    def __init__(self, options: Options, model: Model, link: Link, grace: float) -> None:
        config = uvicorn.Config(
            make_app(options, model, link),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._options, self._model, self._link, self._grace = options, model, link, grace

    async def run_on(self, engine: socket.socket, listener: socket.socket) -> str | None:
        """Returns what has stopped the engine, if anything has."""
        link = self._link
        await link.open(engine)
        watching = asyncio.create_task(self._watch_engine())
        try:
            await self.serve([listener])
            return link.listening.result() if link.listening.done() else None
        finally:
            watching.cancel()
            link.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        [listener], ready = sockets or [], self._link.ready
        sizes = f"a context of {ready.context:,} tokens, and a pool of {ready.cache_tokens:,}"
        print(f"Serving {self._model.name} ({ready.description}) with {sizes}.")
        print(f"The base URL is {listening.url(listener)}/v1. Try:")
        print(listening.curl_line(listener, self._options, bool(self._model.chat.template)), flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._link.listening.done():
            print(f"Stopping. Open requests have {self._grace:g} s, or until the next Ctrl-C.", file=sys.stderr)
        deadline = asyncio.get_running_loop().call_later(self._grace, self._end_requests)
        await super().shutdown(sockets)
        deadline.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and an orderly stop should exit with 0."""
        if self.should_exit and sig == signal.SIGINT:
            asyncio.get_running_loop().call_soon_threadsafe(self._end_requests)
        self.should_exit = True

    async def _watch_engine(self) -> None:
        await asyncio.wait([self._link.listening])
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        self.should_exit = True
        self._drop_connections()

    def _end_requests(self) -> None:
        self._link.fail_all(ApiError("the server is shutting down: try again", status=503, code="shutting_down"))
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
