"""The server's side of the link: sends the orders, and hands each step's tokens to their requests."""

import asyncio
import logging
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ds_ops.server.engine import messages
from ds_ops.server.engine.generation import Generation, Progress
from ds_ops.server.engine.messages import Cancel, Order, Ready, Step, Stopped, Submit, Verdict
from ds_ops.server.errors import ApiError
from ds_ops.server.metrics import Metrics

_logger = logging.getLogger("ds_ops")
# The Batcher's words in a refusal, and the server's.
_NAMES = {"min_new_tokens": "min_tokens", "raise cache_tokens": "raise --cache-tokens"}


class Link:
    """It belongs to one event loop."""

    def __init__(self, ready: Ready, capacity: int) -> None:
        """`capacity` bounds the open sequences."""
        self.ready, self._capacity = ready, capacity
        self.metrics = Metrics(ready)
        self.refusal: ApiError | None = None  # of every request from now on
        self._sequences: dict[int, Progress] = {}
        self._unjudged: dict[int, Generation] = {}
        self._next = self._unread = 0

    async def open(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        self.listening = asyncio.create_task(self._listen(reader))  # it ends with the engine, and gives the cause

    def close(self) -> None:
        self.listening.cancel()
        self._writer.close()

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """For a request that is still to be tokenized, which counts as one sequence."""
        self._check_room(1)
        self._unread += 1
        try:
            yield
        finally:
            self._unread -= 1

    def check_open(self) -> None:
        """Any thread may call it."""
        if self.refusal is not None:
            raise ApiError(str(self.refusal), status=self.refusal.status, code=self.refusal.code)

    def _check_room(self, size: int) -> None:
        self.check_open()
        if size > self._capacity:
            cure = "lower n, or send fewer prompts"
            raise ApiError(f"the request has {size} sequences, and the server holds {self._capacity}: {cure}", "n")
        if (taken := len(self._sequences) + self._unread) + size > self._capacity:
            message = f"the queue is full, with {taken} of {self._capacity} sequences: try again later"
            raise ApiError(message, status=429, code="queue_full")

    def submit(self, order: Order) -> Generation:
        """The caller must `release` it."""
        self._check_room(order.size)
        generation = self._unjudged[self._next] = Generation(self._next, order)
        self._sequences.update((self._next + place, Progress(generation, place)) for place in range(order.size))
        self._next += order.size
        self._send(Submit(generation.first, order))
        return generation

    def release(self, generation: Generation) -> None:
        """Cancels what is left of it."""
        generation.is_abandoned = True
        generation.changed.clear()
        if generation.first in self._unjudged:  # a cancel could overtake it, so that waits for the verdict
            return
        numbers = range(generation.first, generation.first + generation.order.size)
        if (left := [number for number in numbers if self._sequences.pop(number, None)]) and generation.is_accepted:
            self.metrics.cancelled.inc(len(left))
            self._send(Cancel(left))

    def fail_all(self, error: ApiError) -> None:
        self.refusal = self.refusal or error
        for progress in self._sequences.values():
            progress.generation.fail(error)

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.packed(message))

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        try:
            while not isinstance(message := await messages.receive_async(reader), Stopped):
                if isinstance(message, Step):
                    self._take_step(message)
                else:
                    self._take_verdict(message)
            cause = message.cause
        except (EOFError, ConnectionError):
            cause = "its process has ended"
        except Exception as error:  # no request may wait for ever
            _logger.exception("the engine's message cannot be handled")
            cause = repr(error)
        failure = f"the engine has stopped: {cause}"
        self.fail_all(ApiError(failure, status=503, code="engine_stopped"))
        return failure

    def _take_verdict(self, verdict: Verdict) -> None:
        generation = self._unjudged.pop(verdict.first)
        if verdict.refusal is None:
            generation.is_accepted = True
            generation.wake()
        else:
            generation.fail(_in_the_protocols_words(verdict.refusal, generation.order))
        if generation.is_abandoned:
            self.release(generation)

    def _take_step(self, step: Step) -> None:
        sequences, metrics, now = self._sequences, self.metrics, time.monotonic()
        metrics.count_step(step)
        for number, token, text in zip(step.sequences, step.tokens, step.texts, strict=True):
            if (progress := sequences.get(number)) is None:
                continue
            if not progress.tokens:
                generation = progress.generation
                generation.changed.append(progress)
                if generation.streams:
                    generation.wake()
            progress.tokens.append(token)
            progress.text += text
            if progress.last_time:
                metrics.between_tokens.observe(now - progress.last_time)
            progress.last_time = now
        for number, score in step.scores:
            if progress := sequences.get(number):
                progress.scores.append(score)
        for number, beginning in step.beginnings.items():
            if progress := sequences.get(number):
                progress.beginning, order = beginning, progress.generation.order
                prompt = order.prompts[progress.place // order.choices]
                metrics.count_beginning(len(prompt), beginning.cached_tokens, now - progress.generation.start)
        for number, end in step.ends.items():
            if progress := sequences.pop(number, None):
                progress.end, generation = end, progress.generation
                generation.unfinished -= 1
                generation.wake()
                metrics.count_end(end, now - generation.start)
        for number, failure in step.failures.items():
            if progress := sequences.pop(number, None):
                progress.generation.fail(_failed_generation(failure, progress.generation.order))


def _failed_generation(failure: str, order: Order) -> ApiError:
    """A grammar can prove too large only midway. It would again, and clients repeat a request that got a 500."""
    if failure.startswith("the grammar") and (fields := order.grammar_fields):
        cure = "give it fewer optional properties or alternatives"
        return ApiError(f"{' or '.join(fields)} is too complex to enforce: {cure}. The cause: {failure}", fields[0])
    return ApiError(failure, status=500, code="generation_failed")


def _in_the_protocols_words(refusal: str, order: Order) -> ApiError:
    if refusal.startswith(("the grammar", "grammars")) and order.grammar_fields:
        return ApiError(f"{' or '.join(order.grammar_fields)}: {refusal}", order.grammar_fields[0])
    names = _NAMES | {"max_new_tokens": order.length_field}
    message = re.sub("|".join(names), lambda name: names[name[0]], refusal)
    subject = re.match(r"[a-z]+_[a-z_]+|temperature", message)
    return ApiError(message, subject[0] if subject else None)
