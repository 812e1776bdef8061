"""The hook in httpx, and in httpx2, which has the same shape."""

import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from tokentape.client.capturing.scope import sending, start_tap
from tokentape.client.capturing.tap import Tap


class _Tapped:
    """A response's stream, which shows the tap each chunk on its way to the caller."""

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


def install(httpx: Any) -> None:
    send, send_async = httpx.Client.send, httpx.AsyncClient.send
    tapped_sync = type("TappedStream", (_Tapped, httpx.SyncByteStream), {})
    tapped_async = type("TappedAsyncStream", (_Tapped, httpx.AsyncByteStream), {})

    @functools.wraps(send)
    def tapped_send(client: Any, request: Any, **options: Any) -> Any:
        if not (tap := _start(request)):
            return send(client, request, **options)
        with sending(tap):
            return _follow(send(client, request, **options), tap, tapped_sync)

    @functools.wraps(send_async)
    async def tapped_send_async(client: Any, request: Any, **options: Any) -> Any:
        if not (tap := _start(request)):
            return await send_async(client, request, **options)
        with sending(tap):
            return _follow(await send_async(client, request, **options), tap, tapped_async)

    httpx.Client.send, httpx.AsyncClient.send = tapped_send, tapped_send_async


def _start(request: Any) -> Tap | None:
    encoding = request.headers.get("content-encoding", "")
    return start_tap(request.method, request.url, encoding, lambda: vars(request).get("_content"))


def _follow(response: Any, tap: Tap, tapped: type) -> Any:
    tap.begin(response.status_code, response.headers)
    if response.is_stream_consumed:
        tap.feed(vars(response).get("_content", b""), is_decoded=True)
        tap.end()
    else:
        response.stream = tapped(response.stream, tap)
    return response
