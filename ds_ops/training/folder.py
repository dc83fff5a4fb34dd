"""The folder of a run. Each file is replaced by a rename, so a kill at any moment leaves all of them whole.

training.json       the settings and the target's checksum, written first; and the result, written last
training-state.pt   while the run is unfinished: all that resuming needs, the weights too, so that they match
model.safetensors, config.json, generation_config.json

The checksums, and the "run" in the state, are optional: a folder that lacks them still opens and resumes.
"""

import fcntl
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ds_ops.loading import pretrained
from ds_ops.training import checksums
from ds_ops.training.acceptance import Acceptance
from ds_ops.training.hyperparameters import flag

_RECORD, _STATE, _WEIGHTS, _STAGING = "training.json", "training-state.pt", "model.safetensors", ".training-staging"
_STATE_KEYS = {"weights", "optimizer", "step", "seconds"}
# What systems and file managers leave in a folder that looks empty, besides hidden files. In lower case.
_LITTER = {"lost+found", "thumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir", "$recycle.bin"}


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, settings
        self.acceptance: Acceptance | None = None  # of a finished run
        self.target_checksum: str | None = None
        self._weights_checksum: str | None = None  # of a finished run
        if (path / _RECORD).exists():
            self._check_same(self._read_record())
        elif others := sorted(entry.name for entry in path.iterdir() if not _is_litter(entry.name)):
            raise ValueError(f"--out {path} holds {others[0]}, and no run of train-drafter: give a new or empty folder")
        if self.acceptance is not None:
            self._check_drafter()
            self._tidy()

    @property
    def has_state(self) -> bool:
        return (self.path / _STATE).exists()

    def bind_target(self, checksum: str) -> None:
        """Raises if the run was started on other weights. The next save records the checksum."""
        if self.target_checksum not in (None, checksum):
            raise ValueError(
                f"the weights of --target have changed since the run in {self.path} was started: "
                "restore them, or give another --out"
            )
        self.target_checksum = checksum

    def state(self) -> dict[str, Any] | None:
        """As it was last saved."""
        file = self.path / _STATE
        if not self.has_state:
            if (self.path / _WEIGHTS).exists():
                raise ValueError(f"{self.path} has lost its {_STATE}, and cannot resume: give another --out")
            return None
        try:
            state = _read_state(file)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # zip, pickle and torch each have errors of their own
            raise ValueError(f"{file} is damaged, so the run cannot resume: give another --out") from error
        if _without_unset(state.get("run", self._run)) != _without_unset(self._run):
            raise ValueError(f"{file} is from another run, so this one cannot resume: give another --out")
        return state

    def save(self, drafter: Any, state: dict[str, Any]) -> None:
        with self._staging() as staging:
            self._write_record(staging, None)
            with open(staging / _STATE, "wb") as file:
                torch.save(state | {"run": self._run}, file)
            self._publish(staging / _STATE)
            self._write_drafter(staging, drafter)

    def finish(self, drafter: Any, steps: int, seconds: float, acceptance: Acceptance) -> None:
        result = {"steps": steps, "seconds": round(seconds, 1), "held_out": acceptance._asdict()}
        with self._staging() as staging:
            self._write_drafter(staging, drafter)
            self._write_record(staging, result | {"weights_checksum": checksums.of_file(self.path / _WEIGHTS)})
        self.acceptance = acceptance
        self._tidy()

    @property
    def _run(self) -> dict[str, Any]:
        """What tells this run from any other."""
        return {"settings": self._settings, "target_checksum": self.target_checksum}

    def _tidy(self) -> None:
        shutil.rmtree(self.path / _STAGING, ignore_errors=True)
        if self.has_state:
            (self.path / _STATE).unlink()

    def _read_record(self) -> dict[str, Any]:
        """Takes up the result and the checksums, and returns the settings."""
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
            if (result := record["result"]) is not None:
                self.acceptance = Acceptance(**result["held_out"])
                self._weights_checksum = result.get("weights_checksum")
            self.target_checksum = record.get("target_checksum")
            return dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self.path / _RECORD} is damaged, or is not from train-drafter: give a new or empty --out"
            ) from None

    def _check_drafter(self) -> None:
        """Raises unless a finished run's drafter loads, with the weights that the run saved."""
        run, cure = f"the finished run in {self.path}", "restore it, or give another --out"
        if lost := [name for name in (_WEIGHTS, "config.json") if not (self.path / name).exists()]:
            raise ValueError(f"{run} has lost its {lost[0]}: {cure}")
        if self._weights_checksum and self._weights_checksum != checksums.of_file(self.path / _WEIGHTS):
            raise ValueError(f"{_WEIGHTS} of {run} is damaged, or has been changed: {cure}")
        try:
            pretrained.drafter(str(self.path.absolute()), torch.float32)
        except ValueError as error:
            raise ValueError(f"the drafter of {run} is damaged: {cure}\n{error}") from error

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
        (staging / _RECORD).write_text(json.dumps(self._run | {"result": result}, indent=2) + "\n")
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


def _without_unset(run: dict[str, Any]) -> dict[str, Any]:
    """A run of an earlier release does not name the settings that came later."""
    return run | {"settings": {name: value for name, value in run["settings"].items() if value is not None}}


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _read_state(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:  # torch.save writes a CRC for each tensor, and torch.load checks none
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"{damaged} fails its CRC")
    state = torch.load(file, map_location="cpu", weights_only=True)
    if missing := _STATE_KEYS - state.keys():
        raise ValueError(f"it lacks {sorted(missing)}")
    return state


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
