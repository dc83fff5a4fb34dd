"""The commands of `python -m ds_ops`. Each is a module or a package with `ABOUT`, `add_arguments` and `run`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from ds_ops import _is_console_script, jit
from ds_ops.commands import batch, build, generate, quantize, report, run_script, serve, train_drafter

_COMMANDS: dict[str, ModuleType] = {
    "report": report,
    "build": build,
    "generate": generate,
    "batch": batch,
    "serve": serve,
    "quantize": quantize,
    "run": run_script,
    "train-drafter": train_drafter,
}


def parser() -> argparse.ArgumentParser:
    name = "ds-ops" if _is_console_script() else "python -m ds_ops"
    whole = argparse.ArgumentParser(prog=name, description="CUDA kernels for DeepSpeed inference.")
    whole.add_argument("--version", action="version", version=report.release("ds_ops"))
    whole.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher puts it before the command
    commands = whole.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.ABOUT, description=command.ABOUT))
    return whole


def run(argv: Sequence[str] | None) -> int:
    """A user's mistake ends in a line that names it, and in no traceback."""
    arguments = parser().parse_args(argv)
    command = _COMMANDS[arguments.command]
    try:
        if command is not report:
            jit.backend()  # a misspelt one is refused before a model is fetched
        status: int = command.run(arguments)
        sys.stdout.flush()  # while a closed pipe can still be caught
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE
    except (jit.Unavailable, ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status
