"""The folder of a run. Each file is replaced by a rename, so a kill at any moment leaves all of them whole.

training.json       the settings, written first; and the result, written last
training-state.pt   while the run is unfinished: all that resuming needs, the weights too, so that they match
model.safetensors, config.json, generation_config.json
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ds_ops.training.acceptance import Acceptance
from ds_ops.training.hyperparameters import flag

_RECORD, _STATE, _WEIGHTS, _STAGING = "training.json", "training-state.pt", "model.safetensors", ".training-staging"


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, settings
        self.acceptance: Acceptance | None = None  # of a finished run
        if (path / _RECORD).exists():
            stored, self.acceptance = self._read_record()
            self._check_same(stored)
        elif others := sorted({entry.name for entry in path.iterdir()} - {_STAGING, "lost+found"}):
            raise ValueError(f"--out {path} holds {others[0]}, and no run of train-drafter: give a new or empty folder")
        if self.acceptance is not None:
            if lost := [name for name in (_WEIGHTS, "config.json") if not (path / name).exists()]:
                raise ValueError(f"the finished run in {path} has lost its {lost[0]}: give another --out")
            self._tidy()

    def state(self) -> dict[str, Any] | None:
        """As it was last saved."""
        if not (self.path / _STATE).exists():
            if (self.path / _WEIGHTS).exists():
                raise ValueError(f"{self.path} has lost its {_STATE}, and cannot resume: give another --out")
            return None
        try:
            return torch.load(self.path / _STATE, map_location="cpu", weights_only=True)
        except Exception as error:  # zip, pickle and torch each have errors of their own
            raise ValueError(
                f"{self.path / _STATE} is damaged, so the run cannot resume: give another --out"
            ) from error

    def save(self, drafter: Any, state: dict[str, Any]) -> None:
        with self._staging() as staging:
            self._write_record(staging, None)
            with open(staging / _STATE, "wb") as file:
                torch.save(state, file)
            self._publish(staging / _STATE)
            self._write_drafter(staging, drafter)

    def finish(self, drafter: Any, steps: int, seconds: float, acceptance: Acceptance) -> None:
        result = {"steps": steps, "seconds": round(seconds, 1), "held_out": acceptance._asdict()}
        with self._staging() as staging:
            self._write_drafter(staging, drafter)
            self._write_record(staging, result)
        self.acceptance = acceptance
        self._tidy()

    def _tidy(self) -> None:
        shutil.rmtree(self.path / _STAGING, ignore_errors=True)
        if (self.path / _STATE).exists():
            (self.path / _STATE).unlink()

    def _read_record(self) -> tuple[dict[str, Any], Acceptance | None]:
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            result = record["result"]
            return dict(record["settings"]), None if result is None else Acceptance(**result["held_out"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.path / _RECORD} is not from train-drafter: give a new or empty --out") from None

    def _check_same(self, stored: dict[str, Any]) -> None:
        def shown(value: Any) -> str:
            return {None: "unset", True: "set"}[value] if value is None or value is True else str(value)

        changes = [
            f"{flag(name)} was {shown(stored.get(name))}, and is now {shown(value)}"
            for name, value in self._settings.items()
            if stored.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"--out {self.path} holds a run with other settings ({'; '.join(changes)}): "
                "repeat that run's command, or give another folder"
            )

    def _write_record(self, staging: Path, result: dict[str, Any] | None) -> None:
        (staging / _RECORD).write_text(json.dumps({"settings": self._settings, "result": result}, indent=2) + "\n")
        self._publish(staging / _RECORD)

    def _write_drafter(self, staging: Path, drafter: Any) -> None:
        # One weights file, since shards could not be replaced together. The config never changes, and comes last.
        drafter.save_pretrained(staging, max_shard_size="1000GB")
        for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
            shutil.copymode(self.path / _RECORD, file)  # safetensors writes for its owner alone, whatever the umask
            self._publish(file)

    def _publish(self, file: Path) -> None:
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
        file.replace(self.path / file.name)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = self.path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            yield staging
        except Exception as error:  # torch and safetensors each have an error of their own for a full disk
            raise OSError(f"cannot save to {self.path}, which keeps its last checkpoint: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def claim(path: Path, settings: dict[str, Any]) -> Iterator[RunFolder]:
    """Locks the folder for this run. One that it has made is removed again if nothing was saved there."""
    is_new = not path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise ValueError(f"--out {path} cannot serve as a folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is training in {path}: stop it, or give another --out") from None
        try:
            yield RunFolder(path, settings)
        finally:
            if is_new and path.is_dir() and not any(path.iterdir()):
                path.rmdir()
    finally:
        os.close(descriptor)
