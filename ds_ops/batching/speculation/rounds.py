"""A round: some drafts for each sequence, and one pass that chooses a token after each of them.

The choices are those of plain steps, with the same noise. A draft only decides whether the choice after it counts.
"""

import math
from collections.abc import Callable, Hashable
from time import perf_counter

import numpy as np

from ds_ops.batching import inputs
from ds_ops.batching.job import Job
from ds_ops.batching.logprobs import rows_of, score_of
from ds_ops.batching.request import Score
from ds_ops.batching.scheduler import Plan, Scheduler
from ds_ops.batching.speculation.entries import DrafterEntries
from ds_ops.batching.speculation.lookup import continuation
from ds_ops.batching.speculation.pace import LoopPacer, load_of
from ds_ops.batching.speculation.settings import DraftCounts, Drafting
from ds_ops.batching.text.grammar import Grammars
from ds_ops.batching.worker import Worker
from ds_ops.runtime.paged.drafting import DraftInputs
from ds_ops.runtime.paged.passes import ROUND_TOKENS
from ds_ops.runtime.paged.runner import Outcome

Deliver = Callable[[Job, int, Score | None], None]


class Rounds:
    """It belongs to the loop's thread."""

    def __init__(
        self,
        drafting: Drafting,
        entries: DrafterEntries | None,
        scheduler: Scheduler[Job],
        worker: Worker,
        grammars: Grammars | None,
    ) -> None:
        """Without a drafter's `entries`, the drafts come from prompt lookup."""
        self.counts = DraftCounts()
        self._most, self._pacer = drafting.most, LoopPacer(drafting.most) if drafting.is_paced else None
        self._entries, self._scheduler, self._worker, self._grammars = entries, scheduler, worker, grammars
        self._most_tokens = min(ROUND_TOKENS, scheduler.limits.step_tokens)
        self._load: Hashable = None  # of the step that is under way
        self._misses = 0  # the worker's, before that step
        self._broken: set[Job] = set()  # those whose scores in a round were not finite

    def begin(self, plan: Plan[Job] | None) -> int:
        """The drafts of the round that takes the plan's place. With none the plan stands."""
        self._load, self._misses = None, self._worker.graph_misses
        if plan is None or not plan.is_decode:
            return 0
        self._load = load_of(plan.tokens, sum(plan.starts))
        if self._broken:
            broken, planned = self._broken, set(plan.sequences)
            self._broken = {job for job in broken - planned if job.output.is_open}
            if broken & planned:
                return 0
        if (room := self._most_tokens // plan.tokens - 1) < 1:
            return 0
        drafts = min(self._most if self._pacer is None else self._pacer.choose(self._load), room)
        return drafts if drafts and self._scheduler.make_round(plan, drafts) else 0

    def note_plain_step(self) -> None:
        if self._pacer is not None:
            self._pacer.note_step(self._steady_load())

    def run(self, jobs: list[Job], drafts: int, is_long: bool, deliver: Deliver) -> None:
        """The jobs must have all their tokens. It waits for the device, and hands out what the round has given."""
        start, worker = perf_counter(), self._worker
        chains = self._launch(jobs, drafts, is_long)
        chains = [chain[: self._scheduler.usable_drafts(job)] for job, chain in zip(jobs, chains, strict=True)]
        drafted = [len(chain) for chain in chains]
        draw, chains = inputs.round_draw(jobs, chains, drafts, worker.vocabulary, self._grammars)
        outcome = worker.choose(draw)
        outcome.wait()
        before = np.array([job.stored for job in jobs])
        accepted = self._accept(jobs, chains, drafts, outcome, deliver)
        worker.accept(np.array([job.stored for job in jobs]) - before)
        gains = len(drafted) - drafted.count(0), sum(drafted), sum(accepted)
        self.counts = DraftCounts(*map(sum, zip(self.counts, gains, strict=True)))
        if self._pacer is not None:
            self._pacer.note_round(self._steady_load(), drafts, accepted, perf_counter() - start)

    def _steady_load(self) -> Hashable:
        return self._load if self._worker.graph_misses == self._misses else None

    def _launch(self, jobs: list[Job], drafts: int, is_long: bool) -> list[list[int]]:
        """Starts the target's pass, and returns each job's drafts while it runs."""
        worker, entries = self._worker, self._entries
        if entries is None:
            chains = [continuation(job.tokens, drafts) for job in jobs]
            worker.forward(inputs.round_inputs(jobs, chains, drafts, is_long), None)
            return chains
        count = entries.last_count(jobs, drafts)
        for missed in entries.missed(jobs, count):
            worker.catch_up(missed)
            self._load = None
        lengths = np.array([len(job.tokens) for job in jobs])
        drafted = worker.draft(DraftInputs(entries.last(jobs, count), inputs.choices(jobs), lengths, drafts))
        worker.forward(inputs.round_inputs(jobs, None, drafts, is_long), None)
        return drafted.read()

    def _accept(
        self, jobs: list[Job], chains: list[list[int]], drafts: int, outcome: Outcome, deliver: Deliver
    ) -> list[int]:
        """Returns how many drafts each job has kept."""
        assert outcome.tokens is not None and outcome.scores is not None
        tokens, scores = (each.view(len(jobs), -1).tolist() for each in (outcome.tokens, outcome.scores))
        scored, accepted = rows_of(outcome.logprobs), []
        for job, chain, own_tokens, own_scores in zip(jobs, chains, tokens, scores, strict=True):
            top, before, kept = job.settings.logprobs, len(job.tokens), 0
            rows = [] if top is None else [next(scored) for _ in range(len(chain) + 1)]
            for place, draft in enumerate([*chain, None]):
                if not job.output.is_open:
                    break
                if (token := own_tokens[place]) < 0 or not math.isfinite(own_scores[place]):
                    # NaN in a later draft reaches this row as 0 x NaN. Only a plain step can blame the request.
                    self._broken.add(job)
                    break
                deliver(job, token, score_of(rows[place], top) if rows else None)
                if token != draft:
                    break
                kept += 1
            gained = len(job.tokens) - before
            if self._entries is not None:
                self._entries.note_round(job, drafts, gained)
            self._scheduler.advance(job, gained)
            accepted.append(kept)
        return accepted
