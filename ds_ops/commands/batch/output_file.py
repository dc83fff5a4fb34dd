"""`--output`. Its records follow the input's order, so their number says where to resume."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from ds_ops.commands.batch import records
from ds_ops.commands.batch.checksums import RunChecksums
from ds_ops.commands.batch.input_file import InputFile
from ds_ops.commands.batch.prompt import Prompt


class OutputFile:
    def __init__(self, name: str, file: IO[bytes], checksums: RunChecksums, open_files: ExitStack) -> None:
        self._name, self._file, self._checksums, self._open_files = name, file, checksums, open_files
        self.records = self.failures = 0
        self.first_failure: str | None = None

    def resume(self, prompts: InputFile) -> None:
        """Counts the records that it has. It changes nothing before all have proved to be this run's."""
        remaining, whole_bytes, lines_have_moved = iter(prompts), 0, False
        self._file.seek(0)
        for data in self._file:
            prompt = next(remaining, None)
            if prompt and not data.endswith(b"\n") and records.is_start_of_record(data, prompt, self._checksum(prompt)):
                self._file.truncate(whole_bytes)
                break
            record = self._own_record(data, prompt, prompts.name)
            assert prompt is not None
            lines_have_moved |= record["line"] != prompt.line
            whole_bytes += len(data)
            self._count(prompt, record)
        if lines_have_moved:
            self._renumber(prompts)
        self._file.seek(0, os.SEEK_END)

    def write(self, prompt: Prompt, fields: dict[str, Any]) -> None:
        self._file.write(records.encode(prompt, self._checksum(prompt), fields))
        self._file.flush()
        self._count(prompt, fields)

    def _checksum(self, prompt: Prompt) -> str:
        return self._checksums.with_prompt(prompt)

    def _count(self, prompt: Prompt, fields: dict[str, Any]) -> None:
        self.records += 1
        if "error" in fields:
            self.failures += 1
            self.first_failure = self.first_failure or f"line {prompt.line}: {fields['error']}"

    def _own_record(self, data: bytes, prompt: Prompt | None, input_name: str) -> dict[str, Any]:
        number = self.records + 1
        if (record := records.decode(data)) is None:
            raise self._refusal(f"its line {number} is no result of this command")
        model, options, _ = record["checksum"].split("-")
        if model != self._checksums.model:
            raise self._refusal("its results are another model's")
        if options != self._checksums.options:
            raise self._refusal(
                "its results were made with other settings "
                "(--max-new-tokens, --dtype, --weights, --cache, --adapter, --no-chat-template, or sampling)"
            )
        if prompt is None:
            raise self._refusal(f"it has more results than {input_name} has prompts")
        if record["checksum"] != self._checksum(prompt):
            raise self._refusal(f"its line {number} answers another prompt than line {prompt.line} of {input_name}")
        return record

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume {self._name}, because {cause}: give another --output, or delete the file")

    def _renumber(self, prompts: InputFile) -> None:
        """Blank lines have come or gone in the input. A whole new file takes this one's place, in case of a kill."""
        path = Path(self._name).resolve()
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        self._open_files.callback(Path(draft).unlink, missing_ok=True)
        file = self._open_files.enter_context(os.fdopen(descriptor, "r+b"))
        fcntl.flock(file, fcntl.LOCK_EX)
        self._file.seek(0)
        file.writelines(records.renumbered(data, each.line) for data, each in zip(self._file, prompts, strict=False))
        file.flush()
        os.fsync(file)
        shutil.copymode(path, draft)
        os.replace(draft, path)
        self._file = file


@contextmanager
def open_output(name: str, checksums: RunChecksums) -> Iterator[OutputFile]:
    """Locks the file for this run. One that it has made is removed again if it stays empty."""
    is_new = not os.path.lexists(name)
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        raise ValueError(f"--output {name} is no regular file, and a run resumes from its output: give a file's name")
    with ExitStack() as open_files:
        try:
            file = open_files.enter_context(open(name, "a+b"))
        except OSError as error:
            raise ValueError(f"cannot write --output {name}: {error.strerror}") from None
        if not _lock(file, name):
            raise ValueError(f"another run is writing {name}: wait for it, or give another --output")
        try:
            yield OutputFile(name, file, checksums, open_files)
        finally:
            if is_new and os.path.isfile(name) and not os.path.getsize(name):
                os.unlink(name)


def _lock(file: IO[bytes], name: str) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), os.stat(name))  # its last holder may have replaced it
    except (BlockingIOError, FileNotFoundError):
        return False
