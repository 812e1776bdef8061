"""`--resume-aborted`: going on with a reply that the engine has aborted, once it is back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple

from tokentape.cluster.controls import Controls
from tokentape.engines.base import version_names
from tokentape.engines.reading import MISREAD
from tokentape.engines.token_calls import ABORT, GaveUp, Order, TokenCall, trial_of
from tokentape.model.jsonio import objects
from tokentape.protocols import sse
from tokentape.protocols.choices import error_message, failure_cause
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.offloading import off_loop
from tokentape.proxy.upstreams.connections import Response, UpstreamError
from tokentape.proxy.upstreams.upstream import UNAVAILABLE
from tokentape.token_route.experts import Routing
from tokentape.token_route.joining import JoinedChoice
from tokentape.token_route.replies import ChatReply

MAX_ABORTS = 8
"""In a row, with no sign of an update between them."""

_FIRST_WAIT, _LONGEST_WAIT = 0.02, 1.0


Start = Callable[[TokenCall], Awaitable[tuple[Response, bytes]]]
"""Sends a call. Gives a stream that is still open, or any other response with its body."""


class Resuming(NamedTuple):
    controls: Controls
    patience: float
    """For how many seconds outside a pause an engine may refuse calls."""


class _GivenUpError(Exception):
    def __init__(self, reason: GaveUp, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Resumption:
    """Works in rounds: wait for the engine, then run each aborted choice until it ends again."""

    def __init__(
        self,
        resuming: Resuming,
        first: TokenCall,
        reply: ChatReply,
        routing: Routing | None,
        start: Start,
        since: int,
        is_drained: Callable[[], bool],
    ) -> None:
        """`since` is `Controls.updates` from before the first call was sent."""
        self.reply = reply
        self.size = 0
        """The bytes of the answers that came whole."""
        self._controls, self._patience = resuming
        self._first, self._routing, self._start, self._since = first, routing, start, since
        self._is_drained = is_drained
        self._choices: list[JoinedChoice] = []
        self._running: list[asyncio.Task[None]] = []
        self._news = asyncio.Event()
        self._aborts = 0
        self._signs: object = None
        self._has_given_up = False

    async def more(self) -> bool:
        """Once the first call has ended: wait until the reply has grown, or say that it is over."""
        if all(task.done() for task in self._running):
            for task in self._running:
                task.result()
            if not await self._begin_round():
                return False
        await self._news.wait()
        self._news.clear()
        return True

    def close(self) -> None:
        for task in self._running:
            task.cancel()

    async def _begin_round(self) -> bool:
        first = self._first
        if not self._choices:
            cut = (n for n, output in enumerate(first.outputs) if output.finish_reason == ABORT)
            self._choices = [JoinedChoice(first, index, self._routing) for index in cut]
            for choice in self._choices:
                self._end_part(choice, first, self._since, None)
        aborted = [choice for choice in self._choices if choice.output.finish_reason == ABORT]
        if self._has_given_up or not aborted:
            return False
        aborted_at = self._controls.updates
        try:
            self._check(aborted)
            await self._wait_unless_drained()
        except (_GivenUpError, RefusalError) as error:
            self._give_up(aborted[0], error)
            return False
        self._running = [asyncio.create_task(self._go_on(c, aborted_at)) for c in aborted]
        for task in self._running:
            task.add_done_callback(lambda _: self._news.set())
        return True

    def _check(self, aborted: list[JoinedChoice]) -> None:
        if (names := self._first.stateful_settings()) and any(c.output.ids for c in aborted):
            detail = f"The engine cannot take up {', '.join(names)} in mid-reply."
            raise _GivenUpError(GaveUp.STATEFUL_SETTING, detail)
        versions = [version_names(c.output.weight_versions)[-1] for c in self._choices]
        signs = (self._controls.updates, versions)
        is_update = self._controls.is_paused or signs != self._signs
        self._aborts, self._signs = 1 if is_update else self._aborts + 1, signs
        if self._aborts >= MAX_ABORTS:
            detail = f"It was aborted {MAX_ABORTS} times with no pause and no new weight version."
            raise _GivenUpError(GaveUp.NO_UPDATE, detail)

    async def _wait_unless_drained(self) -> None:
        """A trainer may put an engine to sleep for good, as verl does with those that it shares."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(_LONGEST_WAIT)
                if self._is_drained() and not self._controls.is_paused:
                    return limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                with ExitStack() as stack:
                    stack.callback(asyncio.create_task(watch()).cancel)
                    await self._wait_for_engine()
        except TimeoutError:
            raise _GivenUpError(GaveUp.ENGINE_AWAY, "The engine has been drained.") from None

    async def _wait_for_engine(self) -> None:
        """An engine holds or refuses calls while it updates, so one token is sampled as a test.

        Were the reply itself held there, a pause that drains would wait for it, and the engine
        for the trainer who waits for that pause.
        """
        order, controls = self._first.order, self._controls
        trial = type(self._first)(Order(trial_of(order.request), order.prompt[:1]))
        waited, seconds = 0.0, _FIRST_WAIT * (self._aborts - 1)
        with controls.aside():
            while True:
                began = time.monotonic()
                await asyncio.sleep(seconds)
                waited += time.monotonic() - began
                await controls.wait_out_pause()
                try:
                    source, body = await self._start(trial)
                except RefusalError:
                    if not controls.is_paused:
                        raise
                    continue
                source.close()
                if not (source.status in UNAVAILABLE or controls.is_paused):
                    return
                if waited >= self._patience and not controls.is_paused:
                    detail = f"For {self._patience:g} s (--upstream-timeout) the engine said: "
                    raise _GivenUpError(
                        GaveUp.ENGINE_AWAY, detail + failure_cause(source.status, body)
                    )
                seconds = min(max(2 * seconds, _FIRST_WAIT), _LONGEST_WAIT)

    async def _go_on(self, choice: JoinedChoice, aborted_at: int) -> None:
        choice.output.seams.append(len(choice.output.ids))
        choice.output.finish_reason = None
        try:
            while choice.output.finish_reason is None:
                since, call = self._controls.updates, type(self._first)(choice.begin_part())
                await self._sample(choice, call)
                self._end_part(choice, call, since, aborted_at)
        except (_GivenUpError, RefusalError, UpstreamError, *MISREAD) as error:
            self._give_up(choice, error)

    async def _sample(self, choice: JoinedChoice, call: TokenCall) -> None:
        part = call.outputs[0]
        source, body = await self._start(call)
        with source:
            if source.status in UNAVAILABLE:  # The next update has begun.
                part.finish_reason = ABORT
            elif not source.ok:
                raise _GivenUpError(GaveUp.FAILED, failure_cause(source.status, body))
            elif not source.is_event_stream:
                self.size += len(body)
                await off_loop(len(body), call.read, body)
            else:
                events = sse.Parser()
                while data := await source.read_some():
                    await off_loop(events.pending_bytes + len(data), _read, call, events, data)
                    if not part.finish_reason:  # The last tokens may lie beyond a stop.
                        choice.take(part)
                        self._news.set()
                _read(call, events, b"")
        if call.error or not part.finish_reason:
            cause = error_message(call.error or {}) or "The engine's answer ended early."
            raise _GivenUpError(GaveUp.FAILED, cause)
        if not self._first.goes_on_in(call):
            raise _GivenUpError(GaveUp.FAILED, "The engine read another prompt than it was sent.")

    def _end_part(
        self, choice: JoinedChoice, call: TokenCall, since: int, aborted_at: int | None
    ) -> None:
        part = choice.output if call is self._first else call.outputs[0]
        spans = objects(part.weight_versions)
        if aborted_at == self._controls.updates and not any(version_names(spans)):
            spans = []  # After an abort that nobody has announced, the last version may be stale.
        else:
            # An abort in a pause comes before the new weights.
            is_unsure = False if part.finish_reason == ABORT else None
            spans = self._controls.versions(spans, since, len(part.ids), is_unsure=is_unsure) or []
        choice.end_part(call, spans, self.reply.spelled(choice.index))

    def _give_up(self, choice: JoinedChoice, error: Exception) -> None:
        """The agent gets the abort, as it would have without the option."""
        reason = GaveUp.ENGINE_AWAY if isinstance(error, RefusalError) else GaveUp.FAILED
        reason = error.reason if isinstance(error, _GivenUpError) else reason
        choice.output.finish_reason, choice.output.gave_up = ABORT, (reason, str(error))
        self._has_given_up = True


class Resumed(Response):
    """A Chat stream that goes on where the engine's first one has been aborted."""

    def __init__(self, first: Response, resumption: Resumption) -> None:
        super().__init__(first.status, first.headers)
        self._first: Response | None = first
        self._resumption = resumption

    async def read_some(self) -> bytes:
        reply = self._resumption.reply
        if self._first:
            if (data := await self._first.read_some()) or not reply.is_aborted:
                return data
            self._first.close()
            self._first = None
        while not reply.has_ended and await self._resumption.more():
            if ready := reply.advance():
                return ready
        return reply.release() + reply.take(sse.DONE)

    def divert(self, take: Callable[[bytes], bool] | None) -> None:
        if self._first:
            self._first.divert(take)

    async def peek_line(self) -> bytes:
        return await self._first.peek_line() if self._first else b""

    def close(self) -> None:
        self._resumption.close()
        if self._first:
            self._first.close()


def _read(call: TokenCall, events: sse.Parser, data: bytes) -> None:
    for event in events.read(data):
        if event.data and event.data != sse.DONE:
            call.read(event.data)
