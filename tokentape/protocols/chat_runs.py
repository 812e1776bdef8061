"""The short way for a Chat chunk that equals the one before, but for one text and its evidence.

Nearly all chunks do. Such a chunk can only lengthen three lists, and a run holds on to them.
"""

from typing import Any, Self

from tokentape.model.jsonio import JsonObject

SENT_WHOLE = frozenset({"role", "id", "type", "format"})
"""Some servers repeat these in every fragment; all other strings arrive in pieces."""

_NEVER_GROWING = SENT_WHOLE | {"index"}
_NOTHING: list[Any] = []


class Pieces(list[str]):
    """A string that is still arriving."""


class Run:
    def __init__(self, first: JsonObject, merged: dict[int, JsonObject]) -> None:
        (choice,) = first["choices"]
        whole = merged[choice.get("index", 0)]
        # Copies, since the relay goes on to change the chunk.
        self._choice = choice = dict(choice)
        self._like = first | {"choices": [choice]}
        self._holder = choice["delta"] = dict(choice["delta"])
        texts = whole["message"]
        self._is_call = _growing(self._holder) == "tool_calls"
        if self._is_call:
            (call,) = self._holder["tool_calls"]
            _require(_growing(call) == "function" and type(call["index"]) is int)
            self._holder = dict(call["function"])
            choice["delta"]["tool_calls"] = [call | {"function": self._holder}]
            texts = texts["tool_calls"][call["index"]]["function"]
        self._key = _growing(self._holder)
        self._pieces = texts[self._key]
        _require(type(self._pieces) is Pieces and self._key != "name")
        _require(choice.get("response_token_ids") is None)
        self._ids = self._entries = None
        if choice.get("token_ids") is not None:
            self._ids = whole["token_ids"]
            _require(type(self._ids) is list)
        if choice.get("logprobs") is not None:
            choice["logprobs"] = dict(choice["logprobs"])
            self._entries = whole["logprobs"]["content"]
            others = [value for key, value in choice["logprobs"].items() if key != "content"]
            _require(type(self._entries) is list and all(value is None for value in others))

    @classmethod
    def after(cls, chunk: JsonObject, merged: dict[int, JsonObject]) -> Self | None:
        """Start a run from a chunk that has been merged, unless more in it would add up."""
        try:
            return cls(chunk, merged)
        except (LookupError, TypeError, ValueError, AttributeError):
            return None

    def extend(self, chunk: JsonObject) -> bool:
        """Merge the chunk and return True, or leave it to the long way."""
        ids = entries = _NOTHING
        try:
            choice = chunk["choices"][0]
            delta = choice["delta"]
            holder = delta["tool_calls"][0]["function"] if self._is_call else delta
            # With these put into the earlier chunk, one comparison checks all the rest.
            text = self._holder[self._key] = holder[self._key]
            if self._ids is not None:
                ids = self._choice["token_ids"] = choice["token_ids"]
            if self._entries is not None:
                entries = self._choice["logprobs"]["content"] = choice["logprobs"]["content"]
        except (LookupError, TypeError):
            return False
        if not (type(text) is str and type(ids) is type(entries) is list and chunk == self._like):
            return False
        self._pieces.append(text)
        if self._ids is not None:
            self._ids += ids
        if self._entries is not None:
            self._entries += entries
        return True


def _growing(part: JsonObject) -> str:
    """Return the one key whose values add up from chunk to chunk, or raise ValueError."""
    (key,) = [k for k, value in part.items() if value not in (None, "") and k not in _NEVER_GROWING]
    return key


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
