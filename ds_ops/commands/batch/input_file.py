"""Reads `--input` line by line, as often as the command needs, and holds none of it in memory."""

import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

from ds_ops.commands.batch.prompt import NotAnObject, Prompt, parse_json_line

FORMATS = ("jsonl", "text")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\{|\[\s*\{|"(prompt|messages)"\s*:)')  # also of an array, or with its brace lost
_NOT_UTF8 = re.compile("[\0\ud800-\udfff]")  # UTF-16 has NULs, and bytes that do not decode become surrogates
_UTF16_BOMS = ("\udcff\udcfe", "\udcfe\udcff")


class InputFile:
    """The prompts of a file. Making it checks every line. Only one iteration may be under way at a time."""

    def __init__(self, name: str, text: TextIO, form: str | None) -> None:
        self.name, self._text = name, text
        # The whole file has one format, so that a broken JSON line cannot pass for text.
        self._why_json = {"jsonl": "--format says so", "text": None}[form] if form else self._sign_of_json()
        self._count = sum(1 for _ in self)
        if not self._count:
            raise ValueError(f"{name} holds no prompt: write one on each line")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Prompt]:
        for number, line in self._filled_lines():
            try:
                yield parse_json_line(number, line) if self._why_json else Prompt(number, line, {})
            except NotAnObject as error:
                raise self.error_at(
                    number,
                    f'{error}: write each line like {{"prompt": "Hello"}}, or pass --format text. '
                    f"The input is read as JSON lines, because {self._why_json}",
                ) from None
            except ValueError as error:
                raise self.error_at(number, error) from None

    def error_at(self, line: int, cause: object) -> ValueError:
        return ValueError(f"{self.name}, line {line}: {cause}")

    def _sign_of_json(self) -> str | None:
        if self.name.lower().endswith(_JSON_SUFFIXES):
            return "of its name"
        signs = (f"line {number} begins like JSON" for number, line in self._filled_lines() if _JSON_START.match(line))
        return next(signs, None)

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            if _NOT_UTF8.search(line):
                is_wide = "\0" in line or line.startswith(_UTF16_BOMS)
                cause = "UTF-16 or binary data, not UTF-8 text" if is_wide else "not UTF-8 text"
                raise self.error_at(number, f"this is {cause}: save the file as UTF-8")
            line = line.lstrip("\ufeff").removesuffix("\n")  # files that were joined have a BOM each
            if line.strip():
                yield number, line


@contextmanager
def open_input(path: str, form: str | None) -> Iterator[InputFile]:
    """Works on a copy, since a pipe can be read only once, and a file may be edited during a long run."""
    with tempfile.TemporaryFile() as copy:
        try:
            with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as source:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            raise ValueError(f"cannot take a copy of --input {path}: {error.strerror}") from None
        with io.TextIOWrapper(copy, encoding="utf-8", errors="surrogateescape") as text:
            yield InputFile("stdin" if path == "-" else path, text, form)
