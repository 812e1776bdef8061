"""Server-sent events.

Framing works on bytes, so a read may end inside a character or between CR and LF. Only CR, LF
and CRLF end a line: model text may hold U+2028 and the like.
"""

import re
from dataclasses import dataclass

_LINE_END = rb"(?:\r\n|\r(?!\n)|\n)"
_EVENT_END = re.compile(_LINE_END * 2)
_CR, _LF = b"\r\n"
_BOM = b"\xef\xbb\xbf"

MEDIA_TYPE = b"text/event-stream"
DONE = b"[DONE]"


@dataclass(slots=True)
class Event:
    raw: bytes
    """The event as it arrived. All events' `raw` together are the whole stream."""
    data: bytes | None
    """None for a comment."""
    name: bytes | None = None


class Parser:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._saw_cr = False
        self.is_between_events = True

    @property
    def pending_bytes(self) -> int:
        return len(self._pending)

    def feed(self, data: bytes) -> list[Event]:
        """Return the events that `data` completes."""
        pending = self._pending
        # Only the new bytes are searched, or one huge event would take quadratic time.
        searched = max(len(pending) - 3, 0)
        pending += data
        self._saw_cr = self._saw_cr or b"\r" in data
        events = []
        start = 0
        while end := self._event_end(max(start, searched)):
            events.append(_parse(bytes(pending[start:end])))
            start = end
        del pending[:start]
        self.is_between_events = not pending
        return events

    def close(self) -> list[Event]:
        """Return the last event of a stream that ended without a blank line."""
        rest = bytes(self._pending)
        self._pending.clear()
        return [_parse(rest)] if rest else []

    def read(self, data: bytes) -> list[Event]:
        """Take what a read gave, which is nothing only at the stream's end."""
        return self.feed(data) if data else self.close()

    def _event_end(self, start: int) -> int:
        if self._saw_cr:
            found = _EVENT_END.search(self._pending, start)
            return found.end() if found else 0
        position = self._pending.find(b"\n\n", start)
        return position + 2 if position >= 0 else 0


def only_data(raw: bytes) -> bytes | None:
    """Return the data of bytes that are one event of one line, as nearly all reads are."""
    is_framed = raw[:6] == b"data: " and raw[-1] == _LF
    return raw[6:-2] if is_framed and raw.find(_LF) == len(raw) - 2 and _CR not in raw else None


def _parse(raw: bytes) -> Event:
    if line := only_data(raw):
        return Event(raw, line)
    data = []
    name = None
    for line in raw.removeprefix(_BOM).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return Event(raw, b"\n".join(data) if data else None, name)


def encode(data: bytes, name: bytes | None = None) -> bytes:
    """Frame one line of data."""
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data
