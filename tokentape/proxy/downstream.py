"""The agent's side of a stream: writing to it, keeping it alive, and giving up on it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tokentape.protocols import sse
from tokentape.proxy import asgi
from tokentape.proxy.asgi import Headers

KEEP_ALIVE_SECONDS = 10.0
STALL_SECONDS = 120.0
"""How long an agent may leave a stream unread. It would hold an engine and a pause for ever."""

_UVICORNS_OWN = {"flow", "transport", "disconnected", "chunked_encoding"}
_STREAM_HEADERS = [(b"content-type", sse.MEDIA_TYPE + b"; charset=utf-8")]


class Downstream:
    def __init__(self, send: Send, trajectory_id: str) -> None:
        self.has_started = False
        self._send = send
        self._trajectory_id = quote(trajectory_id, safe=":@+,=").encode()
        self._is_writing = False
        self._has_written = False

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        await asgi.respond(self._send, status, self._with_own(headers), body)

    async def start(self, status: int = 200, headers: Headers = _STREAM_HEADERS) -> None:
        if not self.has_started:
            self.has_started = True
            await asgi.start(self._send, status, self._with_own(headers))

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._is_writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._is_writing, self._has_written = False, True

    def short_cut(self, convert: Callable[[bytes], bytes | None]) -> Callable[[bytes], bool] | None:
        """Return a function that converts and writes data at once, or says that it cannot.

        Waking a task to `write` costs as much as all other work on an event. ASGI has no other
        way, so this goes past it, if uvicorn is the server.
        """
        cycle: Any = getattr(self._send, "__self__", None)
        if not (isinstance(cycle, RequestResponseCycle) and vars(cycle).keys() >= _UVICORNS_OWN):
            return None
        flow, write = cycle.flow, cycle.transport.write

        def take(data: bytes) -> bool:
            if flow.write_paused or cycle.disconnected or (ready := convert(data)) is None:
                return False
            if ready:
                write(b"%x\r\n%b\r\n" % (len(ready), ready))
                self._has_written = True
            return True

        return take if cycle.chunked_encoding else None

    async def watch(self, keep_alive: Callable[[], bytes]) -> None:
        """Fill each silence with `keep_alive`. Return once the agent has stopped reading."""
        moved_at = time.monotonic()
        while not self._is_writing or time.monotonic() - moved_at < STALL_SECONDS:
            self._has_written = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._has_written or not self._is_writing:
                moved_at = time.monotonic()
            if not (self._has_written or self._is_writing) and (events := keep_alive()):
                try:
                    async with asyncio.timeout(STALL_SECONDS):
                        await self.start()
                        await self.write(events)
                except TimeoutError:
                    return

    def _with_own(self, headers: Headers) -> Headers:
        others = [header for header in headers if header[0] != b"x-trajectory-id"]
        return [*others, (b"x-trajectory-id", self._trajectory_id)]
