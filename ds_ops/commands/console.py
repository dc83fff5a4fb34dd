"""What the commands tell the user beside their results. It goes to stderr, so that stdout can be piped."""

import signal
import sys
from contextlib import AbstractContextManager, redirect_stdout


def say(text: str) -> None:
    print(text, file=sys.stderr)


def importing_deepspeed() -> AbstractContextManager[object]:
    """For imports that bring it in. DeepSpeed logs to the stdout that it is imported with, so it gets stderr."""
    return redirect_stdout(sys.stderr)


def report_interruption(stopped: KeyboardInterrupt) -> int:
    """For a command that can resume. Returns its exit status."""
    say("Interrupted. The same command goes on from here.")
    return 128 + getattr(stopped, "number", signal.SIGINT)  # a `Stopped` may stand for SIGTERM
