"""A request as its caller sees it: a stream of pieces, and in the end a result."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]
TopLogprobs = dict[int, float]  # by token, the likeliest first
Score = tuple[float, TopLogprobs]  # a token's log-probability, and the likeliest tokens in its place


@dataclass(frozen=True)
class Piece:
    """One new token, with the text that it made certain."""

    token: int
    text: str
    logprob: float | None
    top_logprobs: TopLogprobs | None
    finish_reason: FinishReason | None  # of the last piece, unless the request was cancelled


@dataclass(frozen=True)
class Result:
    tokens: list[int]  # the new ones, with the one that ended them
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    prompt_logprobs: list[float | None] | None  # None for the first token, which follows nothing
    prompt_top_logprobs: list[TopLogprobs | None] | None
    cached_tokens: int  # of the prompt, which the prefix cache spared
    prompt_tokens: int


class Output:
    """What the loop writes and a `Request` reads. It makes no object for a token, so that collections stay rare."""

    def __init__(self, prompt_tokens: int, has_text: bool, logprobs: int | None, prompt_logprobs: int | None) -> None:
        self.future: Future[Result] = Future()
        self.cached_tokens = 0
        self._prompt_tokens, self._has_text = prompt_tokens, has_text
        self._lock = threading.RLock()  # a callback of the future runs under it
        self._wakers: list[Callable[[], object]] = []
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._finish_reason: FinishReason | None = None
        self._logprobs: list[float] | None = None if logprobs is None else []
        self._top: list[TopLogprobs] | None = [] if logprobs else None
        self._prompt_logprobs: list[float | None] | None = None if prompt_logprobs is None else [None]
        self._prompt_top: list[TopLogprobs | None] | None = [None] if prompt_logprobs else None
        self.is_open, self.is_streamed = True, False

    def add_prompt_logprobs(self, logprobs: list[Score]) -> None:
        with self._lock:
            if self.is_open and self._prompt_logprobs is not None:
                self._prompt_logprobs += [own for own, _ in logprobs]
                if self._prompt_top is not None:
                    self._prompt_top += [top for _, top in logprobs]

    def add(self, token: int, text: str, logprobs: Score | None, end: FinishReason | None) -> None:
        with self._lock:
            if not self.is_open:
                return
            self._tokens.append(token)
            self._texts.append(text)
            if logprobs is not None and self._logprobs is not None:
                self._logprobs.append(logprobs[0])
                if self._top is not None:
                    self._top.append(logprobs[1])
            if end is not None:
                self.finish(end)
            elif self._wakers:
                self._wake()

    def finish(self, reason: FinishReason) -> bool:
        """False if it had ended already."""
        with self._lock:
            if not self.is_open:
                return False
            self.is_open, self._finish_reason = False, reason
            text = "".join(self._texts) if self._has_text else None
            logprobs = self._logprobs, self._top, self._prompt_logprobs, self._prompt_top
            self.future.set_result(
                Result(self._tokens.copy(), text, reason, *logprobs, self.cached_tokens, self._prompt_tokens)
            )
            self._wake()
            return True

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self.is_open:
                self.is_open = False
                self.future.set_exception(error)
                self._wake()

    def pieces_from(self, start: int, wake: Callable[[], object]) -> list[Piece] | None:
        """None after the last. If there is none yet, `wake` is called once there may be."""
        with self._lock:
            if start < len(self._tokens):
                return [self._piece(index) for index in range(start, len(self._tokens))]
            if self.is_open:
                self._wakers.append(wake)
                return []
        self.future.result()  # raises if it failed
        return None

    def _piece(self, index: int) -> Piece:
        is_last = index == len(self._tokens) - 1 and self._finish_reason != "cancelled"
        return Piece(
            token=self._tokens[index],
            text=self._texts[index],
            logprob=self._logprobs[index] if self._logprobs else None,
            top_logprobs=self._top[index] if self._top else None,
            finish_reason=self._finish_reason if is_last else None,
        )

    def _wake(self) -> None:
        wakers, self._wakers = self._wakers, []
        for wake in wakers:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()


class Request:
    """Each iteration, with `for` or `async for`, gives all pieces from the first. Any thread may use it."""

    def __init__(self, output: Output, cancel: Callable[[], None]) -> None:
        self._output, self._cancel = output, cancel

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. Raises what the request failed with, or TimeoutError after that many seconds."""
        return self._output.future.result(timeout)

    def cancel(self) -> None:
        """Ends it with the tokens that it has, unless it has ended."""
        self._cancel()

    def __iter__(self) -> Iterator[Piece]:
        self._output.is_streamed = True
        given, woken = 0, threading.Event()
        while (pieces := self._output.pieces_from(given, woken.set)) is not None:
            if not pieces:
                woken.wait()
                woken.clear()
            given += len(pieces)
            yield from pieces

    async def __aiter__(self) -> AsyncIterator[Piece]:
        self._output.is_streamed = True
        given, woken = 0, asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        while (pieces := self._output.pieces_from(given, wake)) is not None:
            if not pieces:
                await woken.wait()
                woken.clear()
            given += len(pieces)
            for piece in pieces:
                yield piece
