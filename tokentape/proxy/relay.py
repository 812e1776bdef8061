"""The one path of every model call: agent to upstream and back, with the journal before the end."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import Send

from tokentape.engines.exchanges import Outcome
from tokentape.model import clock, jsonio
from tokentape.protocols import sse
from tokentape.proxy import asgi, dispatch
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.call import Call, failure_of
from tokentape.proxy.dispatch import Dispatcher
from tokentape.proxy.downstream import Downstream
from tokentape.proxy.stream import Stream
from tokentape.proxy.upstreams.connections import Response, UpstreamError
from tokentape.proxy.upstreams.upstream import Upstream

HOLD_SECONDS = 5.0
"""How long a finished reply waits for the ids and usage that follow it."""

Record = Callable[[Call, Outcome], bytes]
"""Journals a call and returns its body. Raises RefusalError if that was required and failed."""


class Relay:
    """Serves one call. Cancelling `run` means that the agent hung up."""

    def __init__(self, call: Call, dispatcher: Dispatcher, send: Send, record: Record) -> None:
        self._call = call
        self._dispatcher = dispatcher
        self._agent = Downstream(send, call.reply_headers)
        self._record = record
        self._stream: Stream | None = None

    async def run(self) -> None:
        watch = self._start_watch() if self._call.request.get("stream") else None
        try:
            try:
                await self._serve()
            except RefusalError as refusal:
                await self._refuse(refusal)
        except asyncio.CancelledError:
            if not self._call.is_recorded:
                stream = self._stream
                left = stream.outcome(disconnected=True) if stream else Outcome(disconnected=True)
                self._record(self._call, left)
            raise
        finally:
            if watch:
                watch.cancel()

    async def _serve(self) -> None:
        steering = self._dispatcher.steering
        await steering.enter()
        try:
            upstream, response = await self._dispatcher.send(self._call)
            while refusal := await self._pass(upstream, response):
                dispatch.retry_with_less(self._call, *refusal)
                response = await self._dispatcher.send_prepared(upstream, self._call)
        finally:
            steering.leave()

    async def _pass(self, upstream: Upstream, response: Response) -> tuple[int, bytes] | None:
        """Pass the reply on, or return a refusal for which our additions may be to blame."""
        call = self._call
        with upstream.serving(), response:
            call.first_byte_at = clock.now()
            if not (response.is_event_stream and response.ok):
                await self._pass_body(upstream, response)
                return None
            call.streamed = True
            stream = self._stream = Stream(call, response.status)
            await self._agent.start(response.status, asgi.end_to_end(response.headers))
            if dispatch.has_additions(call) and (
                refusal := dispatch.refusal_in(await response.peek_line())
            ):
                return refusal
            await self._pass_stream(upstream, response, stream)
            return None

    async def _pass_body(self, upstream: Upstream, response: Response) -> None:
        raw = await upstream.read(response)
        began = time.perf_counter()
        outcome = Outcome.of_body(response.status, raw)
        self._call.own_seconds += time.perf_counter() - began
        body = self._record(self._call, outcome)
        status, headers = response.status, asgi.end_to_end(response.headers)
        if self._agent.has_started:
            status = status if status >= 400 else 502
            raise RefusalError(status, "upstream_error", failure_of(outcome) or "No stream.")
        if self._call.is_translated:
            if outcome.succeeded and (failure := failure_of(outcome)):
                raise RefusalError(502, "upstream_error", failure)
            headers = [h for h in headers if h[0] != b"content-type"] + asgi.JSON_HEADERS
        await self._agent.respond(status, headers, body)

    async def _pass_stream(self, upstream: Upstream, response: Response, stream: Stream) -> None:
        call, agent = self._call, self._agent
        try:
            while data := await (
                self._read_while_holding(response, stream)
                if stream.is_holding
                else response.read_some()
            ):
                ready = stream.feed(data)
                if stream.is_done:
                    ready += self._end(stream)
                if ready:
                    await agent.write(ready)
        except UpstreamError as error:
            ending = self._end(stream, upstream.failure(error).message)
            # Left unfinished, a relayed stream breaks for the agent just as it did for us.
            await agent.write(ending, last=call.is_translated)
        else:
            await agent.write(stream.feed(b"") + self._end(stream), last=True)

    async def _read_while_holding(self, response: Response, stream: Stream) -> bytes:
        try:
            async with asyncio.timeout(HOLD_SECONDS):
                return await response.read_some()
        except TimeoutError:
            await self._agent.write(self._end(stream))
        return await response.read_some()

    def _end(self, stream: Stream, broken_by: str | None = None) -> bytes:
        """Journal the call, once, and only then give out the events that end its reply."""
        if self._call.is_recorded:
            return b""
        outcome = stream.outcome(broken_by=broken_by)
        self._record(self._call, outcome)
        return stream.ending(outcome)

    async def _refuse(self, refusal: RefusalError) -> None:
        call = self._call
        error = call.wire.error_body(refusal.status, refusal.code, refusal.message)
        if not call.is_recorded:
            self._record(call, Outcome(refusal.status, error, is_ours=True))
        if not self._agent.has_started:
            await self._agent.respond(refusal.status, asgi.JSON_HEADERS, jsonio.dumps(error))
        elif call.translation and (call.is_translated or not call.streamed):
            await self._agent.write(
                call.translation.last_events({"code": refusal.status}, refusal.message), last=True
            )
        else:
            name = b"error" if call.wire.translate else None
            await self._agent.write(sse.encode(jsonio.dumps(error), name), last=True)

    def _start_watch(self) -> asyncio.Task[None]:
        relay = asyncio.current_task()

        async def watch() -> None:
            await self._agent.watch(self._keep_alive)
            if relay:
                relay.cancel()

        return asyncio.create_task(watch())

    def _keep_alive(self) -> bytes:
        """Only a stream that we write ourselves is kept alive. Others stay as they are."""
        call = self._call
        is_ours = call.is_translated or (call.first_byte_at is None and self._always_translates())
        return (
            call.translation.keep_alive()
            if call.translation and is_ours and not call.is_recorded
            else b""
        )

    def _always_translates(self) -> bool:
        return all(map(self._dispatcher.translates_for, self._dispatcher.pool.active))
