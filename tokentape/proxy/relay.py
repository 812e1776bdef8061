"""The one path of every model call: agent to upstream and back, with the journal before the end."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp
from starlette.types import Send

from tokentape.engines.base import Ask
from tokentape.model import clock, jsonio
from tokentape.proxy import asgi
from tokentape.proxy.asgi import Headers, RefusalError
from tokentape.proxy.call import Call, Outcome
from tokentape.proxy.stream import Stream
from tokentape.proxy.upstream import UPSTREAM_ERRORS, Upstream

logger = logging.getLogger(__name__)

# Engines word a refusal of our switches in many ways, so any refusal of the body is tried again.
_REFUSALS = (400, 422)
HOLD_SECONDS = 5.0
"""How long a finished reply waits for the ids and usage that follow it."""


class Relay:
    """Serves one call. Cancelling `run` means that the agent hung up."""

    def __init__(
        self, call: Call, upstream: Upstream, send: Send, record: Callable[[Call, Outcome], None]
    ) -> None:
        self._call = call
        self._upstream = upstream
        self._send = send
        self._record_call = record
        self._stream: Stream | None = None

    async def run(self, query: bytes, headers: Headers) -> None:
        call = self._call
        try:
            async with await self._open(query, headers) as response:
                call.first_byte_at = clock.now()
                if response.content_type == "text/event-stream" and response.ok:
                    await self._pass_stream(response)
                else:
                    await self._pass_body(response)
        except RefusalError as refusal:
            body = call.wire.error_body(refusal.status, refusal.code, refusal.message)
            self._record(Outcome(refusal.status, body))
            await asgi.respond_json(self._send, refusal.status, call.reply_headers, body)
        except asyncio.CancelledError:
            stream = self._stream
            self._record(
                stream.outcome(disconnected=True) if stream else Outcome(disconnected=True)
            )
            raise

    async def _open(self, query: bytes, headers: Headers) -> aiohttp.ClientResponse:
        call, upstream = self._call, self._upstream
        await upstream.discover(headers)
        call.engine = upstream.engine
        if call.request:
            call.ask = call.engine.ask(call.wire.protocol, call.request)
        path = f"/v1{call.wire.path}"
        response = await upstream.request("POST", path, query, headers, call.upstream_body())
        if response.status in _REFUSALS and call.ask.switches:
            response.close()
            call.ask = Ask()
            response = await upstream.request("POST", path, query, headers, call.upstream_body())
            if response.ok:
                call.notes["switches_refused"] = True
        return response

    async def _pass_body(self, response: aiohttp.ClientResponse) -> None:
        try:
            body = await response.read()
        except UPSTREAM_ERRORS as error:
            raise self._upstream.failure(error) from error
        parsed = jsonio.load_object(body)
        self._record(Outcome(response.status, parsed, body))
        if parsed is not None and (hidden := self._call.without_evidence(parsed)) is not parsed:
            body = jsonio.dumps(hidden)
        await asgi.respond(self._send, response.status, self._reply_headers(response), body)

    async def _pass_stream(self, response: aiohttp.ClientResponse) -> None:
        self._call.streamed = True
        stream = self._stream = Stream(self._call, response.status)
        await asgi.start(self._send, response.status, self._reply_headers(response))
        try:
            while data := await self._read(response, stream):
                ready = stream.feed(data)
                if stream.is_done and stream.is_holding:
                    self._record(stream.outcome())
                    ready += stream.release()
                if ready:
                    await asgi.write(self._send, ready)
        except UPSTREAM_ERRORS as error:
            self._record(stream.outcome(broken_by=self._upstream.failure(error).message))
            # The response is left unfinished, so that the agent sees the break as well.
            await asgi.write(self._send, stream.release())
            return
        ready = stream.feed(b"")
        self._record(stream.outcome())
        await asgi.write(self._send, ready + stream.release(), last=True)

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream) -> bytes:
        if stream.is_holding:
            try:
                async with asyncio.timeout(HOLD_SECONDS):
                    return await response.content.readany()
            except TimeoutError:
                self._record(stream.outcome())
                await asgi.write(self._send, stream.release())
        return await response.content.readany()

    def _reply_headers(self, response: aiohttp.ClientResponse) -> Headers:
        theirs = asgi.end_to_end(response.raw_headers)
        ours = self._call.reply_headers
        return [header for header in theirs if header[0] not in dict(ours)] + ours

    def _record(self, outcome: Outcome) -> None:
        if not self._call.is_recorded:
            self._call.is_recorded = True
            self._record_call(self._call, outcome)
