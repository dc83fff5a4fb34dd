"""Gives the sequences of a model with delta nets a slot for their recurrent states, beside their pages."""

from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.sequence import Sequence
from ds_ops.cache.pages import NO_PAGE, PAGE_SIZE, PagePool

LEAST_SLOTS = 2  # a sequence that goes on from a cached state reads one slot and writes another
_LEAST_SAVED = 64  # the tokens that a stop must save a later request, to be worth one more pass
_PROMPT_ENDING = 8  # a chat's next turn may change this many tokens at the end of the prompt


class StateTables(PageTables):
    """A state cannot be cropped, so a prefix is cached only up to where a state was kept.

    One is kept wherever a pass leaves a sequence at the end of a page, but of those in its output only the last. That
    takes no copy: the slot is published, and the next pass writes another. A prompt's passes end with pages. One also
    ends near the prompt's end, and one where the prompt parts from the cached keys and values, as many may again.
    """

    def __init__(self, pages: int, slots: int, windows: tuple[int | None, ...], prefix_cache: bool) -> None:
        super().__init__(pages, windows, prefix_cache)
        self.slots = PagePool(slots)

    def open(self, sequence: Sequence, spare: int) -> bool:
        if not self.slots.available or not super().open(sequence, spare):
            return False
        if sequence.stored:
            sequence.source_slot = self.slots.share(sequence.digests[sequence.published - 1])
        if not self.slots.available:
            self.close(sequence)
            return False
        self._write_elsewhere(sequence)
        if not sequence.stored:
            sequence.source_slot = sequence.target_slot
        return True

    def until_stop(self, sequence: Sequence, tokens: int) -> int:
        return next((stop - sequence.stored for stop in sequence.stops if 0 < stop - sequence.stored < tokens), tokens)

    def cut(self, sequence: Sequence, tokens: int) -> int:
        beyond = (sequence.stored + tokens) % PAGE_SIZE
        return tokens - beyond if self._prefix_cache and beyond < tokens else tokens

    def settle(self, sequence: Sequence) -> None:
        super().settle(sequence)
        if sequence.stored == sequence.source_length:
            return
        if sequence.source_slot != sequence.target_slot:
            self.slots.release(sequence.source_slot)
            sequence.source_slot = sequence.target_slot
        if sequence.stored == sequence.published * PAGE_SIZE and self.slots.available:
            self._keep(sequence)

    def close(self, sequence: Sequence) -> None:
        for slot in {sequence.source_slot, sequence.target_slot} - {NO_PAGE}:
            self.slots.release(slot)
        sequence.source_slot = sequence.target_slot = NO_PAGE
        super().close(sequence)

    def forget(self) -> None:
        super().forget()
        self.slots.forget_keys()

    def _keep(self, sequence: Sequence) -> None:
        digest = sequence.digests[sequence.published - 1]
        if not self.slots.publish(sequence.source_slot, digest):
            return
        if sequence.stored > sequence.prompt_length:
            if sequence.output_state not in (None, digest):
                self.slots.withdraw(sequence.output_state)
            sequence.output_state = digest
        self._write_elsewhere(sequence)

    def _write_elsewhere(self, sequence: Sequence) -> None:
        sequence.target_slot, sequence.source_length = self.slots.take(), sequence.stored

    def _cached_pages(self, sequence: Sequence) -> int:
        """It also plans the stops of the sequence."""
        with_keys = super()._cached_pages(sequence)
        cached = next((pages for pages in range(with_keys, 0, -1) if sequence.digests[pages - 1] in self.slots), 0)
        near_end = (sequence.prompt_length - _PROMPT_ENDING) // PAGE_SIZE if self._prefix_cache else 0
        sequence.stops, last = [], cached
        for pages in sorted((with_keys, near_end)):
            if (pages - last) * PAGE_SIZE >= _LEAST_SAVED:
                sequence.stops.append(pages * PAGE_SIZE)
                last = pages
        return cached
