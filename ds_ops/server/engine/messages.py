"""What the two processes tell each other. They are pickled, over a pair of sockets that no third one can reach."""

import pickle
import socket
from array import array
from asyncio import StreamReader
from typing import Any, NamedTuple

from ds_ops.batching.request import Score
from ds_ops.batching.sampling import Sampling
from ds_ops.batching.speculation.settings import DraftCounts

_LENGTH_BYTES = 4


class Ready(NamedTuple):
    context: int
    vocabulary: int
    cache_tokens: int
    pages: int
    description: str
    pid: int


class Stopped(NamedTuple):
    cause: str


class Order(NamedTuple):
    """A request in the engine's terms. Its sequences are the first prompt's choices, then the second's, and so on."""

    prompts: "list[array[int]]"
    choices: int
    sampling: Sampling
    settings: dict[str, Any]  # those of `Settings` that a `Sampling` lacks
    streams: bool
    grammar_fields: list[str]  # those of the request that a grammar may come from, for a refusal to name
    length_field: str  # what the request calls `max_new_tokens`

    @property
    def size(self) -> int:
        return len(self.prompts) * self.choices


class Submit(NamedTuple):
    first: int  # the number of its first sequence, by which it is known
    order: Order


class Verdict(NamedTuple):
    """The answer to a `Submit`."""

    first: int
    refusal: str | None


class Cancel(NamedTuple):
    sequences: list[int]


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0
    drafts: DraftCounts = DraftCounts()


class Beginning(NamedTuple):
    """What is known of a prompt once it has drawn a token."""

    cached_tokens: int
    scores: list[Score]  # of its tokens after the first, if they were asked for


class Step:
    """All that one step has given, by the sequences' numbers. The first three lists go together.

    After a round with drafts, they may name a sequence several times.
    """

    def __init__(self) -> None:
        self.sequences: list[int] = []
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.scores: list[tuple[int, Score]] = []
        self.beginnings: dict[int, Beginning] = {}
        self.ends: dict[int, str] = {}
        self.failures: dict[int, str] = {}
        self.queue_seconds: list[float] = []  # of each sequence that has left the queue
        self.load = Load()


def packed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def receive(connection: socket.socket) -> Any:
    """Raises EOFError once the other side has gone."""
    return pickle.loads(_exactly(connection, int.from_bytes(_exactly(connection, _LENGTH_BYTES))))


async def receive_async(reader: StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES))))


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            part = connection.recv(size - len(data), socket.MSG_WAITALL)
        except ConnectionError:
            raise EOFError from None
        if not part:
            raise EOFError
        data += part
    return data
