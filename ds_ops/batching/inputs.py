"""From a plan to the arrays that the runner takes."""

from array import array
from collections.abc import Sequence

import numpy as np

from ds_ops.batching.job import Job
from ds_ops.batching.scheduler import Plan
from ds_ops.batching.text.grammar import Grammars
from ds_ops.cache.pages import NO_PAGE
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
    scored = [np.arange(first, first + len(positions)) for _, positions, first in plan.scoring]
    return PassInputs(
        tokens=np.frombuffer(tokens, np.int32),
        fed=np.array(plan.fed, np.int64).reshape(-1, 2),
        lengths=np.array(plan.starts),
        counts=np.array(plan.counts),
        pages=_pages(jobs),
        results=np.concatenate([np.array(plan.drawing_places, np.int64), *scored]),
        is_decode=plan.is_decode,
        is_long=plan.is_long,
        adapters=_adapters(jobs),
        state_slots=_state_slots(jobs),
    )


def round_inputs(jobs: list[Job], chains: list[list[int]] | None, drafts: int, is_long: bool) -> PassInputs:
    """Each job's last token and its chain of drafts, which may be empty. Without `chains`, the device has them."""
    places = np.arange(len(jobs) * (1 + drafts))
    tokens = np.array([job.tokens[-1] for job in jobs]).repeat(1 + drafts)
    for row, chain in zip(tokens.reshape(len(jobs), -1), chains or (), strict=False):
        row[1 : 1 + len(chain)] = chain
    fed = places.reshape(len(jobs), -1)[:, 1:].flatten() if chains is None else places[:0]
    return PassInputs(
        tokens=tokens,
        fed=np.stack([fed, places[: len(fed)]], 1),
        lengths=np.array([job.stored for job in jobs]),
        counts=np.full(len(jobs), 1 + drafts),
        pages=_pages(jobs),
        results=places,
        is_decode=True,
        is_long=is_long,
        drafts=drafts,
        adapters=_adapters(jobs),
        state_slots=_state_slots(jobs),
    )


def _state_slots(jobs: list[Job]) -> np.ndarray | None:
    if jobs[0].target_slot == NO_PAGE:
        return None
    return np.array([[job.source_slot for job in jobs], [job.target_slot for job in jobs]], np.int32)


def _adapters(jobs: list[Job]) -> np.ndarray | None:
    numbers = [job.settings.adapter for job in jobs]
    return np.array(numbers, np.int32) if any(numbers) else None


def stacked_tables(tables: "list[array[int]]") -> np.ndarray:
    """int32 [tables, the most pages that any has]."""
    size = 4 * max(map(len, tables))
    rows = [table.tobytes().ljust(size, _NO_PAGE_BYTE) for table in tables]
    return np.frombuffer(bytearray().join(rows), np.int32).reshape(len(tables), -1)


def _pages(jobs: list[Job]) -> np.ndarray:
    groups = len(jobs[0].tables)
    return stacked_tables([job.tables[group] for group in range(groups) for job in jobs]).reshape(groups, len(jobs), -1)


def prompt_scoring(plan: Plan[Job]) -> PromptScoring | None:
    if not plan.scoring:
        return None
    following = [job.tokens[positions.start + 1 : positions.stop + 1] for job, positions, _ in plan.scoring]
    top = max(job.settings.prompt_logprobs or 0 for job, _, _ in plan.scoring)
    return PromptScoring(np.concatenate(following, dtype=np.int64), top)


def draw(jobs: list[Job], vocabulary: int, grammars: Grammars | None) -> Draw:
    """For a plan's `drawing`, once they have all their earlier tokens."""
    scored = [row for row, job in enumerate(jobs) if job.settings.logprobs is not None]
    adjusted = [(row, job, job.tokens) for row, job in enumerate(jobs) if job.is_adjusted and job.output.is_open]
    guided = {row: job.grammar for row, job, _ in adjusted if job.grammar is not None}
    masks = (np.array(list(guided)), grammars.masks(list(guided.values()))) if grammars and guided else None
    return Draw(
        choices=choices(jobs),
        lengths=np.array([len(job.tokens) for job in jobs], np.int32),
        adjustments=_adjustments(adjusted, vocabulary, masks) if adjusted else Adjustments(),
        scored_rows=np.array(scored, np.int64),
        top=max([jobs[row].settings.logprobs or 0 for row in scored], default=0),
    )


def round_draw(
    jobs: list[Job], chains: list[list[int]], drafts: int, vocabulary: int, grammars: Grammars | None
) -> tuple[Draw, list[list[int]]]:
    """Each row chooses as if the drafts before it had been accepted.

    Also returns the chains, each cut before a draft that its grammar cannot go on from. Later rows do not count.
    """
    span, chains, masks = 1 + drafts, chains.copy(), None
    guided = {number: job.grammar for number, job in enumerate(jobs) if job.grammar is not None}
    if grammars and guided:
        own_masks = grammars.masks_along(list(guided.values()), [chains[number] for number in guided])
        for number, own in zip(guided, own_masks, strict=True):
            chains[number] = chains[number][: len(own) - 1]
        rows = [number * span + place for number in guided for place in range(len(chains[number]) + 1)]
        masks = np.array(rows), np.stack([mask for own in own_masks for mask in own])
    scored, adjusted = [], []
    for number, (job, chain) in enumerate(zip(jobs, chains, strict=True)):
        first, places = number * span, range(len(chain) + 1)
        if job.settings.logprobs is not None:
            scored += [first + place for place in places]
        if job.is_adjusted:
            adjusted += [(first + place, job, job.tokens + array("i", chain[:place])) for place in places]
    lengths = np.array([len(job.tokens) for job in jobs], np.int32)[:, None] + np.arange(span, dtype=np.int32)
    draw = Draw(
        choices=choices(jobs).repeat(span, 0),
        lengths=lengths.flatten(),
        adjustments=_adjustments(adjusted, vocabulary, masks) if adjusted else Adjustments(),
        scored_rows=np.array(scored, np.int64),
        top=max(job.settings.logprobs or 0 for job in jobs),
    )
    return draw, chains


def choices(jobs: list[Job]) -> np.ndarray:
    return np.frombuffer(bytearray().join([job.choice for job in jobs]), np.float64).reshape(len(jobs) or 1, -1)


def _adjustments(
    rows: "list[tuple[int, Job, array[int]]]", vocabulary: int, masks: tuple[np.ndarray, np.ndarray] | None
) -> Adjustments:
    """A row comes with its job, and all the tokens before the one that it chooses."""
    bias, repetition, presence, frequency, banned = edits = [_EditList(vocabulary) for _ in range(5)]
    for row, job, tokens in rows:
        settings = job.settings
        if settings.bias is not None:
            bias.add_each(row, *settings.bias)
        if settings.repetition_penalty != 1:
            repetition.add(row, tokens, settings.repetition_penalty)
        if settings.presence_penalty:
            presence.add(row, tokens[job.prompt_length :], settings.presence_penalty)
        if settings.frequency_penalty:
            frequency.add(row, tokens[job.prompt_length :], settings.frequency_penalty)
        if len(tokens) - job.prompt_length < settings.least_tokens:
            banned.add(row, array("i", settings.end_tokens), -np.inf)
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
