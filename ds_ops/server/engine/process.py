"""Starts and ends the engine's process."""

import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from typing import Self

from ds_ops.server.engine import messages
from ds_ops.server.options import Options

_STDERR = 2
_SECONDS_TO_END = 4


class EngineProcess:
    def __init__(self, options: Options) -> None:
        """Returns at once, so that the caller's imports run beside the engine's."""
        self.connection, theirs = socket.socketpair()
        self._is_ready = False
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # DeepSpeed logs to stdout
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the server, which lets the requests finish
            )
        self.connection.sendall(messages.packed(replace(options, api_key=None)))

    def ready(self) -> messages.Ready:
        """Waits until the model is loaded. Raises ValueError with the cause, if it cannot be."""
        try:
            message = messages.receive(self.connection)
        except EOFError:
            status = self._process.wait()
            cause = f"was killed ({signal.strsignal(-status)}): check the free memory" if status < 0 else "has failed"
            raise ValueError(f"while the model was loading, the engine's process {cause}") from None
        if isinstance(message, messages.Stopped):
            raise ValueError(message.cause)
        self._is_ready = True
        return message

    def close(self) -> None:
        """An engine that serves ends by itself when the link does, and takes the other ranks with it."""
        self.connection.close()
        try:
            self._process.wait(_SECONDS_TO_END if self._is_ready else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
