"""Follows which of a drafter's entries are in the pool. It writes none between rounds, and catches up before one."""

from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Many
from typing import NamedTuple

import numpy as np

from ds_ops.batching.inputs import stacked_tables
from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.sequence import Sequence
from ds_ops.cache.pages import PAGE_SIZE, first_page_seen
from ds_ops.runtime.paged.drafting import Entries

_MOST_LAST = 16  # more entries would leave the decode kernel


class _Run(NamedTuple):
    sequence: Sequence
    start: int
    stop: int


class DrafterEntries:
    """An EAGLE drafter's entry has the token after its own. So where two texts part after a shared page, one of them
    reads an entry of the other. That can cost it a draft, and never changes a token.
    """

    def __init__(self, tables: PageTables, group: int, is_eagle: bool, pass_tokens: int) -> None:
        self._filled, self._group, self._window = tables.drafter_pages, group, tables.windows[group]
        self._lag, self._pass_tokens = int(is_eagle), pass_tokens

    def last_count(self, sequences: Many[Sequence], drafts: int) -> int:
        """The entries that begin a chain. They cover what a round like this one leaves out.

        That is the last draft and the token after it, or for EAGLE all that were made without the target's states.
        """
        shortest = min(self._end(each) - self._first_page(each) * PAGE_SIZE for each in sequences)
        return min(drafts + 1 if self._lag else 2, _MOST_LAST, shortest)

    def missed(self, sequences: Many[Sequence], last_count: int) -> Iterator[Entries]:
        """The passes that bring the drafter up to those. Each must be launched before the next is asked for."""
        runs, room = [], self._pass_tokens
        for sequence in sequences:
            if sequence.drafter_stored >= (end := self._end(sequence) - last_count):
                continue
            start = self._first_missed(sequence, end)
            while start < end:
                stop = min(end, start + room)
                runs.append(_Run(sequence, start, stop))
                start, room = stop, room - (stop - start)
                if not room:
                    yield from self._written(runs)
                    runs, room = [], self._pass_tokens
        if runs:
            yield from self._written(runs)

    def last(self, sequences: Many[Sequence], count: int) -> Entries:
        return self._entries([_Run(each, self._end(each) - count, self._end(each)) for each in sequences])

    def note_round(self, sequence: Sequence, drafts: int, tokens: int) -> None:
        """Comes after a round in which it has gained that many tokens, before they count as stored."""
        self._note(sequence, sequence.stored + (0 if self._lag else min(tokens, drafts)))

    def _end(self, sequence: Sequence) -> int:
        return sequence.stored + 1 - self._lag

    def _first_page(self, sequence: Sequence) -> int:
        return first_page_seen(self._window, sequence.stored)

    def _first_missed(self, sequence: Sequence, end: int) -> int:
        table = sequence.tables[self._group]
        start = max(sequence.drafter_stored, self._first_page(sequence) * PAGE_SIZE)
        while start < end and table[start // PAGE_SIZE] in self._filled:
            start += PAGE_SIZE - start % PAGE_SIZE
        return start

    def _written(self, runs: list[_Run]) -> Iterator[Entries]:
        """No page counts as filled for the pass that fills it, which could read it too early."""
        yield self._entries(runs)
        for sequence, _, stop in runs:
            self._note(sequence, stop)

    def _note(self, sequence: Sequence, stored: int) -> None:
        first, full = sequence.drafter_stored // PAGE_SIZE, stored // PAGE_SIZE
        if full > first:
            self._filled.update(sequence.tables[self._group][max(first, self._first_page(sequence)) : full])
        sequence.drafter_stored = stored

    def _entries(self, runs: list[_Run]) -> Entries:
        tokens, firsts = array("i"), [self._first_page(run.sequence) for run in runs]
        for sequence, start, stop in runs:
            tokens += sequence.tokens[start + self._lag : stop + self._lag]
        starts, stops = np.array([run[1:] for run in runs]).T
        tables = [run.sequence.tables[self._group][first:] for run, first in zip(runs, firsts, strict=True)]
        lengths = starts - np.array(firsts) * PAGE_SIZE
        return Entries(np.frombuffer(tokens, np.int32), starts, lengths, stops - starts, stacked_tables(tables))
