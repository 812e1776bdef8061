"""Parsing a request that only adds messages to an earlier one, without reading those again.

The two values share the earlier messages, so comparing them is cheap as well.
"""

import json
import re
from dataclasses import dataclass

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')
_FIND_END = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A parsed body, and where its list of messages closes."""

    value: JsonObject
    before: JsonObject
    """The fields that precede the list."""
    closes_at: int
    rest: bytes
    """The body from there on."""

    @classmethod
    def of(cls, raw: bytes) -> "ParsedRequest | None":
        """Return None for a body of any other shape."""
        found = _MESSAGES.search(raw)
        # This parses only if the match is a key of the outermost object.
        before = found and jsonio.load_object(raw[: found.end()] + b"]}")
        if not (found and before and before.get("messages") == []):
            return None
        request = cls({}, before, found.end(), b"")._parsed(b"[", raw[found.end() :])
        return request if request and request.value["messages"] else None

    def edited(self, head: int, added: bytes, tail: int) -> "ParsedRequest | None":
        """Put `added` between the first `head` and the last `tail` bytes.

        Return None if that touches an earlier message.
        """
        if head < self.closes_at:
            return None
        kept = self.rest[len(self.rest) - tail :]
        return self._parsed(b"[{}", self.rest[: head - self.closes_at] + added + kept)

    def _parsed(self, stand_in: bytes, rest: bytes) -> "ParsedRequest | None":
        """Parse what follows the known messages, for which `stand_in` opens the list."""
        try:
            text = (stand_in + rest).decode()
            size = len(text[: _FIND_END(text)[1]].encode()) - len(stand_in)
            added = jsonio.loads(stand_in + rest[:size])[stand_in.count(b"{") :]
            after = jsonio.loads(b'{"messages":0' + rest[size:])
        except (ValueError, RecursionError):
            return None
        if after["messages"] != 0:
            return None  # The key is there twice.
        value = self.before | after | {"messages": self.value.get("messages", []) + added}
        return ParsedRequest(value, self.before, self.closes_at + size - 1, rest[size - 1 :])
