"""JSON as real traffic spells it.

orjson is the fast path. It rejects NaN, infinity and lone surrogates, all of which agents and
engines do send, so each function falls back to the standard library.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

JsonObject = dict[str, Any]

ESCAPE = r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
"""The pattern of one escape in a JSON string."""

_CONTAINERS = (dict, list)


class _NonFinite(float):
    """NaN or infinity read from the wire. orjson refuses the subclass instead of writing null."""


_EXACT = json.JSONDecoder(parse_constant=_NonFinite)


class TooDeepError(ValueError):
    pass


def loads(data: bytes | str) -> Any:
    """Parse JSON. Raise ValueError if it is not."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return loads_exact(data)


def loads_exact(data: bytes | str) -> Any:
    """Parse slowly, but keep integers beyond 64 bits, which orjson rounds."""
    try:
        if type(data) is str and data[:1] == "{":  # Making a decoder costs more than a short text.
            return _EXACT.decode(data)
        return json.loads(data, parse_constant=_NonFinite)
    except RecursionError:
        raise TooDeepError("JSON is nested too deeply") from None


def is_json(text: str) -> bool:
    try:
        loads(text)
    except ValueError:
        return False
    return True


def unescaped(escapes: str) -> str:
    """Return what a run of escapes means. A surrogate pair becomes one character."""
    return str(loads(f'"{escapes}"'))


def may_be_rounded(value: Any) -> bool:
    """Whether `loads` may have made a float in this value of an integer beyond 64 bits."""
    if isinstance(value, _CONTAINERS):
        return any(map(may_be_rounded, value.values() if isinstance(value, dict) else value))
    return type(value) is float and abs(value) >= 2**63


def load_object(data: bytes | str) -> JsonObject | None:
    """Return the JSON object in `data`, or None if it holds anything else."""
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def dumps(value: Any) -> bytes:
    """Write a value the way it was read: a NaN from the wire stays NaN."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        return json.dumps(value, separators=(",", ":"), default=np.ndarray.tolist).encode()


def dumps_strict(value: Any) -> bytes:
    """Write JSON that every parser reads: NaN and infinity become null."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        finite = json.loads(dumps(value), parse_constant=lambda _: None)
        return json.dumps(finite, separators=(",", ":")).encode()


def is_deeper_than(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(limit):
        if not level:
            return False
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if isinstance(child, _CONTAINERS)
        ]
    return bool(level)


def as_text(value: Any) -> str:
    """Return a string as it is and any other value as its JSON, which is how filters name it."""
    return value if isinstance(value, str) else dumps_strict(value).decode()


def text_bytes(text: str) -> bytes:
    """Encode text for hashing, lone surrogates included."""
    return text.encode("utf-8", "surrogatepass")


def objects(value: Any) -> list[JsonObject]:
    """Return the objects in what should be a list of them, and nothing for any other value."""
    if not isinstance(value, list):
        return []
    if len(value) == 1 and isinstance(value[0], dict):  # As in every chunk of a stream.
        return [value[0]]
    return [item for item in value if isinstance(item, dict)]


def as_object(value: Any) -> JsonObject:
    """Return what should be an object, and an empty one for any other value."""
    return value if isinstance(value, dict) else {}


def without_nulls(values: Mapping[str, Any]) -> JsonObject:
    return {name: value for name, value in values.items() if value is not None}


def fields_set(values: JsonObject, *names: str) -> JsonObject:
    return {name: values[name] for name in names if values.get(name) is not None}


class Document:
    """A body that is fetched and parsed only when needed.

    Every request repeats the conversation so far, so touching them all would be quadratic.
    """

    __slots__ = ("_shortcut", "_source", "_value", "_without_images")

    def __init__(
        self,
        source: bytes | Callable[[], bytes],
        shortcut: Callable[[], Any] | None = None,
        without_images: Callable[[], bytes] | None = None,
    ) -> None:
        """`shortcut` may know the value without parsing the whole body. Else it returns None."""
        self._source = source
        self._shortcut = shortcut
        self._without_images = without_images
        self._value: Any = None

    @classmethod
    def of(cls, value: Any) -> "Document":
        return cls(dumps(value))

    @property
    def raw(self) -> bytes:
        return self._source if isinstance(self._source, bytes) else self._source()

    @property
    def light(self) -> bytes:
        """The body for a reader that needs none of its images, which may then be missing."""
        return self._without_images() if self._without_images else self.raw

    @property
    def value(self) -> Any:
        """The parsed body: its text if it is not JSON, and None if it is empty."""
        if self._value is None and self._shortcut:
            self._value = self._shortcut()
        if self._value is None and (raw := self.raw):
            try:
                self._value = loads(raw)
            except ValueError:
                self._value = raw.decode(errors="replace")
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Document) and self.raw == other.raw

    def __reduce__(self) -> tuple[type["Document"], tuple[bytes]]:
        return Document, (self.raw,)
