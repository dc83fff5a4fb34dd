"""What a real server makes of HTTP itself."""

import json
import socket
from contextlib import closing

import pytest

from ds_ops.server import limits
from tests.server.servers import PATIENCE
from tests.server.test_refusals import COMPLETE, error_of

UPGRADE = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA"}


def reply_to(server, data):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(data)
        head, _, body = connection.recv(4096).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_that_offers_http_2_keeps_its_body_and_its_connection(server, padding, is_chunked):
    body = b'{"prompt": [5, 6, 7], "max_tokens": 1}' + b" " * padding
    with closing(server.send("/health", **UPGRADE)) as connection:
        assert json.load(connection.getresponse()) == {"status": "ok"}
        for _ in range(2):
            connection.request("POST", COMPLETE, iter([body]) if is_chunked else body, server.headers | UPGRADE)
            assert json.load(connection.getresponse())["usage"]["prompt_tokens"] == 3


def test_the_limit_on_headers_is_for_each_request(server):
    padding = "a" * (limits.HEADER_BYTES - 1000)
    with closing(server.send("/health", Padding=padding)) as connection:
        assert json.load(connection.getresponse()) == {"status": "ok"}
        connection.request("GET", "/health", headers={"Padding": padding})
        assert connection.getresponse().status == 200


@pytest.mark.parametrize(
    ("start", "end"),
    [(b"GET /", b""), (b"GET / HTTP/1.1\r\nPadding: ", b""), (b"GET /health HTTP/1.1\r\nP: ", b"\r\n\r\n")],
)
def test_a_long_url_or_header_is_refused_without_waiting_for_its_end(server, start, end):
    data = start + b"a" * limits.HEADER_BYTES + end
    assert "65536 bytes" in error_of(reply_to(server, data), 431)["message"]


@pytest.mark.parametrize("data", [b"\x16\x03\x01", b"CONNECT / HTTP/1.1\r\n\r\n"])
def test_what_is_no_request_gets_openais_shape(server, data):
    assert "not valid HTTP" in error_of(reply_to(server, data))["message"]
