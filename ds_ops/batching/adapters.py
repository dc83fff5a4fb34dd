"""The names by which requests and commands speak of adapters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BASE_MODEL = "__base__"  # as in PEFT's `adapter_names`


class AdapterNames(NamedTuple):
    numbers: Mapping[str, int]  # from 1, since 0 is the model as it is
    obstacles: Mapping[str, str]  # why others of the model's own cannot be picked

    def number_of(self, name: Any) -> int:
        if name is None:
            return 0
        if isinstance(name, str) and name in self.obstacles:
            raise ValueError(f"adapter is {name!r}, which a Batcher cannot pick, because {self.obstacles[name]}")
        if not self.numbers:
            raise ValueError(f"adapter is {name!r}, and the Batcher was made with no adapters: leave it out")
        if not isinstance(name, str) or name not in self.numbers:
            raise ValueError(f"adapter is {name!r}: give one of {', '.join(map(repr, self.numbers))}, or leave it out")
        return self.numbers[name]


def read_adapter_flags(flags: Sequence[str] | None) -> dict[str, str]:
    """The folders by name, from the values of `--adapter`."""
    if not isinstance(flags, list | tuple | None):
        raise ValueError(f"adapter is {flags!r}: give a list of NAME=FOLDER")
    folders: dict[str, str] = {}
    for flag in flags or ():
        name, _, folder = str(flag).partition("=")
        if not (name and name.isprintable() and folder):
            raise ValueError(f"--adapter is {flag!r}: give NAME=FOLDER")
        if name in folders:
            raise ValueError(f"--adapter names {name!r} twice: give each adapter its own name")
        folders[name] = folder
    return folders
