"""`capture` and `no_capture`, and their hooks in the HTTP libraries."""

import functools
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tokentape.client.capturing.tap import Scope, Tap, current, entered, sending, start_tap
from tokentape.client.trajectory import Trajectory

logger = logging.getLogger(__name__)

_installing = threading.Lock()


@contextmanager
def capture(trajectory: Trajectory | None = None) -> Iterator[Trajectory]:
    """Record the model calls of this task, and of the tasks it starts, into a trajectory.

    Requests and responses pass unchanged. The innermost scope takes a call.
    """
    _install_hooks()
    scope = Scope(Trajectory() if trajectory is None else trajectory)
    try:
        with entered(scope):
            yield scope.trajectory
    finally:
        scope.is_over = True
        for tap in list(scope.open_taps):
            tap.record_so_far()


def no_capture() -> AbstractContextManager[None]:
    """Keep the calls inside, such as a judge's, from every enclosing `capture`."""
    return entered(None)


def _install_hooks() -> None:
    """A library that is broken, or unlike any known release, must not stop the others."""
    with _installing:
        for name, hook in list(_uninstalled.items()):
            try:
                if not find_spec(name):
                    continue
                hook(import_module(name))
            except Exception as error:
                logger.warning("Calls through %s cannot be captured: %r", name, error)
            del _uninstalled[name]


def _encoding(request: Any) -> str:
    return str(request.headers.get("content-encoding", ""))


class _TappedStream:
    """An httpx response's stream, which shows the tap each chunk on its way to the caller."""

    def __init__(self, stream: Any, tap: Tap) -> None:
        self._stream, self._tap = stream, tap

    def __iter__(self) -> Iterator[bytes]:
        with self._tap.watching():
            for chunk in self._stream:
                self._tap.feed(chunk, is_decoded=False)
                yield chunk
        self._tap.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._tap.watching():
            async for chunk in self._stream:
                self._tap.feed(chunk, is_decoded=False)
                yield chunk
        self._tap.end()

    def close(self) -> None:
        self._tap.close()
        self._stream.close()

    async def aclose(self) -> None:
        self._tap.close()
        await self._stream.aclose()


def _hook_httpx(httpx: Any) -> None:
    """It fits httpx2 as well, which has the same shape."""
    send, send_async = httpx.Client.send, httpx.AsyncClient.send
    tapped_sync = type("TappedStream", (_TappedStream, httpx.SyncByteStream), {})
    tapped_async = type("TappedAsyncStream", (_TappedStream, httpx.AsyncByteStream), {})

    @functools.wraps(send)
    def tapped_send(client: Any, request: Any, **options: Any) -> Any:
        if not (tap := _start_httpx(request)):
            return send(client, request, **options)
        with sending(tap):
            response = send(client, request, **options)
        tap.attempt(lambda: _follow_httpx(response, tap, tapped_sync))
        return response

    @functools.wraps(send_async)
    async def tapped_send_async(client: Any, request: Any, **options: Any) -> Any:
        if not (tap := _start_httpx(request)):
            return await send_async(client, request, **options)
        with sending(tap):
            response = await send_async(client, request, **options)
        tap.attempt(lambda: _follow_httpx(response, tap, tapped_async))
        return response

    httpx.Client.send, httpx.AsyncClient.send = tapped_send, tapped_send_async


def _start_httpx(request: Any) -> Tap | None:
    return start_tap(
        request.method,
        lambda: request.url,
        lambda: (vars(request).get("_content"), _encoding(request)),
    )


def _follow_httpx(response: Any, tap: Tap, tapped: type) -> None:
    tap.begin(response.status_code, response.headers)
    if response.is_stream_consumed:
        tap.feed(vars(response).get("_content", b""), is_decoded=True)
        tap.end()
    else:
        response.stream = tapped(response.stream, tap)


def _hook_requests(requests: Any) -> None:
    """A stream is tapped at urllib3, where every way to read it meets."""
    send = requests.Session.send

    @functools.wraps(send)
    def tapped_send(session: Any, request: Any, **options: Any) -> Any:
        tap = start_tap(
            request.method, lambda: request.url, lambda: (request.body, _encoding(request))
        )
        if not tap:
            return send(session, request, **options)
        with sending(tap):
            response = send(session, request, **options)
        tap.attempt(lambda: _follow_requests(response, tap))
        return response

    requests.Session.send = tapped_send


def _follow_requests(response: Any, tap: Tap) -> None:
    tap.begin(response.status_code, response.headers)
    if response._content is False and hasattr(response.raw, "read_chunked"):
        _follow_urllib3(response, tap)
    else:
        tap.feed(response._content or b"", is_decoded=True)
        tap.end()


def _follow_urllib3(response: Any, tap: Tap) -> None:
    """Replace methods of this one response. Its other readers are built on these."""
    raw = response.raw
    read_chunked, close = raw.read_chunked, response.close

    def seen(data: bytes | None, decodes: bool | None) -> None:
        tap.feed(data or b"", is_decoded=raw.decode_content if decodes is None else decodes)
        # The socket may be done while decoded bytes still wait for the caller.
        if raw.isclosed() and not len(getattr(raw, "_decoded_buffer", b"")):
            tap.end()

    def tapped(read: Callable[..., bytes]) -> Callable[..., bytes]:
        def tapped_read(*arguments: Any, **options: Any) -> bytes:
            with tap.watching():
                data = read(*arguments, **options)
            tap.attempt(lambda: seen(data, _decodes(*arguments, **options)))
            return data

        return tapped_read

    def tapped_chunks(*arguments: Any, **options: Any) -> Iterator[bytes]:
        with tap.watching():
            for chunk in read_chunked(*arguments, **options):
                tap.feed(chunk, is_decoded=bool(_decodes(*arguments, **options)))
                yield chunk
        tap.end()

    def tapped_close() -> None:
        tap.close()
        close()

    for name in ("read", "read1"):
        if hasattr(raw, name):
            setattr(raw, name, tapped(getattr(raw, name)))
    raw.read_chunked, response.close = tapped_chunks, tapped_close


def _decodes(
    amt: Any = None, decode_content: bool | None = None, *_: Any, **__: Any
) -> bool | None:
    """Pick one argument out of those of any urllib3 reader."""
    return decode_content


_AWAITED_READS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")


class _TappedReader:
    """Stands in for an aiohttp response's `content`, and shows the tap what the caller reads."""

    def __init__(self, reader: Any, tap: Tap, *, is_decoded: bool) -> None:
        self._reader, self._tap, self._is_decoded = reader, tap, is_decoded

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # aiohttp checks the class of a reader that is passed on.
        return type(self._reader)

    def __getattr__(self, name: str) -> Any:
        if name in _ITERATORS:
            return functools.partial(getattr(type(self._reader), name), self)
        found = getattr(self._reader, name)
        return functools.partial(self._read, found) if name in _AWAITED_READS else found

    def __aiter__(self) -> Any:
        return type(self._reader).__aiter__(self)

    def read_nowait(self, n: int = -1) -> Any:
        with self._tap.watching():
            return self._seen(self._reader.read_nowait(n))

    def set_exception(self, *arguments: Any, **options: Any) -> None:
        """A response that is closed or released tells its reader in this way."""
        self._tap.close()
        self._reader.set_exception(*arguments, **options)

    async def _read(self, read: Any, *arguments: Any, **options: Any) -> Any:
        with self._tap.watching():
            return self._seen(await read(*arguments, **options))

    def _seen(self, result: Any) -> Any:
        data = result[0] if isinstance(result, tuple) else result
        self._tap.feed(data, is_decoded=self._is_decoded)
        if self._reader.at_eof():
            self._tap.end()
        return result


def _hook_aiohttp(aiohttp: Any) -> None:
    """Add a client middleware to each request in a scope. Before 3.12, wrap the request whole."""
    request = aiohttp.ClientSession._request

    def unwrapped(body: Any) -> object:
        return body._value if isinstance(body, aiohttp.BytesPayload) else body

    async def middleware(session: Any, decodes: bool | None, sent: Any, handler: Any) -> Any:
        def body() -> tuple[object, str]:
            # With `compress=`, the body is compressed only as it is written.
            return unwrapped(sent.body), "" if sent.compress else _encoding(sent)

        if not (tap := start_tap(sent.method, lambda: sent.url, body)):
            return await handler(sent)
        with sending(tap):
            response = await handler(sent)
        tap.attempt(lambda: _follow_aiohttp(response, tap, session, decodes))
        return response

    async def whole(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        def body() -> tuple[object, str]:
            encoding = session._prepare_headers(options.get("headers")).get("content-encoding", "")
            if options.get("json") is not None:
                return session.json_serialize(options["json"]), encoding
            data = options.get("data")
            is_form = isinstance(data, dict | list | tuple | aiohttp.FormData)
            return b"" if data is None or is_form else unwrapped(data), encoding

        if not (tap := start_tap(method.upper(), lambda: session._build_url(str_or_url), body)):
            return await request(session, method, str_or_url, **options)
        with sending(tap):
            try:
                response = await request(session, method, str_or_url, **options)
            except aiohttp.ClientResponseError as error:
                if error.status >= 400:  # With `raise_for_status`, only this has the status.
                    tap.begin(error.status, {})
                raise
        tap.attempt(lambda: _follow_aiohttp(response, tap, session, options.get("auto_decompress")))
        return response

    @functools.wraps(request)
    async def tapped_request(session: Any, *arguments: Any, **options: Any) -> Any:
        if current.get() is None:
            return await request(session, *arguments, **options)
        if not hasattr(session, "_middlewares"):
            return await whole(session, *arguments, **options)
        theirs = options.get("middlewares")
        ours = functools.partial(middleware, session, options.get("auto_decompress"))
        options["middlewares"] = (*(session._middlewares if theirs is None else theirs), ours)
        return await request(session, *arguments, **options)

    aiohttp.ClientSession._request = tapped_request


def _follow_aiohttp(response: Any, tap: Tap, session: Any, decodes: bool | None) -> None:
    is_decoded = session.auto_decompress if decodes is None else decodes
    tap.begin(response.status, response.headers)
    if response._body is None:
        response.content = _TappedReader(response.content, tap, is_decoded=is_decoded)
    else:  # A callback, such as a tracer's, has read it already.
        tap.feed(response._body, is_decoded=is_decoded)
        tap.end()


_uninstalled = {
    "httpx": _hook_httpx,
    "httpx2": _hook_httpx,
    "aiohttp": _hook_aiohttp,
    "requests": _hook_requests,
}
