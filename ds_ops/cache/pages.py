"""Which pages of a paged store are in use, and which of the others still hold a prefix that may come again."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

PAGE_SIZE = 16
NO_PAGE = -1
# Roughly. Each group costs the host a table of pages for every sequence, and Gemma 4 31B fills its pages only with 11.
_MOST_GROUPS = 12


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_page_seen(window: int | None, stored: int) -> int:
    """The index of the first page that the token after `stored` others attends to."""
    return 0 if window is None else max(stored - window + 1, 0) // PAGE_SIZE


class LayerGroups(NamedTuple):
    """Layers of one kind in groups of equal bytes. A page serves any one group, so all draw on the same pool.

    A page has `size` places, each for one of the widest layers or for several narrower ones.
    """

    size: int
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # of each layer: its group, and its number within that

    @classmethod
    def of(
        cls, windows: Sequence[int | None], shapes: Sequence[Hashable] = (), at_a_place: Sequence[int] = ()
    ) -> "LayerGroups":
        """From each layer's window, its shape, and how many like it fit a place. By default all have one shape.

        The size is the one that leaves the fewest places of a group empty.
        """
        traits = list(zip(windows, shapes or [None] * len(windows), at_a_place or [1] * len(windows), strict=True))
        kinds = {kind: [layer for layer, own in enumerate(traits) if own == kind] for kind in dict.fromkeys(traits)}
        needs = [-(-len(layers) // sharing) for (_, _, sharing), layers in kinds.items()]
        sizes = range(sum(needs), (sum(needs) - 1) // _MOST_GROUPS, -1)
        size = min(sizes, key=lambda size: sum(-need % size for need in needs))
        groups = [
            layers[start : start + size * sharing]
            for (_, _, sharing), layers in kinds.items()
            for start in range(0, len(layers), size * sharing)
        ]
        places = {layer: (group, place) for group, layers in enumerate(groups) for place, layer in enumerate(layers)}
        return cls(size, tuple(windows[layers[0]] for layers in groups), tuple(map(places.__getitem__, sorted(places))))


class PagePool:
    """Counts each page's users. A full page can get a key, by which it is found until its memory is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._empty = list(range(size - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key and no user; the least recently used first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def take(self) -> int:
        """A page to write. One must be available."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int:
        """The page with this key, to read."""
        page = self._pages[key]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def publish(self, page: int, key: bytes) -> bool:
        """False if another page has that key, which then stays the one that is found."""
        if is_new := key not in self._pages:
            self._pages[key], self._keys[page] = page, key
        return is_new

    def withdraw(self, key: bytes) -> None:
        if (page := self._pages.pop(key, None)) is not None:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._empty.append(page)

    def forget_keys(self) -> None:
        self._empty += self._idle
        for table in (self._idle, self._pages, self._keys):
            table.clear()
