"""The clients of the server's benchmark. They run in a process of their own, which imports no torch.

A request is a prompt's ids and the length of its output. Every reply is checked against that.
"""

import asyncio
import json
import pickle
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import uvloop

Request = tuple[list[int], int]
_MALFORMED = [
    b'{"prompt": [1, 2',
    b'{"prompt": [-1]}',
    b'{"prompt": [1], "logit_bias": {"999999999": 1}}',
    b'{"prompt": [1], "temperature": -1, "stream": true}',
    b'{"prompt": [1], "structured_outputs": {"regex": "("}}',
    b'{"prompt": [1], "beams": 2}',
]


def _body(request: Request, **fields: Any) -> bytes:
    """It samples as the Batcher's own benchmark does."""
    sampling = {"max_tokens": request[1], "temperature": 0.6, "top_k": 0, "ignore_eos": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"prompt": request[0], **sampling, **stream, **fields}).encode()


async def _stream(session: aiohttp.ClientSession, body: bytes, tokens: int) -> list[float]:
    """The time of the request, and then of each chunk of text. Chunks that arrive together have one time."""
    times, parts = [time.perf_counter()], []
    async with session.post("/v1/completions", data=body) as response:
        async for part in response.content.iter_any():
            times += [time.perf_counter()] * part.count(b'"text":')
            parts.append(part)
    ending = b"".join(parts).rsplit(b"data: ", 2)
    if response.status != 200 or ending[-1] != b"[DONE]\n\n":
        raise RuntimeError(f"a request has failed with {response.status}: {ending[-1][-500:]!r}")
    if (made := json.loads(ending[-2])["usage"]["completion_tokens"]) != tokens:
        raise RuntimeError(f"a request made {made} tokens, and the trace asks for {tokens}")
    return times


async def all_at_once(session: aiohttp.ClientSession, requests: list[Request]) -> tuple[float, int]:
    """The seconds until the last has ended, and the chunks of all."""
    bodies, start = list(map(_body, requests)), time.perf_counter()
    times = await asyncio.gather(
        *(_stream(session, body, each[1]) for body, each in zip(bodies, requests, strict=True))
    )
    return time.perf_counter() - start, sum(len(own) - 1 for own in times)


async def first_tokens(session: aiohttp.ClientSession, requests: list[Request], pause: float) -> list[float]:
    """The seconds to each one's first chunk, one request at a time."""
    seconds = []
    for request in requests:
        await asyncio.sleep(pause)
        start, first, *_ = await _stream(session, _body(request, return_token_ids=True), request[1])
        seconds.append(first - start)
    return seconds


async def at_rate(session: aiohttp.ClientSession, requests: list[Request], rate: float) -> list[list[float]]:
    """Each one's times, for requests that arrive at random, on average `rate` in a second."""

    async def later(delay: float, body: bytes, tokens: int) -> list[float]:
        await asyncio.sleep(delay)
        return await _stream(session, body, tokens)

    draw = random.Random(0)
    delays = [draw.uniform(0, len(requests) / rate) for _ in requests]
    return await asyncio.gather(
        *(later(delay, _body(each), each[1]) for delay, each in zip(delays, requests, strict=True))
    )


async def soak(session: aiohttp.ClientSession, requests: list[Request], clients: int) -> dict[str, int]:
    """Of six requests, one is dropped after its first token, and one is malformed."""
    outcomes, numbered = Counter[str](), enumerate(requests)

    async def one(number: int, request: Request) -> str:
        if number % 6 == 2:
            async with session.post("/v1/completions", data=_MALFORMED[number // 6 % len(_MALFORMED)]) as response:
                if response.status != 400 or "error" not in await response.json():
                    raise RuntimeError(f"a malformed request got the status {response.status}")
            return "malformed"
        if number % 6 == 5:
            async with session.post("/v1/completions", data=_body(request, max_tokens=1500)) as response:
                response.raise_for_status()
                await response.content.readany()
                response.close()
            return "dropped"
        await _stream(session, _body(request, **({"logprobs": 1} if number % 6 == 0 else {})), request[1])
        return "served"

    async def client() -> None:
        for number, request in numbered:
            outcomes.update([await one(number, request)])

    await asyncio.gather(*(client() for _ in range(clients)))
    return dict(outcomes)


def run(load: Callable[..., Awaitable[Any]], url: str, *arguments: Any) -> Any:
    async def in_session() -> Any:
        options = {"connector": aiohttp.TCPConnector(limit=0), "headers": {"Content-Type": "application/json"}}
        async with aiohttp.ClientSession(url, **options) as session:
            return await load(session, *arguments)

    return uvloop.run(in_session())


if __name__ == "__main__":
    name, *given = pickle.load(sys.stdin.buffer)
    pickle.dump(run(globals()[name], *given), sys.stdout.buffer)
