"""HTTP/1.1 connections to one upstream. httptools parses, as it does on the agents' side.

A general client costs as much for each chunk of a stream as all our own work on it, and the relay
needs little of one: no redirects or cookies, and no limit on connections.
"""

import asyncio
import functools
import ssl
import time
from typing import Any, Self
from urllib.parse import urlsplit

import httptools

from tokentape.protocols.compression import ZLIB_ENCODINGS, Decode, decoder
from tokentape.proxy.asgi import Headers

_CONNECT_SECONDS = 10
# Both engines close an idle connection after 5 s, and reusing it just then wastes a try.
_IDLE_SECONDS = 3
_UNREAD_BYTES = 1 << 18
_PEEK_BYTES = 4096


class UpstreamError(Exception):
    """The connection failed. The message holds nothing of the request."""


class Response:
    """A response whose body may still be arriving. Closing it early hangs up on the server."""

    def __init__(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers

    @property
    def ok(self) -> bool:
        return self.status < 400

    @property
    def is_event_stream(self) -> bool:
        return self._header(b"content-type").startswith(b"text/event-stream")

    async def read_some(self) -> bytes:
        """Return what has arrived of the body, and nothing only at its end."""
        raise NotImplementedError

    async def peek_line(self) -> bytes:
        """Return the body's first line, or the start of a long one, and leave it unread."""
        raise NotImplementedError

    async def read(self) -> bytes:
        parts = []
        while data := await self.read_some():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _header(self, name: bytes) -> bytes:
        for key, value in self.headers:
            if key == name:
                return value.strip().lower()
        return b""


class _Received(Response):
    def __init__(self, connection: "_Connection") -> None:
        super().__init__(0, [])
        self.is_whole = False
        self.parser = httptools.HttpResponseParser(self)
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._error: str | None = None
        self._decode: Decode | None = None
        self._ends_with_connection = False
        self._may_reuse = False

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._next_change()

    async def read_some(self) -> bytes:
        while not (self._unread or self.is_whole):
            await self._next_change()
        data = b"".join(self._unread)
        self._unread, self._unread_size = [], 0
        if len(data) > _UNREAD_BYTES and not self.is_whole:
            self._connection.transport.resume_reading()
        return data

    async def peek_line(self) -> bytes:
        while True:
            start = b"".join(self._unread)[:_PEEK_BYTES]
            is_all = self.is_whole or self._error or len(start) == _PEEK_BYTES
            if is_all or b"\n" in start or b"\r" in start:
                return start.splitlines()[0] if start else b""
            await self._next_change()

    def close(self) -> None:
        if self._connection.response is self:
            self._connection.release(reuse=self._may_reuse)
            del self.parser  # It refers back to us.

    def end(self, error: str | None = None) -> None:
        """Take note that nothing more will arrive."""
        self._may_reuse = False
        if error is None and self._error is None and self._ends_with_connection:
            self.is_whole = True
        self._error = self._error or error or "it closed the connection"
        self._wake()

    # The parser calls the methods below.

    def on_message_begin(self) -> None:
        if self.status:
            raise UpstreamError("it sent two responses")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) < 200:
            return
        if encoding := self._header(b"content-encoding").decode("latin-1").removeprefix("identity"):
            if encoding not in ZLIB_ENCODINGS:
                raise UpstreamError("it compressed its answer in an unknown way, unasked")
            self._decode = decoder(encoding)
        self._ends_with_connection = not (
            self._header(b"content-length") or b"chunked" in self._header(b"transfer-encoding")
        )
        self.status = status
        self._wake()

    def on_body(self, data: bytes) -> None:
        if not (data := self._decode(data) if self._decode else data):
            return
        self._unread.append(data)
        self._unread_size += len(data)
        if self._unread_size > _UNREAD_BYTES:
            self._connection.hold_back()
        self._wake()

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole, self._may_reuse = True, self.parser.should_keep_alive()
            self._wake()

    def _next_change(self) -> asyncio.Future[None]:
        if self._error:
            raise UpstreamError(self._error)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, idle: dict["_Connection", float]) -> None:
        self.response: _Received | None = None
        self._idle = idle

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.response is None:
            self.transport.abort()
            return
        try:
            self.response.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.response.end(f"its answer is not valid HTTP ({error.__context__ or error})")
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        if self.response:
            self.response.end(_described(error) if error else None)

    async def send(self, head: bytes, body: bytes) -> Response:
        response = self.response = _Received(self)
        try:
            if self.transport.is_closing():
                response.end()
            else:
                self.transport.writelines((head, body))
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    def hold_back(self) -> None:
        # A paused TLS transport drops what it has not yet decrypted when the server closes.
        if not self.transport.get_extra_info("sslcontext"):
            self.transport.pause_reading()

    def release(self, *, reuse: bool) -> None:
        self.response = None
        # A server may answer before it has read the whole request.
        if reuse and not (self.transport.is_closing() or self.transport.get_write_buffer_size()):
            self.transport.resume_reading()
            self._idle[self] = time.monotonic()
        else:
            self.transport.abort()


class Connections:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._is_secure = parts.scheme == "https"
        self._address = (parts.hostname or "", parts.port or (443 if self._is_secure else 80))
        self._host = parts.netloc.rpartition("@")[2].encode()
        self._idle: dict[_Connection, float] = {}

    async def request(self, method: str, target: bytes, headers: Headers, body: bytes) -> Response:
        """Return the response once its headers are in, or raise UpstreamError."""
        lines = [b"%b %b HTTP/1.1" % (method.encode(), target), b"host: " + self._host]
        lines += [b"%b: %b" % header for header in headers]
        if body or method != "GET":
            lines.append(b"content-length: %d" % len(body))
        head = b"\r\n".join([*lines, b"\r\n"])
        if head.count(b"\r") + head.count(b"\n") != 2 * len(lines) + 2:
            raise UpstreamError("a header for it holds a line break")
        if connection := self._take_idle():
            began = time.monotonic()
            try:
                return await connection.send(head, body)
            except UpstreamError:
                # The server may have closed it just as we wrote. Word of that comes at once.
                if time.monotonic() - began > _CONNECT_SECONDS:
                    raise
        return await (await self._connect()).send(head, body)

    def close_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].transport.abort()

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection, since = self._idle.popitem()
            if time.monotonic() - since < _IDLE_SECONDS and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> _Connection:
        protocol = functools.partial(_Connection, self._idle)
        context = _tls_context() if self._is_secure else None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(protocol, *self._address, ssl=context))[1]
        except (OSError, UnicodeError) as error:  # The latter for a host name that is none.
            raise UpstreamError(f"cannot connect: {_described(error)}") from error


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _described(error: Exception) -> str:
    return str(error) or type(error).__name__
