"""The engine's side of the link: makes jobs of the orders, and sends one message for each step."""

import os
import socket
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from ds_ops.batching.job import Job
from ds_ops.batching.request import FinishReason, Output, Score
from ds_ops.batching.sampling import derived_seed
from ds_ops.inject.batching.batcher import Batcher
from ds_ops.server.engine import messages
from ds_ops.server.engine.messages import Beginning, Cancel, Load, Order, Ready, Step, Submit, Verdict

_COMPILING_THREADS = 2


class Relay:
    """Takes over a Batcher, whose model nobody may change from then on."""

    def __init__(self, batcher: Batcher, connection: socket.socket) -> None:
        assert batcher._loop is not None
        self._batcher, self._intake, self._loop = batcher, batcher._intake, batcher._loop
        self._connection = connection
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()  # so that the loop never waits for the socket
        self._compilers = ThreadPoolExecutor(_COMPILING_THREADS, "ds_ops grammars")
        self._queued: deque[tuple[Job, float]] = deque()
        self._load = Load()
        self.jobs: dict[int, Job] = {}
        self.step = Step()

    def serve(self, description: str) -> None:
        """Returns once the other side has gone, with the Batcher closed. Raises if the Batcher stops by itself."""
        intake, loop = self._intake, self._loop
        loop.after_step, loop.weights_may_change = self._send_step, False
        sizes = intake.context, intake.vocabulary, self._batcher.cache_tokens, loop.scheduler.tables.pool.size
        self._send(Ready(*sizes, description, os.getpid()))
        threads = [
            threading.Thread(target=work, name="ds_ops relay", daemon=True) for work in (self._read, self._write)
        ]
        for thread in threads:
            thread.start()
        try:
            loop.join()
        finally:
            self._outbox.put(None)
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RD)  # which ends the reader
            for thread in threads:
                thread.join()
            self._compilers.shutdown(cancel_futures=True)

    def _read(self) -> None:
        try:
            with suppress(EOFError):
                while True:
                    message = messages.receive(self._connection)
                    if isinstance(message, Cancel):
                        self._cancel(message.sequences)
                    elif message.order.settings.get("lark"):  # the requests behind it should not wait for that
                        self._compilers.submit(self._submit, message)
                    else:
                        self._submit(message)
        finally:
            self._batcher.close()

    def _write(self) -> None:
        with suppress(ConnectionError):
            while (data := self._outbox.get()) is not None:
                self._connection.sendall(data)

    def _send(self, message: object) -> None:
        self._outbox.put(messages.packed(message))

    def _submit(self, submit: Submit) -> None:
        try:
            jobs = self._jobs_of(submit.order)
        except Exception as error:  # whatever one request sets off, the others go on
            self._send(Verdict(submit.first, str(error) if isinstance(error, ValueError) else repr(error)))
            return
        now = time.monotonic()
        for number, job in enumerate(jobs, submit.first):
            job.output, self.jobs[number] = _RelayedOutput(self, number, submit.order.streams), job
            self._queued.append((job, now))
        with suppress(RuntimeError):  # the Batcher has stopped, which `serve` reports
            self._loop.add(jobs)
            self._send(Verdict(submit.first, None))

    def _jobs_of(self, order: Order) -> list[Job]:
        settings = self._intake.settings(order.sampling)._replace(**order.settings)
        choices = [settings._replace(seed=_seed_of(choice, settings.seed)) for choice in range(order.choices)]
        return [self._intake.job(prompt, own) for prompt in order.prompts for own in choices]

    def _cancel(self, sequences: list[int]) -> None:
        for number in sequences:
            if job := self.jobs.get(number):
                self._loop.cancel(job)

    def _send_step(self) -> None:
        step, scheduler, queued = self.step, self._loop.scheduler, self._queued
        while queued and (queued[0][0].cached_tokens is not None or not queued[0][0].output.is_open):
            step.queue_seconds.append(time.monotonic() - queued.popleft()[1])
        pool = scheduler.tables.pool
        sizes = len(scheduler.running), len(scheduler.waiting), pool.size - pool.available
        load = Load(*sizes, scheduler.preemptions, self._batcher.draft_counts)
        if step.sequences or step.failures or step.queue_seconds or load != self._load:
            self._load = step.load = load
            self._send(step)
            self.step = Step()


class _RelayedOutput(Output):
    """Writes to the relay's step, and keeps nothing. Only the loop's thread adds to it, so it needs no lock."""

    def __init__(self, relay: Relay, number: int, is_streamed: bool) -> None:
        self._relay, self._number = relay, number
        self._prompt_scores: list[Score] | None = []  # None once they are sent
        self.is_open, self.is_streamed, self.cached_tokens = True, is_streamed, 0

    def add_prompt_logprobs(self, logprobs: list[Score]) -> None:
        if self._prompt_scores is not None:
            self._prompt_scores += logprobs

    def add(self, token: int, text: str, logprobs: Score | None, end: FinishReason | None) -> None:
        step, number = self._relay.step, self._number
        step.sequences.append(number)
        step.tokens.append(token)
        step.texts.append(text)
        if logprobs is not None:
            step.scores.append((number, logprobs))
        if self._prompt_scores is not None:
            step.beginnings[number], self._prompt_scores = Beginning(self.cached_tokens, self._prompt_scores), None
        if end is not None and self.finish(end):
            step.ends[number] = end

    def finish(self, reason: FinishReason) -> bool:
        self.is_open = False
        return self._relay.jobs.pop(self._number, None) is not None

    def fail(self, error: BaseException) -> None:
        if self.finish("cancelled"):
            self._relay.step.failures[self._number] = str(error)


def _seed_of(choice: int, seed: int | None) -> int | None:
    """The first choice is the same for any `n`."""
    return seed if seed is None or not choice else derived_seed(seed, choice)
