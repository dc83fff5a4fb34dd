"""One request that generates, from its body to the last byte of its reply. A client that has gone frees it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ds_ops.server import limits
from ds_ops.server.engine.generation import Generation
from ds_ops.server.engine.link import Link
from ds_ops.server.errors import ApiError
from ds_ops.server.protocol.reply import Reply

_logger = logging.getLogger("ds_ops")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
# A large body can take seconds to tokenize. In the loop's own threads, a few would hold up every other request.
_LARGE_BYTES = 2**16
_LARGE_READERS = ThreadPoolExecutor(4, "ds_ops large bodies")


class Endpoint:
    """An ASGI application. `read` makes a reply of a body, and `timeout` is the seconds that a client may stall."""

    def __init__(self, read: Callable[[bytes], Reply], link: Link, timeout: float) -> None:
        self._read, self._link, self._timeout = read, link, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await self._body(Request(scope, receive))
            with self._link.place_in_queue():  # the streams go on while a long prompt is tokenized
                threads = _LARGE_READERS if len(body) > _LARGE_BYTES else None
                reply = await asyncio.get_running_loop().run_in_executor(threads, self._read_if_open, body)
            del body
            generation = self._link.submit(reply.order)
            try:
                await _Exchange(reply, generation, self._link, send).run(receive, self._timeout)
            finally:
                self._link.release(generation)

    def _read_if_open(self, body: bytes) -> Reply:
        self._link.check_open()  # a stop should not wait for a backlog that nothing will run
        return self._read(body)

    async def _body(self, request: Request) -> bytes:
        # A web page can post any other type to a port on this machine, without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("the body is not declared as JSON: send the header Content-Type: application/json")
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for part in request.stream():
                    body += part
                    _check_size(len(body))
        except TimeoutError:
            raise ApiError(f"the body has not come within {self._timeout:g} s: send it faster", status=408) from None
        return bytes(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(
            f"the body has more than {limits.BODY_BYTES} bytes: send less", status=413, code="body_too_large"
        )


class _Exchange:
    def __init__(self, reply: Reply, generation: Generation, link: Link, send: Send) -> None:
        self._reply, self._generation, self._link, self._send = reply, generation, link, send
        self._writing_since: float | None = None

    async def run(self, receive: Receive, timeout: float) -> None:
        """Looks for a stalled write now and then, since a timer for each token would cost as much as the token."""
        answering = asyncio.create_task(self._stream() if self._reply.order.streams else self._send_whole())
        tasks = answering, asyncio.create_task(_disconnection(receive))
        try:
            while not (await asyncio.wait(tasks, timeout=timeout / 4, return_when=asyncio.FIRST_COMPLETED))[0]:
                if self._writing_since is not None and time.monotonic() - self._writing_since > timeout:
                    _logger.warning("a client has not read for %g s, so its request is cancelled", timeout)
                    return
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _send_whole(self) -> None:
        updates = await self._generation.updates()
        body = await asyncio.to_thread(lambda: to_json(self._reply.whole(updates), inf_nan_mode="null"))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(body, is_last=True)

    async def _stream(self) -> None:
        reply, generation = self._reply, self._generation
        await generation.accepted()  # until then, a refusal can still have its status
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._write(reply.opening())
        try:
            while updates := await generation.updates():
                await self._write(b"".join([reply.events(update) for update in updates]))
            last = reply.closing()
        except ApiError as error:
            self._link.metrics.errors.labels(error.status).inc()
            self._link.release(generation)
            last = reply.failure(error)
        await self._write(last, is_last=True)

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        if data or is_last:
            self._writing_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
            self._writing_since = None


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
