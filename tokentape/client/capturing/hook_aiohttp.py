"""The hook in aiohttp: a client middleware, added to each request that is made inside a scope."""

import functools
from typing import Any

from tokentape.client.capturing.scope import current, sending, start_tap
from tokentape.client.capturing.tap import Tap

_AWAITED_READS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")


class _TappedReader:
    """Stands in for a response's `content`, and shows the tap what the caller reads."""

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

    def set_exception(self, *arguments: Any) -> None:
        """A response that is closed or released tells its reader in this way."""
        self._tap.close()
        self._reader.set_exception(*arguments)

    async def _read(self, read: Any, *arguments: Any, **options: Any) -> Any:
        with self._tap.watching():
            return self._seen(await read(*arguments, **options))

    def _seen(self, result: Any) -> Any:
        data = result[0] if isinstance(result, tuple) else result
        self._tap.feed(data, is_decoded=self._is_decoded)
        if self._reader.at_eof():
            self._tap.end()
        return result


def install(aiohttp: Any) -> None:
    request = aiohttp.ClientSession._request

    async def middleware(sent: Any, handler: Any, *, is_decoded: bool) -> Any:
        def body() -> object:
            if isinstance(sent.body, aiohttp.BytesPayload):
                return sent.body.decode("latin-1").encode("latin-1")
            return sent.body

        # With `compress=`, the body is compressed only as it is written.
        encoding = "" if sent.compress else sent.headers.get("content-encoding", "")
        if not (tap := start_tap(sent.method, sent.url, encoding, body)):
            return await handler(sent)
        with sending(tap):
            response = await handler(sent)
        tap.begin(response.status, response.headers)
        response.content = _TappedReader(response.content, tap, is_decoded=is_decoded)
        return response

    @functools.wraps(request)
    async def tapped_request(session: Any, *arguments: Any, **options: Any) -> Any:
        if current.get() is not None:
            theirs, decodes = options.get("middlewares"), options.get("auto_decompress")
            is_decoded = session.auto_decompress if decodes is None else decodes
            ours = functools.partial(middleware, is_decoded=is_decoded)
            options["middlewares"] = (*(session._middlewares if theirs is None else theirs), ours)
        return await request(session, *arguments, **options)

    aiohttp.ClientSession._request = tapped_request
