"""Passing a stream on event by event while rebuilding it. No I/O.

An agent may stop reading at the chunk that ends the reply, and SGLang sends its ids only after
that chunk. So what ends the reply is held, until the relay has journaled the call.
"""

import logging
from contextlib import suppress

from tokentape.engines.base import EvidenceRequest
from tokentape.engines.exchanges import Outcome
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.protocols.base import Translation
from tokentape.protocols.chunk_patterns import ChunkPattern, PatternReader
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
        self._repeats = Repeats(call.ask, call.translating)

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the upstream, or none at its end. Return what the agent gets now."""
        if self._parser.is_between_events and (ready := self._repeats.take(data)) is not None:
            return ready
        events = self._parser.feed(data) if data else self._parser.close()
        return b"".join(map(self._take, events))

    @property
    def is_holding(self) -> bool:
        return self._is_over and not self._call.is_recorded

    def ending(self, outcome: Outcome) -> bytes:
        """Return the events that end the reply."""
        if self._translation:
            return self._translation.last_events(outcome.response or {}, failure_of(outcome))
        return b"".join(self._encode(event, chunk) for event, chunk in self._held)

    def outcome(self, *, broken_by: str | None = None, disconnected: bool = False) -> Outcome:
        self._assemble_repeats()
        try:
            outcome = Outcome.of_stream(
                self._http_status, self._assembler, broken_by=broken_by, disconnected=disconnected
            )
        except Exception as error:
            return Outcome(self._http_status, error=f"The stream could not be rebuilt: {error!r}")
        outcome.error = self._fault or outcome.error
        return outcome

    def _take(self, event: sse.Event) -> bytes:
        if (ready := self._repeats.take(event.raw)) is not None:
            return ready
        self._assemble_repeats()
        if event.data == sse.DONE:
            self.is_done = self._is_over = True
        chunk = None if self.is_done or not event.data else jsonio.load_object(event.data)
        try:
            if chunk is not None:
                self._assembler.add(chunk)
                self._is_over = self._assembler.finished
                if not self._is_over:
                    self._repeats.expect(chunk)
            if self._translation is None:
                return self._pass(event, chunk)
            return self._translation.events(chunk) if chunk and not self._call.is_recorded else b""
        except Exception as error:
            self._note(error)
            return b"" if self._translation else self._pass(event, None)

    def _assemble_repeats(self) -> None:
        try:
            if chunk := self._repeats.end():
                self._assembler.add(chunk)
        except Exception as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        if self._fault is None:
            logger.error("A chunk could not be read.", exc_info=error)
        self._fault = f"The stream held a malformed chunk: {type(error).__name__}: {error}"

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


class Repeats:
    """The short way through the relay, for as long as a stream's chunks keep one shape.

    Work that is done for one event at a time runs on cold caches, at several times its usual cost.
    So such events are passed on as bytes, and are parsed and assembled later, together.
    """

    def __init__(self, ask: EvidenceRequest, translation: Translation | None) -> None:
        self._ask = ask
        self._translation = translation
        self._stencil: ChunkPattern | None = None
        self._cutter: PatternReader | None = None

    def expect(self, chunk: JsonObject) -> None:
        """Get ready for more chunks like this one, if the one before was like it too."""
        # A translation reads the logprobs that its caller has asked for.
        if self._translation and "logprobs" not in self._ask.switches:
            return
        last, stencil = self._stencil, ChunkPattern.of(chunk)
        self._stencil = stencil
        if last is None or stencil is None or last.event != stencil.event:
            return
        with suppress(ValueError):
            if self._translation:
                self._cutter = PatternReader(stencil.event)
            elif self._ask.hide(hidden := stencil.chunk_with()):
                self._cutter = PatternReader(stencil.event, sse.encode(jsonio.dumps(hidden)))

    def take(self, event: bytes) -> bytes | None:
        """Return what the agent gets for an event, or None if the event has to be parsed."""
        ready = self._cutter.take(event) if self._cutter else None
        if ready and self._translation and self._stencil:
            return self._translation.events(self._stencil.chunk_with(_text_in(ready)))
        return ready

    def end(self) -> JsonObject | None:
        """Stop taking events, and return those taken as one chunk, or raise ValueError."""
        cutter, self._cutter = self._cutter, None
        return cutter.merged() if cutter and cutter.cut else None


def _text_in(string: bytes) -> str:
    """Bytes that are no UTF-8 are reported when the events are merged."""
    text = string.decode(errors="replace")
    return str(jsonio.loads(text)) if "\\" in text else text[1:-1]
