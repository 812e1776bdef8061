"""Passing a stream on event by event while rebuilding it. No I/O.

An agent may stop reading at the chunk that ends the reply, and SGLang sends its ids only after
that chunk. So from there on events are held, until the relay has journaled the call.
"""

import logging

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.proxy.call import Call, Outcome

logger = logging.getLogger(__name__)


class Stream:
    def __init__(self, call: Call, http_status: int) -> None:
        self.is_done = False
        """Whether the upstream has said that nothing more will come."""
        self._call = call
        self._http_status = http_status
        self._parser = sse.Parser()
        self._assembler = call.wire.assembler(call.request)
        self._held: list[tuple[sse.Event, JsonObject | None]] = []
        self._fault: str | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the upstream, or none at its end. Return what the agent gets now."""
        ready = []
        for event in self._parser.feed(data) if data else self._parser.close():
            self.is_done = self.is_done or event.data == sse.DONE
            chunk = None if self.is_done or not event.data else jsonio.load_object(event.data)
            if chunk is not None and not self._take(chunk):
                continue
            if self._call.is_recorded or not (self.is_done or self._assembler.finished):
                ready.append(self._encode(event, chunk))
            else:
                self._held.append((event, chunk))
        return b"".join(ready)

    def release(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(self._encode(event, chunk) for event, chunk in held)

    def outcome(self, *, broken_by: str | None = None, disconnected: bool = False) -> Outcome:
        error = self._assembler.error or self._fault
        if not (error or disconnected or self._assembler.finished):
            error = broken_by or "The stream ended before the reply was finished."
        response = self._assembler.response()
        return Outcome(self._http_status, response, error=error, disconnected=disconnected)

    def _take(self, chunk: JsonObject) -> bool:
        """Read a chunk and remove what we asked for. Return whether the agent gets it."""
        try:
            self._assembler.add(chunk)
            return self._call.ask.hide(chunk)
        except Exception as error:
            if self._fault is None:
                logger.exception("A chunk could not be read. It is passed on as it is.")
            self._fault = f"The stream held a malformed chunk: {error!r}"
            return True

    def _encode(self, event: sse.Event, chunk: JsonObject | None) -> bytes:
        if chunk is None or not self._call.ask.switches:
            return event.raw
        return sse.encode(jsonio.dumps(chunk), event.name)
