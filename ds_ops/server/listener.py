"""The socket that a server listens on, and what it tells the user about it."""

import ipaddress
import json
import shlex
import socket

from ds_ops.server.options import KEY_VARIABLE, Options

_SEND_BUFFER_BYTES = 2**17  # the default grows to megabytes, which would hide a client that has stopped reading


def bind(host: str, port: int, client_timeout: float) -> socket.socket:
    """It does not listen yet, so that a probe is refused while the model loads. Connections inherit its options."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # ends a connection whose last bytes are never taken
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(2000 * client_timeout + 1, 2**30)))
    return listener


def listen(listener: socket.socket) -> None:
    """Two servers can bind one port while both load. The slower learns of that here."""
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: Exception) -> ValueError:
    return ValueError(f"cannot listen on {host!r}, port {port} ({error}): give another --host or --port")


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def curl_line(listener: socket.socket, options: Options, has_chat: bool) -> str:
    """It names the key's variable, since a log should not hold the key."""
    if has_chat:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    else:
        path, body = "completions", {"prompt": "The sky is blue because"}  # type: ignore[dict-item]
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if options.api_key else ""
    data = shlex.quote(json.dumps({"model": options.name, **body, "max_tokens": 32}))
    return f"curl {shlex.quote(f'{url(listener)}/v1/{path}')} -H 'Content-Type: application/json'{key} -d {data}"
