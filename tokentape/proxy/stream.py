"""Passing a stream on event by event while rebuilding it. No I/O.

An agent may stop reading at the chunk that ends the reply, and SGLang sends its ids only after
that chunk. So what ends the reply is held, until the relay has journaled the call.
"""

import logging

from tokentape.engines.exchanges import Outcome
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.proxy.call import Call, failure_of

logger = logging.getLogger(__name__)


class Stream:
    def __init__(self, call: Call, http_status: int) -> None:
        self.is_done = False
        """Whether the upstream has said that nothing more will come."""
        self._is_over = False
        self._call = call
        self._translation = call.translating
        self._http_status = http_status
        self._parser = sse.Parser()
        self._assembler = call.upstream_wire.assembler(call.upstream_request)
        self._held: list[tuple[sse.Event, JsonObject | None]] = []
        self._fault: str | None = None

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the upstream, or none at its end. Return what the agent gets now."""
        ready = []
        for event in self._parser.feed(data) if data else self._parser.close():
            if event.data == sse.DONE:
                self.is_done = self._is_over = True
            chunk = None if self.is_done or not event.data else jsonio.load_object(event.data)
            try:
                if chunk is not None:
                    self._assembler.add(chunk)
                    self._is_over = self._assembler.finished
                if not self._translation:
                    ready.append(self._pass(event, chunk))
                elif chunk and not self._call.is_recorded:
                    ready.append(self._translation.events(chunk))
            except Exception as error:
                if self._fault is None:
                    logger.exception("A chunk could not be read.")
                self._fault = f"The stream held a malformed chunk: {error!r}"
                ready.append(b"" if self._translation else self._pass(event, None))
        return b"".join(ready)

    @property
    def is_holding(self) -> bool:
        return self._is_over and not self._call.is_recorded

    def ending(self, outcome: Outcome) -> bytes:
        """Return the events that end the reply."""
        if self._translation:
            return self._translation.last_events(outcome.response or {}, failure_of(outcome))
        return b"".join(self._encode(event, chunk) for event, chunk in self._held)

    def outcome(self, *, broken_by: str | None = None, disconnected: bool = False) -> Outcome:
        try:
            outcome = Outcome.of_stream(
                self._http_status, self._assembler, broken_by=broken_by, disconnected=disconnected
            )
        except Exception as error:
            return Outcome(self._http_status, error=f"The stream could not be rebuilt: {error!r}")
        outcome.error = self._fault or outcome.error
        return outcome

    def _pass(self, event: sse.Event, chunk: JsonObject | None) -> bytes:
        if chunk is not None and not self._call.ask.hide(chunk):
            return b""
        if self._is_over and self.is_holding:
            self._held.append((event, chunk))
            return b""
        return self._encode(event, chunk)

    def _encode(self, event: sse.Event, chunk: JsonObject | None) -> bytes:
        if chunk is None or not self._call.ask.switches:
            return event.raw
        return sse.encode(jsonio.dumps(chunk), event.name)
