"""The engine's process. Its argument is the descriptor of its end of the link."""

import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from ds_ops import jit
from ds_ops.server.engine import messages

_SECONDS_TO_END = 5  # by itself, which lets the other ranks end too


def main(connection: socket.socket) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the other process decides when the requests have had their time
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ds_ops").setLevel(logging.INFO)
    is_serving = threading.Event()
    threading.Thread(target=_never_outlive, args=(connection, is_serving), daemon=True).start()
    try:
        options = messages.receive(connection)
        from ds_ops.server.engine import ranks

        ranks.lead(options, connection, is_serving)
    except EOFError:
        return 1
    except (jit.Unavailable, ValueError, OSError) as error:
        with suppress(ConnectionError):
            connection.sendall(messages.packed(messages.Stopped(str(error))))
        return 1
    return 0


def _never_outlive(connection: socket.socket, is_serving: threading.Event) -> None:
    """Frees the GPU even if the other process is killed while this one loads, or hangs."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    poll.poll()
    if is_serving.is_set():
        time.sleep(_SECONDS_TO_END)
    os._exit(1)


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # a compiler that held it would hide this process' end
    sys.exit(main(socket.socket(fileno=descriptor)))
