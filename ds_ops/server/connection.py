"""uvicorn's HTTP on httptools, with two things that only its slower parser, h11, has.

httptools takes headers of any size. It also drops the body of a request that offers an upgrade, as Java's HttpClient
and `curl --http2` do.
"""

import httptools
from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ds_ops.server import limits
from ds_ops.server.errors import ApiError


class Connection(HttpToolsProtocol):
    _held_bytes = 0  # that the parser has taken without passing anything on

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            if self._held_bytes <= limits.HEADER_BYTES:
                self._refuse(ApiError("the request is not valid HTTP/1.1: send that, without TLS"))
        if self._held_bytes > limits.HEADER_BYTES:
            message = f"the URL and the headers have more than {limits.HEADER_BYTES} bytes: send less"
            self._refuse(ApiError(message, status=431))

    def on_headers_complete(self) -> None:
        self._held_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._held_bytes > limits.HEADER_BYTES or self.parser.get_method() == b"CONNECT":
            raise ValueError  # which stops the parser
        self._held_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again: a request that has offered an upgrade, without that offer."""
        self._held_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([first, *headers, b"", data[upgrade.args[0] :]])
        return b""

    def _refuse(self, error: ApiError) -> None:
        body = to_json({"error": error.fields()})
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[error.status] + headers + body)
        self.transport.close()
