"""Gives sequences their pages: new ones, or those of a prefix that is cached."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from ds_ops.batching.sequence import Sequence
from ds_ops.cache.pages import NO_PAGE, PAGE_SIZE, PagePool, first_page_seen, pages_for


class PageTables:
    """A sequence has a table for each group of layers, all equally long, with `NO_PAGE` where a window has passed.

    NaN in one token reaches the earlier ones of its chunk, as 0 x NaN. So no other sequence gets a prompt's pages until
    a sound token has been drawn after them. One that could use them waits for that.
    """

    def __init__(self, pages: int, windows: tuple[int | None, ...], prefix_cache: bool) -> None:
        self.pool, self.windows = PagePool(pages), windows
        self.drafter_pages: set[int] = set()  # those that a drafter has filled too
        self._prefix_cache = prefix_cache
        self._sliding = [(group, window) for group, window in enumerate(windows) if window is not None]
        self._unproven: dict[bytes, Sequence] = {}  # by a page's digest, the sequence that published it
        self._suffixes = [group.to_bytes(2) for group in range(len(windows))]

    def needed_for(self, tokens: int) -> int:
        """The fewest pages in which a sequence can store that many tokens."""
        pages = pages_for(tokens)
        return sum(pages if window is None else min(pages, pages_for(window - 1) + 1) for window in self.windows)

    @property
    def room_to_grow(self) -> int | None:
        """The tokens that the free pages could add to the layers without a window. None if there are no such layers."""
        groups = self.windows.count(None)
        return self.pool.available // groups * PAGE_SIZE if groups else None

    def open(self, sequence: Sequence, spare: int) -> bool:
        """Starts it after its cached prefix, unless the rest would leave less than `spare` pages for each group."""
        cached = self._cached_pages(sequence)
        if not self._unproven.keys().isdisjoint(sequence.digests[:cached]):
            return False
        sequence.stored, sequence.published, sequence.is_proven = cached * PAGE_SIZE, cached, False
        sequence.shared, held = sequence.stored, 0
        for window, suffix in zip(self.windows, self._suffixes, strict=True):
            first = first_page_seen(window, sequence.stored)
            shared = [self.pool.share(digest + suffix) for digest in sequence.digests[first:cached]]
            sequence.tables.append(array("i", [NO_PAGE] * first + shared))
            held += len(shared)
        if self.pool.available + held >= self.needed_for(sequence.length) + spare * len(self.windows):
            return True
        self.close(sequence)
        return False

    def clear(self, sequence: Sequence) -> None:
        """It stays open, and holds nothing."""
        self.close(sequence)
        sequence.tables, sequence.is_proven = [array("i") for _ in self.windows], False

    def until_stop(self, sequence: Sequence, tokens: int) -> int:
        """How many of the tokens that it lacks may go in one pass."""
        return tokens

    def cut(self, sequence: Sequence, tokens: int) -> int:
        """How many should go in a pass that has room for only that many of them."""
        return tokens

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Makes room for up to that many more tokens, and returns for how many."""
        tables = sequence.tables
        room = len(tables[0]) * PAGE_SIZE - sequence.stored
        if tokens <= room:
            return tokens
        pages = min(pages_for(tokens - room), self.pool.available // len(tables))
        for table in tables:
            table.extend([self.pool.take() for _ in range(pages)])
            if self.drafter_pages and pages:
                self.drafter_pages.difference_update(table[-pages:])
        return min(tokens, room + pages * PAGE_SIZE)

    def extend_all(self, sequences: Iterable[Sequence], tokens: int) -> bool:
        """Makes room for that many more tokens in each, or if the pool lacks it, in none."""
        lacking = {
            each: pages for each in sequences if (pages := pages_for(each.stored + tokens) - len(each.tables[0])) > 0
        }
        if sum(lacking.values()) * len(self.windows) > self.pool.available:
            return False
        for sequence in lacking:
            self.extend(sequence, tokens)
        return True

    def settle(self, sequence: Sequence) -> None:
        """Comes between two passes, since neither a published page nor a freed one may be written by the same pass."""
        self._publish(sequence)
        for group, window in self._sliding:
            table, index = sequence.tables[group], first_page_seen(window, sequence.stored) - 1
            while index >= 0 and table[index] != NO_PAGE:
                self.pool.release(table[index])
                table[index] = NO_PAGE
                index -= 1

    def prove(self, sequence: Sequence) -> None:
        """Comes when it has drawn a sound token. From then on it keeps no token without a sound one after it."""
        self._take_unproven(sequence)
        sequence.is_proven = True

    def close(self, sequence: Sequence) -> None:
        """The last pages go first, so that a prefix is evicted from its end."""
        if sequence.is_proven:
            self._publish(sequence)
        for digest in self._take_unproven(sequence):
            for suffix in self._suffixes:
                self.pool.withdraw(digest + suffix)
        for pages in reversed(list(zip(*sequence.tables, strict=True))):
            for page in pages:
                if page != NO_PAGE:
                    self.pool.release(page)
        sequence.tables, sequence.stored, sequence.published, sequence.drafter_stored = [], 0, 0, 0

    def forget(self) -> None:
        """Empties the prefix cache. No sequence may be open."""
        self.pool.forget_keys()

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.stored, len(sequence.tokens)) // PAGE_SIZE
        if full > sequence.published and self._prefix_cache:
            _digest(sequence, full)
            for table, suffix in zip(sequence.tables, self._suffixes, strict=True):
                for index in range(sequence.published, full):
                    digest, page = sequence.digests[index], table[index]
                    if page != NO_PAGE and self.pool.publish(page, digest + suffix) and not sequence.is_proven:
                        self._unproven[digest] = sequence
            sequence.published = full

    def _take_unproven(self, sequence: Sequence) -> list[bytes]:
        own = [] if sequence.is_proven else [each for each in sequence.digests if self._unproven.get(each) is sequence]
        for digest in own:
            del self._unproven[digest]
        return own

    def _cached_pages(self, sequence: Sequence) -> int:
        """The longest prefix of which each group has all the pages that its window still reaches."""
        cached = sequence.first_logits_needed // PAGE_SIZE if self._prefix_cache else 0
        _digest(sequence, cached)
        groups = list(zip(self.windows, self._suffixes, strict=True))
        for index in reversed(range(cached)):
            for window, suffix in groups:
                is_lacking = sequence.digests[index] + suffix not in self.pool
                if is_lacking and index >= first_page_seen(window, cached * PAGE_SIZE):
                    cached = index
                    break
        return cached


def _digest(sequence: Sequence, pages: int) -> None:
    """Extends its digests to that many. Each covers the salt, the rope, and all tokens up to its page's end."""
    digests = sequence.digests
    for start in range(len(digests) * PAGE_SIZE, pages * PAGE_SIZE, PAGE_SIZE):
        before = digests[-1] if digests else bytes([sequence.is_long]) + sequence.salt
        digests.append(sha256(before + sequence.tokens[start : start + PAGE_SIZE].tobytes()).digest())
