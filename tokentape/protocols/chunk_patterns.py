"""Reading, without parsing them, the Chat chunks that differ only in text, logprobs and ids.

Nearly all do. A pattern is one chunk's event with holes for those values. An event fits if all its
other bytes are the same and each hole holds one JSON value, so it is that chunk with other values.
Nothing else in a pattern adds up from chunk to chunk, so many events can be merged into one.
"""

import re
from functools import lru_cache
from operator import itemgetter
from typing import Self

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols import sse
from tokentape.protocols.chat import SENT_WHOLE

_TEXT_KEYS = ("content", "reasoning", "reasoning_content", "arguments")
_TEXT, _LOGPROBS, _IDS = "\0text", "\0logprobs", "\0ids"
_HOLE = re.compile(rb'"\\u0000(text|logprobs|ids)"')
# Thousands of streams hold this much each, and parse it in one turn of the event loop.
_MAX_MERGED_BYTES = 64 << 10

_STRING = rb'"(?:[^"\\\x00-\x1f]++|%b)*+"' % jsonio.ESCAPE.encode()
_LIST = rb'\[(?:[^"\[\]\r\n]++|%b|%%b)*+\]' % _STRING
_NUMBERS = rb"\[[0-9,]*+\]"
# An entry holds its bytes, and its top logprobs hold theirs.
_VALUES = {b"text": _STRING, b"ids": _NUMBERS, b"logprobs": _LIST % (_LIST % _NUMBERS)}


class ChunkPattern:
    def __init__(self, chunk: JsonObject, holder: JsonObject, key: str) -> None:
        self._chunk, self._holder, self._key = chunk, holder, key
        self.event = sse.encode(jsonio.dumps(chunk))

    @classmethod
    def of(cls, chunk: JsonObject) -> Self | None:
        """Return the pattern of a chunk that adds one text to one choice, and does not end it."""
        choices = chunk.get("choices")
        if not (isinstance(choices, list) and len(choices) == 1):
            return None
        choice = dict(as_object(choices[0]))
        holder = choice["delta"] = dict(as_object(choice.get("delta")))
        if _growing(holder) == ["tool_calls"]:
            calls = holder["tool_calls"]
            if len(objects(calls)) != 1 or len(calls) != 1 or _growing(calls[0]) != ["function"]:
                return None
            function = dict(as_object(calls[0]["function"]))
            holder["tool_calls"], holder = [calls[0] | {"function": function}], function
        key, *more = _growing(holder) or [""]
        if more or key not in _TEXT_KEYS or not isinstance(holder[key], str):
            return None
        holder[key] = _TEXT
        if choice.get("finish_reason") or not _open_evidence(choice):
            return None
        return cls(chunk | {"choices": [choice]}, holder, key)

    def chunk_with(self, text: str = _TEXT) -> JsonObject:
        """Return the chunk with this text, and holes for the rest. It is always the same object."""
        self._holder[self._key] = text
        return self._chunk


class PatternReader:
    """Collects the values of the events that fit a pattern, and puts them into another event."""

    def __init__(self, event: bytes, other_event: bytes | None = None) -> None:
        """Without another event, give the text alone. Raise ValueError if the holes are unclear."""
        self._start, *rest = _HOLE.split(event)
        holes = rest[::2]
        if len(set(holes)) != len(holes):
            raise ValueError("the chunk's own text looks like a hole")
        # The start holds the reply's id. The rest is the same for every reply of an engine.
        self._match = _regex(tuple(rest)).fullmatch
        self._own_form = _form(event)
        other_event = other_event or jsonio.dumps(_TEXT)
        self._other_form = _form(other_event)
        self._pick = itemgetter(*map(holes.index, _HOLE.findall(other_event)))
        self.taken: list[tuple[bytes, ...]] = []
        self.size = 0

    def take(self, event: bytes) -> bytes | None:
        """Return the other event with this one's values, or None if it does not fit."""
        fits = self.size < _MAX_MERGED_BYTES and event.startswith(self._start)
        if fits and (found := self._match(event, len(self._start))):
            self.taken.append(values := found.groups())
            self.size += len(event)
            other_event: bytes = self._other_form % self._pick(values)
            return other_event
        return None

    def merged(self) -> JsonObject:
        """Return one chunk that adds up to all that were taken, or raise ValueError."""
        values = tuple(map(_joined, zip(*self.taken, strict=True)))
        return as_object(jsonio.loads((self._own_form % values).removeprefix(b"data: ")))


def _growing(part: JsonObject) -> list[str]:
    """Return the keys whose values add up from chunk to chunk."""
    keys = [key for key, value in part.items() if value is not None and value != ""]
    return [key for key in keys if key not in SENT_WHOLE and key != "index"]


def _open_evidence(choice: JsonObject) -> bool:
    """Put holes for the ids and logprobs. Return whether nothing else of that kind is there."""
    ids, logprobs = choice.get("token_ids"), choice.get("logprobs")
    if ids is not None:
        choice["token_ids"] = _IDS
    if logprobs is not None:
        if [key for key, value in as_object(logprobs).items() if value is not None] != ["content"]:
            return False
        choice["logprobs"] = logprobs | {"content": _LOGPROBS}
    return choice.get("response_token_ids") is None


def _joined(values: tuple[bytes, ...]) -> bytes:
    """Join JSON strings, or JSON lists, into one."""
    insides = filter(None, [value[1:-1] for value in values])
    return b'"%b"' % b"".join(insides) if values[0][:1] == b'"' else b"[%b]" % b",".join(insides)


def _form(event: bytes) -> bytes:
    return _HOLE.sub(b"%b", event.replace(b"%", b"%%"))


@lru_cache(maxsize=64)
def _regex(holes_and_rests: tuple[bytes, ...]) -> re.Pattern[bytes]:
    pairs = zip(holes_and_rests[::2], holes_and_rests[1::2], strict=True)
    return re.compile(b"".join(b"(%b)%b" % (_VALUES[hole], re.escape(r)) for hole, r in pairs))
