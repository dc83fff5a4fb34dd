"""What decides the result of a training run. A run resumes only with the same."""

import math
from dataclasses import dataclass

from ds_ops.runtime.defaults import DRAFTS

SHORTEST = DRAFTS + 3  # sequence: a key to see, a whole block, and its end
DEFAULT_MINUTES = 10.0
SAVE_EVERY = 60.0  # seconds
_MOST = {"layers": 256, "batch_size": 65536}  # a slip far past these would fill the memory slowly, and not fail


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `train-drafter`. None leaves a value to be chosen for the target and the device."""

    target: str
    data: str | None = None
    layers: int = 1
    hidden_size: int | None = None
    steps: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    sequence_length: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    vocabulary_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("layers", "hidden_size", "vocabulary_size", "steps", "minutes", "batch_size", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{flag(name)} must be positive and finite, not {value}")
        for name, most in _MOST.items():
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"{flag(name)} must be at most {most}, not {getattr(self, name)}")
        if self.hidden_size is not None and self.hidden_size % 8:
            raise ValueError(f"--hidden-size must be a multiple of 8, not {self.hidden_size}")
        if self.sequence_length is not None and self.sequence_length < SHORTEST:
            raise ValueError(f"--sequence-length must be at least {SHORTEST}, not {self.sequence_length}")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.steps is not None and self.minutes is not None:
            raise ValueError("--steps and --minutes each say when to stop: give one of them")

    def progress(self, step: int, seconds: float) -> float:
        """The share of the run that is done."""
        return step / self.steps if self.steps else seconds / (60 * (self.minutes or DEFAULT_MINUTES))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
