"""The thread that runs all requests. Without drafts, it stays one pass ahead of the tokens that it has read."""

import math
import threading
import traceback
from collections.abc import Callable
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import NamedTuple

import torch

from ds_ops.batching import inputs
from ds_ops.batching.job import Job
from ds_ops.batching.logprobs import rows_of, score_of
from ds_ops.batching.request import Score
from ds_ops.batching.scheduler import Plan, Scheduler
from ds_ops.batching.speculation.rounds import Rounds
from ds_ops.batching.text.grammar import Grammars
from ds_ops.batching.worker import Worker
from ds_ops.runtime.paged.runner import Outcome

_NO_TOKEN_POSSIBLE = (
    "no token can be chosen, because the scores hold NaN or infinity, or the settings forbid every token: check the "
    "weights, use bfloat16 where float16 overflows, or loosen logit_bias, min_new_tokens or the grammar"
)


class _Flight(NamedTuple):
    """A pass that is launched, and not yet read."""

    plan: Plan[Job]
    outcome: Outcome


class Loop:
    """Other threads reach it through its inbox alone."""

    def __init__(
        self, scheduler: Scheduler[Job], worker: Worker, grammars: Grammars | None, rounds: Rounds | None
    ) -> None:
        self.scheduler = scheduler
        self.after_step: Callable[[], None] = lambda: None  # called in the loop's thread, with the step's tokens out
        self.weights_may_change = True  # only who owns the model can rule that out, and spare the checks
        self._worker, self._grammars, self._rounds = worker, grammars, rounds
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()  # so that nothing enters the inbox of a loop that has ended
        self._open: dict[Job, None] = {}
        self._refusal: str | None = None
        self._error: BaseException | None = None
        self._flight: _Flight | None = None
        self._was_idle = False  # at some time since the weights were last checked
        device = worker.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._thread = threading.Thread(target=self._run, name="ds_ops batcher", daemon=True)
        self._thread.start()

    def add(self, jobs: list[Job]) -> None:
        with self._lock:
            self._check_running()
            self._open.update(dict.fromkeys(jobs))
            self._inbox.put(partial(self._admit, jobs))

    def cancel(self, job: Job) -> None:
        """Ends its output at once, unless that has ended, and frees its pages after the step that is under way."""
        if job.output.finish("cancelled"):
            self._inbox.put(partial(self._drop, job))

    def between_steps(self, action: Callable[[], None]) -> None:
        with self._lock:
            self._check_running()
            self._inbox.put(action)

    def close(self) -> None:
        """Cancels the open requests, and waits until the device has ended its work."""
        for job in self._refuse("this Batcher is closed: make a new one"):
            job.output.finish("cancelled")
        self._inbox.put(_stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def join(self) -> None:
        """Waits until the loop has ended, and raises if an error ended it."""
        self._thread.join()
        if self._error is not None:
            self._check_running()

    def _check_running(self) -> None:
        if self._refusal is not None:
            raise RuntimeError(self._refusal) from self._error

    def _refuse(self, refusal: str, error: BaseException | None = None) -> list[Job]:
        """Returns the open jobs, which are the last."""
        with self._lock:
            if self._refusal is None:
                self._refusal, self._error = refusal, error
            jobs, self._open = list(self._open), {}
        return jobs

    def _run(self) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            with torch.no_grad():
                while True:
                    self._step()
        except _Stop:
            pass
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pool
            failure = f"the Batcher has stopped, because of {type(error).__name__}: {error}"
            for job in self._refuse(failure, error):
                own = RuntimeError(failure)
                own.__cause__ = error
                job.output.fail(own)
        finally:
            self._flight = None
            self._worker.close()

    def _step(self) -> None:
        scheduler, worker, rounds = self.scheduler, self._worker, self._rounds
        if not scheduler.has_work and self._flight is None:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if scheduler.may_admit and self.weights_may_change:
            self._follow_weights()
        plan = scheduler.plan()
        if rounds is not None and (drafts := rounds.begin(plan)):
            assert plan is not None
            self._run_round(rounds, plan, drafts)
            return
        if plan is not None:
            worker.forward(inputs.pass_inputs(plan), inputs.prompt_scoring(plan))
        self._land()
        if plan is not None:
            self._flight = _Flight(plan, worker.choose(inputs.draw(plan.drawing, worker.vocabulary, self._grammars)))
        if rounds is not None:
            rounds.note_plain_step()
        self.after_step()

    def _run_round(self, rounds: Rounds, plan: Plan[Job], drafts: int) -> None:
        """Drafts follow from a sequence's last token, so a round cannot run ahead."""
        if self._flight is not None:
            self._land()
            self.after_step()
        if jobs := [job for job in plan.sequences if job.output.is_open]:
            rounds.run(jobs, drafts, plan.is_long, self._deliver)
        for job in plan.sequences:
            if not job.output.is_open:
                self._drop(job)
        self.after_step()

    def _admit(self, jobs: list[Job]) -> None:
        self._was_idle |= not self.scheduler.has_work
        for job in jobs:
            if job.output.is_open:
                self.scheduler.add(job)

    def _follow_weights(self) -> None:
        reads_values, self._was_idle = self._was_idle, False
        if self._worker.has_new_weights(reads_values):
            self._land()
            self.scheduler.forget()
            self._worker.take_weights()

    def _land(self) -> None:
        """Waits for the pass in flight, and hands out what it gave."""
        if self._flight is None:
            return
        (plan, outcome), self._flight = self._flight, None
        outcome.wait()
        scored = rows_of(outcome.prompt_logprobs)
        for job, positions, _ in plan.scoring:
            own = [score_of(row, job.settings.prompt_logprobs) for row in islice(scored, len(positions))]
            job.output.add_prompt_logprobs(own)
        if outcome.tokens is None or outcome.scores is None:
            return
        scored = rows_of(outcome.logprobs)
        for job, token, score in zip(plan.drawing, outcome.tokens.tolist(), outcome.scores.tolist(), strict=True):
            logprobs = None if job.settings.logprobs is None else score_of(next(scored), job.settings.logprobs)
            if job.output.is_open:
                self._deliver(job, token if math.isfinite(score) else -1, logprobs)
            if not job.output.is_open:  # also one that was just cancelled, since it now lacks this token
                self._drop(job)

    def _deliver(self, job: Job, token: int, logprobs: Score | None) -> None:
        try:
            if token < 0:
                raise RuntimeError(_NO_TOKEN_POSSIBLE)
            if not job.is_proven:
                self.scheduler.tables.prove(job)
            job.take(token, logprobs)
        except RuntimeError as error:  # a fault of this request alone
            job.output.fail(error.with_traceback(None))

    def _drop(self, job: Job) -> None:
        self.scheduler.remove(job)
        with self._lock:
            self._open.pop(job, None)


class _Stop(Exception):
    pass


def _stop() -> None:
    raise _Stop
