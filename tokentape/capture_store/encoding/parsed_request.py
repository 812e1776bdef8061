"""Parsing only what a request adds to the one before it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

Loads = Callable[[bytes], Any]

_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')
_FIND_END = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A parsed body, and where its list of messages closes.

    A request that only adds messages is parsed from there, without reading the earlier ones again.
    The two values share those, so comparing them is cheap as well.
    """

    value: JsonObject
    before: JsonObject
    """The fields that precede the list."""
    closes_at: int
    rest: bytes
    """The body from there on."""

    @classmethod
    def of(cls, raw: bytes, loads: Loads = jsonio.loads) -> "ParsedRequest | None":
        """Return None for a body of any other shape."""
        if (found := _MESSAGES.search(raw)) is None:
            return None
        try:  # This parses only if the match is a key of the outermost object.
            before = loads(raw[: found.end()] + b"]}")
        except (ValueError, RecursionError):
            return None
        if before.get("messages") != []:
            return None
        request = cls({}, before, found.end(), b"")._parsed(b"[", raw[found.end() :], loads)
        return request if request and request.value["messages"] else None

    def edited(
        self, head: int, added: bytes, tail: int, loads: Loads = jsonio.loads
    ) -> "ParsedRequest | None":
        """Put `added` between the first `head` and the last `tail` bytes.

        Return None if that touches an earlier message.
        """
        if head < self.closes_at:
            return None
        kept = self.rest[len(self.rest) - tail :]
        return self._parsed(b"[{}", self.rest[: head - self.closes_at] + added + kept, loads)

    def _parsed(self, stand_in: bytes, rest: bytes, loads: Loads) -> "ParsedRequest | None":
        """Parse what follows the known messages, for which `stand_in` opens the list."""
        try:
            text = (stand_in + rest).decode()
            size = len(text[: _FIND_END(text)[1]].encode()) - len(stand_in)
            added = loads(stand_in + rest[:size])[stand_in.count(b"{") :]
            after = loads(b'{"messages":0' + rest[size:])
        except (ValueError, RecursionError):
            return None
        if after["messages"] != 0:
            return None  # The key is there twice.
        value = self.before | after | {"messages": self.value.get("messages", []) + added}
        return ParsedRequest(value, self.before, self.closes_at + size - 1, rest[size - 1 :])
