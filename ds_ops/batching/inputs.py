"""From a plan to the arrays that the runner takes."""

from array import array
from collections.abc import Sequence

import numpy as np

from ds_ops.batching.job import Job
from ds_ops.batching.scheduler import Plan
from ds_ops.batching.text.grammar import Grammars
from ds_ops.runtime.paged.passes import PassInputs
from ds_ops.runtime.paged.runner import Draw, PromptScoring
from ds_ops.runtime.paged.scores import Adjustments, Edit

_NO_PAGE_BYTE = b"\xff"  # four of them are -1


def pass_inputs(plan: Plan[Job]) -> PassInputs:
    jobs, tokens = plan.sequences, array("i")
    for job, start, count in zip(jobs, plan.starts, plan.counts, strict=True):
        if start < len(job.tokens):
            tokens += job.tokens[start : start + count]
        if start + count > len(job.tokens):
            tokens.append(0)  # in place of the one that is fed on the device
    groups, width = len(jobs[0].tables), max([len(job.tables[0]) for job in jobs])
    rows = [job.tables[group].tobytes().ljust(4 * width, _NO_PAGE_BYTE) for group in range(groups) for job in jobs]
    scored = [np.arange(first, first + len(positions)) for _, positions, first in plan.scoring]
    return PassInputs(
        tokens=np.frombuffer(tokens, np.int32),
        fed=np.array(plan.fed, np.int64).reshape(-1, 2),
        lengths=np.array(plan.starts),
        counts=np.array(plan.counts),
        pages=np.frombuffer(bytearray().join(rows), np.int32).reshape(groups, len(jobs), width),
        results=np.concatenate([np.array(plan.drawing_places, np.int64), *scored]),
        is_decode=len(plan.drawing) == plan.tokens,
        is_long=plan.is_long,
    )


def prompt_scoring(plan: Plan[Job]) -> PromptScoring | None:
    if not plan.scoring:
        return None
    following = [job.tokens[positions.start + 1 : positions.stop + 1] for job, positions, _ in plan.scoring]
    top = max(job.settings.prompt_logprobs or 0 for job, _, _ in plan.scoring)
    return PromptScoring(np.concatenate(following, dtype=np.int64), top)


def draw(jobs: list[Job], vocabulary: int, grammars: Grammars | None) -> Draw:
    """For a plan's `drawing`, once they have all their earlier tokens."""
    scored = [row for row, job in enumerate(jobs) if job.settings.logprobs is not None]
    adjusted = [(row, job) for row, job in enumerate(jobs) if job.is_adjusted and job.output.is_open]
    return Draw(
        choices=np.frombuffer(bytearray().join([job.choice for job in jobs]), np.float64).reshape(len(jobs) or 1, -1),
        lengths=np.array([len(job.tokens) for job in jobs], np.int32),
        adjustments=_adjustments(adjusted, vocabulary, grammars) if adjusted else Adjustments(),
        scored_rows=np.array(scored, np.int64),
        top=max([jobs[row].settings.logprobs or 0 for row in scored], default=0),
    )


def _adjustments(jobs: list[tuple[int, Job]], vocabulary: int, grammars: Grammars | None) -> Adjustments:
    bias, repetition, presence, frequency, banned = edits = [_EditList(vocabulary) for _ in range(5)]
    for row, job in jobs:
        settings = job.settings
        if settings.bias is not None:
            bias.add_each(row, *settings.bias)
        if settings.repetition_penalty != 1:
            repetition.add(row, job.tokens, settings.repetition_penalty)
        if settings.presence_penalty:
            presence.add(row, job.tokens[job.prompt_length :], settings.presence_penalty)
        if settings.frequency_penalty:
            frequency.add(row, job.tokens[job.prompt_length :], settings.frequency_penalty)
        if job.made < settings.least_tokens:
            banned.add(row, array("i", settings.end_tokens), -np.inf)
    guided = {row: job.grammar for row, job in jobs if job.grammar is not None}
    masks = (np.array(list(guided)), grammars.masks(list(guided.values()))) if grammars and guided else None
    return Adjustments(*(each.edit() for each in edits), masks)  # type: ignore[call-arg, arg-type]


class _EditList:
    """Gathers an `Edit` from rows that have either one amount each, or one for each token."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._rows: list[int] = []
        self._tokens: list[Sequence[int] | np.ndarray] = []
        self._amounts: list[float] = []
        self._token_amounts: list[np.ndarray] = []

    def add(self, row: int, tokens: "array[int]", amount: float) -> None:
        self._rows.append(row)
        self._tokens.append(tokens)
        self._amounts.append(amount)

    def add_each(self, row: int, tokens: np.ndarray, amounts: np.ndarray) -> None:
        self._rows.append(row)
        self._tokens.append(tokens)
        self._token_amounts.append(amounts)

    def edit(self) -> Edit | None:
        counts = list(map(len, self._tokens))
        if not any(counts):
            return None
        places = (np.array(self._rows) * self._vocabulary).repeat(counts)
        places += np.frombuffer(b"".join(self._tokens), np.int32)  # type: ignore[arg-type]
        if self._token_amounts:
            return Edit(places, np.concatenate(self._token_amounts))
        return Edit(places, np.array(self._amounts, np.float32).repeat(counts))
