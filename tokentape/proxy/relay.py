"""The one path of every model call: agent to upstream and back, with the journal before the end."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from starlette.types import Send

from tokentape.engines.base import REFUSED
from tokentape.engines.exchanges import Outcome
from tokentape.model import clock, jsonio
from tokentape.model.names import id_in_run
from tokentape.protocols import sse
from tokentape.proxy import asgi
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.attempt import Attempt, Dispatcher
from tokentape.proxy.call import Call
from tokentape.proxy.conclusion import Conclusion, Progress, Received
from tokentape.proxy.downstream import Downstream
from tokentape.proxy.grouping.grouper import Placement
from tokentape.proxy.offloading import off_loop
from tokentape.proxy.recorder import CallRecorder
from tokentape.proxy.stream import Stream
from tokentape.proxy.upstreams.connections import Response, UpstreamError
from tokentape.proxy.upstreams.upstream import UNAVAILABLE, UnansweredError, Upstream

HOLD_SECONDS = 5.0
"""How long a finished reply waits for the ids and usage that follow it."""


class Relay:
    """Serves one call. Cancelling `run` means that the agent hung up, unless `interrupt` did it."""

    def __init__(
        self,
        call: Call,
        placement: Placement,
        progress: Progress,
        dispatcher: Dispatcher,
        recorder: CallRecorder,
        send: Send,
    ) -> None:
        self._call = call
        self._placement = placement
        self._progress = progress
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._agent = Downstream(send, placement.trajectory_id)
        self._attempt = Attempt(call)  # A call that reaches no engine is recorded too.
        self._stream: Stream | None = None
        self._is_recorded = False

    async def run(self) -> None:
        relay = asyncio.current_task() if self._call.request.get("stream") else None
        watch = asyncio.create_task(self._watch(relay)) if relay else None
        controls, has_entered = self._dispatcher.controls, False
        try:
            try:
                await controls.enter()
                has_entered = True
                await self._serve()
            except RefusalError as refusal:
                await self._refuse(refusal)
        except asyncio.CancelledError as cancellation:
            if interruption := asgi.refusal_in(cancellation):
                with suppress(asyncio.CancelledError):  # The agent is not reading.
                    await self._break_off(interruption)
                return
            if not self._is_recorded:
                left = Received(partial(Outcome, disconnected=True))
                await self._record(self._stream.close(disconnected=True) if self._stream else left)
            raise
        finally:
            if has_entered:  # Only now, so that whoever paused can read this call.
                controls.leave()
            if watch:
                watch.cancel()

    async def _serve(self) -> None:
        upstream, response = await self._send_with_failover()
        while refusal := await self._pass(upstream, response):
            self._attempt = self._attempt.with_less(*refusal)
            response = await self._send(upstream)

    async def _send_with_failover(self) -> tuple[Upstream, Response]:
        """A call moves on only if an engine cannot have read it, or has declined it with a 503."""
        *preferred, last = await self._dispatcher.route(self._call, self._placement.trajectory_id)
        for upstream in preferred:
            try:
                response = await self._plan_and_send(upstream)
            except RefusalError as refusal:
                if isinstance(refusal, UnansweredError) or refusal.status not in UNAVAILABLE:
                    raise
                continue
            if response.status != 503:
                return upstream, response
            response.close()
        return last, await self._plan_and_send(last)

    async def _plan_and_send(self, upstream: Upstream) -> Response:
        call, dispatcher = self._call, self._dispatcher
        await dispatcher.get_ready(call, self._placement.trajectory_id, upstream)
        if call.untranslatable and dispatcher.translates_for(upstream):
            self._attempt = Attempt(call, upstream.engine)
            raise call.untranslatable
        began = time.perf_counter()
        self._attempt = dispatcher.plan(call, self._placement.trajectory_id, upstream)
        self._attempt = await dispatcher.with_history(self._attempt, upstream)
        self._progress.own_seconds += time.perf_counter() - began
        return await self._send(upstream)

    async def _send(self, upstream: Upstream) -> Response:
        """Return the response once its headers are in, or raise RefusalError."""
        while True:
            began = time.perf_counter()
            request = await off_loop(self._call.size, self._attempt.http_request)
            self._progress.own_seconds += time.perf_counter() - began
            rollout = id_in_run(self._placement.trajectory_id, self._call.identity.run)
            response = await upstream.request("POST", *request, rollout, self._attempt.request)
            if response.status not in REFUSED or not self._attempt.has_additions:
                return response
            with response:
                refusal = await upstream.read(response)
            self._attempt = self._attempt.with_less(response.status, refusal)

    async def _pass(self, upstream: Upstream, response: Response) -> tuple[int, bytes] | None:
        """Pass the reply on, or return a refusal for which our additions may be to blame."""
        attempt = self._attempt
        with upstream.serving(), response:
            self._progress.first_byte_at = clock.now()
            if not (response.is_event_stream and response.ok):
                await self._pass_body(upstream, response)
                return None
            self._progress.streamed = True
            stream = self._stream = Stream(attempt, response.status)
            await self._agent.start(response.status, asgi.end_to_end(response.headers))
            if attempt.has_additions and (
                refusal := attempt.engine.refusal_in(await response.peek_line())
            ):
                return refusal
            await self._pass_stream(upstream, response, stream)
            return None

    async def _pass_body(self, upstream: Upstream, response: Response) -> None:
        raw = await upstream.read(response)
        status, headers = response.status, asgi.end_to_end(response.headers)
        ended = await self._record(Received(partial(Outcome.of_body, status, raw), len(raw)))
        if self._agent.has_started:
            status = status if status >= 400 else 502
            raise RefusalError(status, "upstream_error", ended.failure or "No stream.")
        if self._attempt.translation:
            if ended.is_reply and ended.failure:
                raise RefusalError(502, "upstream_error", ended.failure)
            headers = [h for h in headers if h[0] != b"content-type"] + asgi.JSON_HEADERS
        await self._agent.respond(status, headers, ended.rest)

    async def _pass_stream(self, upstream: Upstream, response: Response, stream: Stream) -> None:
        response.divert(self._agent.short_cut(stream.feed_repeat))
        try:
            while data := await (
                self._read_while_holding(response, stream)
                if stream.is_holding
                else response.read_some()
            ):
                ready = stream.feed(data)
                if stream.is_done:
                    ready += await self._end(stream)
                if ready:
                    await self._agent.write(ready)
        except UpstreamError as error:
            ending = await self._end(stream, upstream.failure(error).message)
            # Left unfinished, a relayed stream breaks for the agent just as it did for us.
            await self._agent.write(ending, last=self._attempt.translation is not None)
        else:
            await self._agent.write(stream.feed(b"") + await self._end(stream), last=True)

    async def _read_while_holding(self, response: Response, stream: Stream) -> bytes:
        try:
            async with asyncio.timeout(HOLD_SECONDS):
                return await response.read_some()
        except TimeoutError:
            await self._agent.write(await self._end(stream))
        return await response.read_some()

    async def _end(self, stream: Stream, broken_by: str | None = None) -> bytes:
        """Journal the call, once, and only then give out the events that end its reply."""
        if self._is_recorded:
            return b""
        ended = await self._record(stream.close(broken_by=broken_by))
        stream.release()
        return ended.rest

    async def _record(self, received: Received) -> Conclusion:
        self._is_recorded = True
        return await self._recorder.record(self._attempt, self._placement, self._progress, received)

    async def _break_off(self, refusal: RefusalError) -> None:
        with suppress(RefusalError):  # Capture was required, and has failed too.
            if (stream := self._stream) and not self._is_recorded:
                # A translation ends with its own error, and a reply that is held is whole.
                needs_no_error = self._attempt.translation or stream.is_holding
                ending = await self._end(stream, refusal.message)
                if needs_no_error:
                    await self._agent.write(ending, last=True)
                    return
        await self._refuse(refusal)

    async def _refuse(self, refusal: RefusalError) -> None:
        wire, translation = self._call.wire, self._call.translation
        error = wire.error_body(refusal.status, refusal.code, refusal.message)
        if not self._is_recorded:
            await self._record(Received(partial(Outcome, refusal.status, error, is_ours=True)))
        if not self._agent.has_started:
            await self._agent.respond(refusal.status, asgi.JSON_HEADERS, jsonio.dumps(error))
        elif translation and (self._attempt.translation or not self._progress.streamed):
            events = translation.last_events({"code": refusal.status}, refusal.message)
            await self._agent.write(events, last=True)
        else:
            name = b"error" if wire.translate else None
            await self._agent.write(sse.encode(jsonio.dumps(error), name), last=True)

    async def _watch(self, relay: asyncio.Task[None]) -> None:
        await self._agent.watch(self._keep_alive)
        relay.cancel()

    def _keep_alive(self) -> bytes:
        """Only a stream that we write ourselves is kept alive. Others stay as they are."""
        translation = self._attempt.translation
        if translation is None and self._progress.first_byte_at is None:
            upstreams = self._dispatcher.pool.active
            if all(map(self._dispatcher.translates_for, upstreams)):
                translation = self._call.translation
        return translation.keep_alive() if translation and not self._is_recorded else b""
