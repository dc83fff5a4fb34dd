"""A request's sequences, as the engine's messages fill them in."""

import asyncio
import time
from typing import NamedTuple

from ds_ops.batching.request import Score
from ds_ops.server.engine.messages import Beginning, Order
from ds_ops.server.errors import ApiError


class Update(NamedTuple):
    """What a sequence has gained since it was last looked at. A reader that lags gets more tokens at a time."""

    place: int  # among the request's sequences
    tokens: list[int]
    text: str
    scores: list[Score]
    beginning: Beginning | None  # in its first update
    end: str | None  # in its last


class Progress:
    """One sequence's next update, while it grows."""

    __slots__ = ("beginning", "end", "generation", "last_time", "place", "scores", "text", "tokens")

    def __init__(self, generation: "Generation", place: int) -> None:
        self.generation, self.place, self.last_time = generation, place, 0.0
        self.end: str | None = None
        self._clear()

    def take(self) -> Update:
        update = Update(self.place, self.tokens, self.text, self.scores, self.beginning, self.end)
        self._clear()
        return update

    def _clear(self) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.scores: list[Score] = []
        self.beginning: Beginning | None = None


class Generation:
    def __init__(self, first: int, order: Order) -> None:
        self.first, self.order, self.streams, self.start = first, order, order.streams, time.monotonic()
        self.changed: list[Progress] = []
        self.unfinished = order.size
        self.is_accepted = self.is_abandoned = False
        self._error: ApiError | None = None
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    def fail(self, error: ApiError) -> None:
        if self._error is None:
            self._error = error
            self.wake()

    async def accepted(self) -> None:
        while not self.is_accepted:
            await self._news()

    async def updates(self) -> list[Update]:
        """Waits for some. One that does not stream gets them all at once. Empty after the last."""
        while self.unfinished and not (self.streams and self.changed):
            await self._news()
        changed, self.changed = self.changed, []
        return [progress.take() for progress in changed]

    async def _news(self) -> None:
        if self._error is not None:
            # A new one, since many requests share an error, and its traceback would keep them all.
            raise ApiError(str(self._error), self._error.param, self._error.status, self._error.code)
        self._woken.clear()
        await self._woken.wait()
