"""Passing a stream on event by event while rebuilding it. No I/O.

An agent may stop reading at the chunk that ends the reply, and SGLang sends its ids only after
that chunk. So what ends the reply is held, until the relay has journaled the call.
"""

import logging
from contextlib import suppress
from functools import partial

from tokentape.engines.base import EvidenceRequest
from tokentape.engines.exchanges import Outcome
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.protocols.base import Translation
from tokentape.protocols.choices import choice_count
from tokentape.protocols.chunk_patterns import ChunkPattern, PatternReader
from tokentape.protocols.replies import first_choice
from tokentape.proxy import offloading
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.conclusion import Received

logger = logging.getLogger(__name__)


class Stream:
    def __init__(self, attempt: Attempt, http_status: int) -> None:
        self.is_done = False
        """Whether the upstream has said that nothing more will come."""
        self._is_over = False
        self._has_ended = False
        self._evidence = attempt.evidence
        self._translation = attempt.translation
        self._http_status = http_status
        self._parser = sse.Parser()
        self._assembler = attempt.wire.assembler(attempt.request)
        self._held: list[tuple[sse.Event, JsonObject | None]] = []
        self._fault: str | None = None
        self._repeats = Repeats(attempt.evidence, attempt.translation)
        self._size = 0
        self._is_single = choice_count(attempt.request) == 1
        self._unread: list[bytes] = []
        """All that has come since an event proved too large to be parsed on the event loop."""
        self._late = b""

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the upstream, or none at its end. Return what the agent gets now."""
        if self._unread or self._ends_in_a_large_event(data):
            self._unread.append(data)
            return b""
        # A busy process gets several events at once, and they too need no parser.
        repeats, start = [], 0
        while (end := data.find(b"\n\n", start) + 2) > 1 and (
            ready := self.feed_repeat(data[start:end])
        ) is not None:
            repeats.append(ready)
            start = end
        is_all = repeats and start == len(data)
        return b"".join(repeats) + (b"" if is_all else self._read(data[start:]))

    def feed_repeat(self, data: bytes) -> bytes | None:
        """Like `feed`, for one more event of the last one's shape. Otherwise do nothing."""
        is_next = self._parser.is_between_events and not self._unread
        return self._repeats.take(data) if is_next else None

    @property
    def is_holding(self) -> bool:
        return self._is_over and not (self._has_ended or self._unread)

    def close(self, *, broken_by: str | None = None, disconnected: bool = False) -> Received:
        """Nothing may be fed from now until `release`."""
        self._assemble_repeats()
        outcome = partial(self.outcome, broken_by=broken_by, disconnected=disconnected)
        size = self._size + self._parser.pending_bytes + sum(map(len, self._unread))
        return Received(outcome, size, self.ending)

    def release(self) -> None:
        """Pass on whatever still comes, and hold nothing."""
        self._has_ended = True

    def ending(self, outcome: Outcome) -> bytes:
        """Return the events that end the reply."""
        if self._translation:
            last = self._translation.last_events(outcome.response or {}, outcome.failure)
            return self._late + last
        return self._late + b"".join(self._encode(event, chunk) for event, chunk in self._held)

    def outcome(self, *, broken_by: str | None = None, disconnected: bool = False) -> Outcome:
        unread, self._unread = self._unread, []
        self._late += b"".join(map(self._read, unread))
        self._assemble_repeats()
        try:
            outcome = Outcome.of_stream(
                self._http_status, self._assembler, broken_by=broken_by, disconnected=disconnected
            )
        except Exception as error:
            return Outcome(self._http_status, error=f"The stream could not be rebuilt: {error!r}")
        outcome.error = self._fault or outcome.error
        return outcome

    def _ends_in_a_large_event(self, data: bytes) -> bool:
        """Routed experts come in one. Unlike a prompt's scores, they come last."""
        is_large = self._parser.pending_bytes + len(data) >= offloading.PROCESS_BYTES
        is_last = self._is_over or (self._is_single and self._size > 0)
        return is_large and is_last and not self._has_ended

    def _read(self, data: bytes) -> bytes:
        return b"".join(map(self._take, self._parser.read(data)))

    def _take(self, event: sse.Event) -> bytes:
        if (ready := self._repeats.take(event.raw)) is not None:
            return ready
        self._assemble_repeats()
        self._size += len(event.raw)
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
            return self._translation.events(chunk) if chunk and not self._has_ended else b""
        except Exception as error:
            self._note(error)
            return b"" if self._translation else self._pass(event, None)

    def _assemble_repeats(self) -> None:
        self._size += self._repeats.size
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
        if chunk is not None and not self._evidence.hide(chunk):
            return b""
        if self._is_over and not self._has_ended:
            self._held.append((event, chunk))
            return b""
        return self._encode(event, chunk)

    def _encode(self, event: sse.Event, chunk: JsonObject | None) -> bytes:
        if chunk is None or not self._evidence.switches:
            return event.raw
        return sse.encode(jsonio.dumps(chunk), event.name)


class Repeats:
    """The short way through the relay, for as long as a stream's chunks keep one shape.

    Work that is done for one event at a time runs on cold caches, at several times its usual cost.
    So such events are passed on as bytes, and are parsed and assembled later, together.
    """

    def __init__(self, evidence: EvidenceRequest, translation: Translation | None) -> None:
        self._evidence = evidence
        self._translation = translation
        self._pattern: ChunkPattern | None = None
        self._reader: PatternReader | None = None

    def expect(self, chunk: JsonObject) -> None:
        """Get ready for more chunks like this one, if the one before was like it too."""
        # A translation reads the logprobs that its caller has asked for.
        is_own = "logprobs" not in self._evidence.switches and first_choice(chunk).get("logprobs")
        if self._translation and is_own:
            return
        last, pattern = self._pattern, ChunkPattern.of(chunk)
        self._pattern = pattern
        if last is None or pattern is None or last.event != pattern.event:
            return
        with suppress(ValueError):
            if self._translation:
                self._reader = PatternReader(pattern.event)
            elif self._evidence.hide(hidden := pattern.chunk_with()):
                self._reader = PatternReader(pattern.event, sse.encode(jsonio.dumps(hidden)))

    def take(self, event: bytes) -> bytes | None:
        """Return what the agent gets for an event, or None if the event has to be parsed."""
        ready = self._reader.take(event) if self._reader else None
        if ready and self._translation and self._pattern:
            return self._translation.events(self._pattern.chunk_with(_text_in(ready)))
        return ready

    @property
    def size(self) -> int:
        return self._reader.size if self._reader else 0

    def end(self) -> JsonObject | None:
        """Stop taking events, and return those taken as one chunk, or raise ValueError."""
        reader, self._reader = self._reader, None
        return reader.merged() if reader and reader.taken else None


def _text_in(string: bytes) -> str:
    """Bytes that are no UTF-8 are reported when the events are merged."""
    text = string.decode(errors="replace")
    return str(jsonio.loads(text)) if "\\" in text else text[1:-1]
