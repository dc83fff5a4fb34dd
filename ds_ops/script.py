"""Runs a user's script in this process, as `python script.py` would, with ds_ops installed.

Only the standard library is imported before the script starts, and ds_ops is installed when it imports deepspeed. So
the script can still set CUDA_VISIBLE_DEVICES, HF_HOME and the like before the libraries read them.
"""

import builtins
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


def arguments_of(argv: Sequence[str]) -> list[str] | None:
    """The script's `sys.argv`, if `argv` is `run SCRIPT ...`.

    A launcher puts `--local_rank=N` right behind what it starts, so there the script gets it.
    """
    has_rank = bool(argv and re.fullmatch(r"--local[_-]rank=\d+", argv[0]))
    rank, words = argv[:has_rank], argv[has_rank:]
    if len(words) < 2 or words[0] != "run" or words[1].startswith("-"):
        return None
    return [words[1], *rank, *words[2:]]


def run(argv: list[str]) -> int:
    """Whatever the script raises, SystemExit too, is left to the interpreter."""
    path = os.path.join(os.getcwd(), argv[0])
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"error: the script {argv[0]} cannot be read ({error.strerror}): name a Python file", file=sys.stderr)
        return 2

    # runpy would take the script's module away at its end, while its threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins, __annotations__={})
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    _install_with_deepspeed()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        # The interpreter then reports the script's frames alone, through whichever hook the script has left.
        report, frames = sys.excepthook, error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(frames), frames)
        raise
    return 0


def _install_with_deepspeed() -> None:
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    watcher.install_if_imported()


class _ImportWatcher:
    """Installs ds_ops as the import of deepspeed ends, or that of a module of ours which brought it in."""

    def __init__(self) -> None:
        self._unfinished = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "deepspeed" and not name.startswith("ds_ops."):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def install_if_imported(self) -> None:
        if not self._unfinished and "deepspeed" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            from ds_ops.inject import install

            install(ops=True)

    def _execute(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._unfinished += 1
        try:
            exec_module(module)
        finally:
            self._unfinished -= 1
        self.install_if_imported()
