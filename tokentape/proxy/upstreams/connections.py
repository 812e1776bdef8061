"""HTTP/1.1 connections to one upstream. httptools parses, as it does on the agents' side.

A general client costs as much for each chunk of a stream as all our own work on it, and the relay
needs little of one: no redirects or cookies, and no limit on connections.

Only a GET is ever sent twice, unless TCP shows that the server cannot have read the first.
"""

import asyncio
import base64
import fcntl
import functools
import socket
import ssl
import termios
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

import httptools

from tokentape.model.names import host_and_port
from tokentape.protocols import sse
from tokentape.protocols.compression import ZLIB_ENCODINGS, Decode, decoder
from tokentape.proxy.asgi import Headers

_CONNECT_SECONDS = 10
# Both engines close an idle connection after 5 s, and reusing it just then can cost a call.
_IDLE_SECONDS = 3
_UNREAD_BYTES = 1 << 18
_PEEK_BYTES = 4096
# Queueing, prefill and a reply that is not streamed all come before the body's first byte.
_SHARE_OF_TIMEOUT_IN_BODY = 0.25
# A machine that is gone is noticed after a minute. macOS has another name for the first.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPALIVE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


class UpstreamError(Exception):
    """The connection failed. The message holds nothing of the request."""


class NotSentError(UpstreamError):
    """The server cannot have read the whole request, so it is safe to send it again."""


class SilenceError(UpstreamError):
    """The server kept the connection open, and sent nothing for too long."""


class Response:
    """A response whose body may still be arriving. Closing it early hangs up on the server."""

    def __init__(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers

    @property
    def ok(self) -> bool:
        return self.status < 400

    @property
    def is_event_stream(self) -> bool:
        return self._header(b"content-type").startswith(sse.MEDIA_TYPE)

    async def read_some(self) -> bytes:
        """Return what has arrived of the body, and nothing only at its end."""
        raise NotImplementedError

    def divert(self, take: Callable[[bytes], bool] | None) -> None:
        """While `read_some` waits, offer what arrives to `take`. What it takes wakes no task."""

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
        self.is_whole = self.has_body_begun = False
        self._arrived: list[bytes] = []
        self.on_body = self._arrived.append
        self._parser = httptools.HttpResponseParser(self)
        self._take: Callable[[bytes], bool] | None = None
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._error: tuple[type[UpstreamError], str] | None = None
        self._decode: Decode | None = None
        self._ends_with_connection = False
        self._reusable_since: float | None = None

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._next_change()

    async def read_some(self) -> bytes:
        while not (self._unread or self.is_whole):
            await self._next_change()
        data = b"".join(self._unread)
        self._unread, self._unread_size = [], 0
        if len(data) > _UNREAD_BYTES and not self.is_whole:
            self._connection.read_on()
        return data

    def divert(self, take: Callable[[bytes], bool] | None) -> None:
        self._take = take

    async def peek_line(self) -> bytes:
        while True:
            start = b"".join(self._unread)[:_PEEK_BYTES]
            is_all = self.is_whole or self._error or len(start) == _PEEK_BYTES
            if is_all or b"\n" in start or b"\r" in start:
                return start.splitlines()[0] if start else b""
            await self._next_change()

    def close(self) -> None:
        if self._connection.response is self:
            self._connection.release(self._reusable_since)
            self._take = None
            del self._parser  # It refers back to us.

    def receive(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._refuse(error.__context__ or error)
        data = b"".join(self._arrived)
        self._arrived.clear()
        if data and self._decode:
            try:
                data = self._decode(data)
            except zlib.error as error:
                data, self.is_whole = b"", False
                self._refuse(error)
        if not data:
            return
        self.has_body_begun = True
        if self._take and self._waiter and not self._waiter.done() and self._take(data):
            return
        self._unread.append(data)
        self._unread_size += len(data)
        if self._unread_size > _UNREAD_BYTES and not self.is_whole:
            self._connection.hold_back()
        self._wake()

    def _refuse(self, cause: BaseException) -> None:
        self.end(f"its answer is not valid HTTP ({cause})")
        self._connection.transport.abort()

    def end(self, error: str | None = None, kind: type[UpstreamError] = UpstreamError) -> None:
        """Take note that nothing more will arrive."""
        self._reusable_since = None
        if error is None and self._error is None and self._ends_with_connection:
            self.is_whole = True
        self._error = self._error or (kind, error or "it closed the connection")
        self._wake()

    # The parser calls the methods below, and `on_body`.

    def on_message_begin(self) -> None:
        if self.status:
            raise UpstreamError("it sent two responses")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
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

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole = True
            if self._parser.should_keep_alive():
                self._reusable_since = time.monotonic()
            self._wake()

    def _next_change(self) -> asyncio.Future[None]:
        if self._error:
            kind, message = self._error
            raise kind(message)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    tcp: asyncio.Transport
    """Below TLS, if there is any. Otherwise it is `transport`."""

    def __init__(self, opened: set["_Connection"], idle: dict["_Connection", float]) -> None:
        self.response: _Received | None = None
        self._opened, self._idle = opened, idle
        self._silent_seconds = 0.0
        self._is_held_back = self._was_held_back = False

    def connection_made(self, transport: Any) -> None:
        self.transport = self.tcp = transport
        self._socket = transport.get_extra_info("socket")
        with suppress(OSError):  # It may have been reset already.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if option := getattr(socket, name, None):
                    self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def data_received(self, data: bytes) -> None:
        if self.response is None:
            self.transport.abort()
            return
        self._silent_seconds = 0.0
        self.response.receive(data)

    def eof_received(self) -> None:
        self._idle.pop(self, None)
        # The segment that closes a connection acknowledges all that the server had received.
        if self.response and not self.response.status and self._has_unacknowledged_bytes():
            self.response.end(kind=NotSentError)
            self.tcp.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._opened.discard(self)
        self._idle.pop(self, None)
        if self.response:
            is_unsent = isinstance(error, BrokenPipeError) and not self.response.status
            kind = NotSentError if is_unsent else UpstreamError
            self.response.end(_described(error) if error else None, kind)

    async def send(self, head: bytes, body: bytes) -> Response:
        response = self.response = _Received(self)
        self._silent_seconds = 0.0
        try:
            if self.is_closing():
                response.end(kind=NotSentError)
            else:
                self.transport.writelines((head, body))
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    def is_closing(self) -> bool:
        return self.tcp.is_closing() or self.transport.is_closing()

    def hold_back(self) -> None:
        # A paused TLS transport would drop what it has not yet decrypted when the server closes.
        self.tcp.pause_reading()
        self._is_held_back = self._was_held_back = True

    def read_on(self) -> None:
        self.tcp.resume_reading()
        self._is_held_back = False

    def count_silence(self, seconds: float, timeout: float) -> None:
        response = self.response
        if response is None or response.is_whole or self._is_held_back:
            return
        if response.has_body_begun:
            timeout *= _SHARE_OF_TIMEOUT_IN_BODY
        # It may have spoken just before this sweep, so these seconds count only at the next.
        if self._silent_seconds >= timeout:
            response.end(f"it sent nothing for {timeout:g} s (--upstream-timeout)", SilenceError)
            self.transport.abort()
        self._silent_seconds += seconds

    def release(self, idle_since: float | None) -> None:
        self.response = None
        # A server may answer before it has read the whole request. And if we have held it back,
        # we cannot tell since when it has been idle.
        if idle_since is None or self._was_held_back or self.is_closing() or self._buffered():
            self.transport.abort()
        else:
            self._idle[self] = idle_since

    def _buffered(self) -> int:
        return self.tcp.get_write_buffer_size() or self.transport.get_write_buffer_size()

    def _has_unacknowledged_bytes(self) -> bool:
        with suppress(OSError, ValueError):  # Only Linux tells.
            return bool(self._buffered()) or any(
                fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4))
            )
        return False


class Connections:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._is_secure = parts.scheme == "https"
        self._address = (parts.hostname or "", parts.port or (443 if self._is_secure else 80))
        self._host = parts.netloc.rpartition("@")[2].encode()
        self._proxy = getproxies().get("https") if self._is_secure else None
        if self._proxy and proxy_bypass(self._host.decode()):
            self._proxy = None
        self._opened: set[_Connection] = set()
        self._idle: dict[_Connection, float] = {}

    async def request(self, method: str, target: bytes, headers: Headers, body: bytes) -> Response:
        """Return the response once its headers are in, or raise UpstreamError."""
        if body or method != "GET":
            headers = [*headers, (b"content-length", b"%d" % len(body))]
        head = _head(method, target, self._host, headers)
        if connection := self._take_idle():
            try:
                return await connection.send(head, body)
            except UpstreamError as error:
                # The server may have closed it just as we wrote.
                is_harmless = method == "GET" and not isinstance(error, SilenceError)
                if not (is_harmless or isinstance(error, NotSentError)):
                    raise
        return await (await self._connect()).send(head, body)

    def count_silence(self, seconds: float, timeout: float) -> None:
        """Take note that `seconds` have passed, and end the requests that have waited too long."""
        for connection in list(self._opened):
            connection.count_silence(seconds, timeout)

    def close_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].transport.abort()

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection, since = self._idle.popitem()
            if time.monotonic() - since < _IDLE_SECONDS and not connection.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> _Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await (
                    self._tunnel(self._proxy) if self._proxy else self._open(*self._address)
                )
                if self._is_secure:
                    await self._start_tls(connection)
        except (OSError, ValueError, UpstreamError) as error:  # ValueError: it is no address.
            way = " through HTTPS_PROXY" if self._proxy else ""
            raise NotSentError(f"cannot connect{way}: {_described(error)}") from error
        if not connection.is_closing():
            self._opened.add(connection)
        return connection

    async def _open(self, host: str, port: int) -> _Connection:
        protocol = functools.partial(_Connection, self._opened, self._idle)
        return (await asyncio.get_running_loop().create_connection(protocol, host, port))[1]

    async def _tunnel(self, proxy_url: str) -> _Connection:
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.scheme != "http" or not proxy.hostname:
            raise UpstreamError("it must be an http:// address")
        target = host_and_port(*self._address).encode("idna")
        login = [(b"proxy-authorization", basic_login(proxy))] if proxy.username else []
        connection = await self._open(proxy.hostname, proxy.port or 80)
        response = await connection.send(_head("CONNECT", target, target, login), b"")
        if response.status >= 300:
            connection.release(None)
            raise UpstreamError(f"it answered HTTP {response.status}")
        connection.response = None
        return connection

    async def _start_tls(self, connection: _Connection) -> None:
        if connection.is_closing():
            raise UpstreamError("it closed the connection")
        secured = await asyncio.get_running_loop().start_tls(
            connection.tcp, connection, _tls_context(), server_hostname=self._address[0]
        )
        if secured is None:
            raise UpstreamError("it closed the connection")
        connection.transport = secured


def basic_login(url: SplitResult) -> bytes:
    """Return the user and password of a URL as the value of an authorization header."""
    return b"Basic " + base64.b64encode(unquote_to_bytes(f"{url.username}:{url.password or ''}"))


def _head(method: str, target: bytes, host: bytes, headers: Headers) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target), b"host: " + host]
    lines += [b"%b: %b" % header for header in headers]
    head = b"\r\n".join([*lines, b"\r\n"])
    if head.count(b"\r") + head.count(b"\n") != 2 * len(lines) + 2:
        raise NotSentError("a header for it holds a line break")
    return head


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _described(error: Exception) -> str:
    return str(error) or type(error).__name__
