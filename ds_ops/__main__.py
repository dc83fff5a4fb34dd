"""The process of `python -m ds_ops` and of `ds-ops`. Its commands are in `ds_ops.commands`."""

import logging
import signal
import sys
from collections.abc import Sequence

from ds_ops import script


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    from ds_ops import commands  # not before Ctrl-C is seen to: this imports torch, which takes seconds

    return commands.run(argv)


def start() -> int:
    """`main` for a process of its own."""
    # A script gets the process as Python made it: its signals and its logging untouched, and torch not yet imported.
    if script_argv := script.arguments_of(sys.argv[1:]):
        return script.run(script_argv)
    # Ctrl-C ends it at once, with no traceback. The cache survives that, and train-drafter has a handler of its own.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ds_ops").setLevel(logging.INFO)  # a build names each kernel that it compiles
    return main()


if __name__ == "__main__":
    sys.exit(start())
