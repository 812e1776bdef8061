"""Text that remembers which of its characters came from which message.

A template sees the real values and takes its real branches. An operation that is not covered here
returns plain text, and `labels_hold` notices the loss.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, SupportsIndex

from tokentape.model.record import SpanKind


class Label(NamedTuple):
    kind: SpanKind
    message: int | None = None
    is_name: bool = False
    """Templates repeat a tool's name in the header of its result, where it is scaffold."""


class Mark(NamedTuple):
    """An empty mark shows where an empty body stands."""

    start: int
    end: int
    label: Label


class Marked(str):
    # The underscore hides it from templates.
    _marks: list[Mark]

    def __new__(cls, text: str, marks: list[Mark]) -> "Marked":
        self = super().__new__(cls, text)
        self._marks = marks
        return self

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concat((self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return concat((other, self)) if isinstance(other, str) else NotImplemented

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if isinstance(key, slice):
            start, end, step = key.indices(len(self))
            return self._cut(start, max(start, end)) if step == 1 else super().__getitem__(key)
        start = range(len(self))[key]
        return self._cut(start, start + 1)

    def __iter__(self) -> Iterator[str]:
        return (self._cut(at, at + 1) for at in range(len(self)))

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> str:
        return self[len(prefix) :] if self.startswith(prefix) else self

    def removesuffix(self, suffix: str, /) -> str:
        return self[: len(self) - len(suffix)] if self.endswith(suffix) else self

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._parts(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._parts(super().rsplit(sep, maxsplit), sep)

    def splitlines(self, keepends: bool = False) -> list[str]:
        lines = zip(self._parts(super().splitlines(True), ""), super().splitlines(), strict=True)
        return [line if keepends else line[: len(bare)] for line, bare in lines]

    def partition(self, sep: str, /) -> Any:
        return tuple(self._parts(super().partition(sep), ""))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(self._parts(super().rpartition(sep), ""))

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if not old:
            return super().replace(old, new, count)
        first, *others = self.split(old, count)
        pieces, at = [first], len(first)
        for part in others:
            # An escape for a character of a body is still that body.
            replaced = marks_of(self[at : at + len(old)])
            inherits = replaced and not isinstance(new, Marked)
            pieces += [mark(new, replaced[0].label) if inherits else new, part]
            at += len(old) + len(part)
        return concat(pieces)

    def join(self, pieces: Iterable[str], /) -> str:
        return join(self, pieces)

    def upper(self) -> str:
        return self._respelled(super().upper())

    def lower(self) -> str:
        return self._respelled(super().lower())

    def _respelled(self, text: str) -> str:
        return Marked(text, self._marks) if len(text) == len(self) else text

    def _cut(self, start: int, end: int) -> str:
        if end - start == len(self):
            return self
        marks = [
            Mark(max(first, start) - start, min(last, end) - start, label)
            for first, last, label in self._marks
            if max(first, start) < min(last, end)
            or (first <= start <= end <= last or start <= first == last <= end)
        ]
        return Marked(super().__getitem__(slice(start, end)), marks)

    def _parts(self, parts: Iterable[str], sep: str | None) -> list[str]:
        cut, at = [], 0
        for part in parts:
            at = self.find(part, at) if sep is None else at
            cut.append(self._cut(at, at + len(part)))
            at += len(part) + len(sep or "")
        return cut


class Safe(Marked):
    """Jinja's `safe` filter makes markup, which escapes any other text that is added to it."""

    def __add__(self, other: str) -> str:
        return safe(concat((self, escaped(other)))) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> str:
        return safe(concat((escaped(other), self))) if isinstance(other, str) else NotImplemented

    def __str__(self) -> str:
        return Marked(plain(self), self._marks)


_MARKED = frozenset((Marked, Safe))


def safe(value: Any) -> str:
    return Safe(text := str(value), marks_of(text))


def escaped(value: Any) -> str:
    if isinstance(value, Safe):
        return value
    text: str = Marked(written := str(value), marks_of(written))
    for character, entity in zip("&<>'\"", ("amp", "lt", "gt", "#39", "#34"), strict=True):
        text = text.replace(character, f"&{entity};")
    return safe(text)


class Parts(list[Any]):
    """A message's content, which some templates print without looking inside."""

    def __str__(self) -> str:
        texts = (part["text"] for part in self)
        spelled = (mark(repr(plain(text))[1:-1], label_of(text)) for text in texts)
        return retraced(repr(self), spelled, after="'text': ")


def label_of(body: str) -> Label | None:
    return next((found.label for found in marks_of(body)), None)


def retraced(text: str, sources: Iterable[Any], after: str = "") -> str:
    """Mark the lines of the sources where an operation has copied them, in order, into `text`.

    That is a guess, which `labels_hold` checks.
    """
    marks, at = [], 0
    for source in map(str, sources):
        at = max(at, text.find(after, at) + len(after))
        for start, end, label in marks_of(source):
            for line in plain(source)[start:end].splitlines(keepends=True):
                if (found := text.find(line, at)) >= 0:
                    marks.append(Mark(found, at := found + len(line), label))
    return Marked(text, marks) if marks else text


class _Whole:
    """Arguments or a schema, which count as one piece however they are written out."""

    _label: Label | None

    def __str__(self) -> str:
        return mark(repr(self), self._label)


class _MarkedDict(_Whole, dict[Any, Any]):
    pass


class _MarkedList(_Whole, list[Any]):
    pass


def mark(text: str, label: Label | None) -> str:
    return Marked(text, [Mark(0, len(text), label)]) if label else text


def relabelled(text: str, kind: SpanKind) -> str:
    return Marked(text, [m._replace(label=m.label._replace(kind=kind)) for m in marks_of(text)])


def mark_json(value: Any, label: Label | None) -> Any:
    if isinstance(value, str):
        return mark(value, label)
    if isinstance(value, dict) and label is None:
        value = _MarkedDict(value)  # `to_json` then need not look for marks inside.
    elif isinstance(value, dict):
        value = _MarkedDict({mark_json(k, label): mark_json(v, label) for k, v in value.items()})
    elif isinstance(value, list):
        value = _MarkedList([mark_json(item, label) for item in value])
    else:
        return value
    value._label = label
    return value


def map_strings(value: Any, change: Callable[[Marked, Any], str], key: Any = None) -> Any:
    """Copy a structure, passing each marked string and the key above it through `change`."""
    copy: Any
    if isinstance(value, dict):
        copy = type(value)({k: map_strings(v, change, k) for k, v in value.items()})
    elif isinstance(value, list):
        copy = type(value)([map_strings(item, change, key) for item in value])
    else:
        return change(value, key) if isinstance(value, Marked) else value
    if isinstance(value, _Whole):
        copy._label = value._label
    return copy


def marks_of(text: str) -> list[Mark]:
    return text._marks if isinstance(text, Marked) else []


def plain(text: str) -> str:
    return str.__str__(text)


def concat(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    if _MARKED.isdisjoint(map(type, pieces)):
        return "".join(pieces)
    marks: list[Mark] = []
    at = 0
    for piece in pieces:
        if isinstance(piece, Marked):
            marks += [Mark(start + at, end + at, label) for start, end, label in piece._marks]
        at += len(piece)
    return Marked("".join(pieces), marks) if marks else "".join(pieces)


def join(separator: str, pieces: Iterable[str]) -> str:
    items = [item for piece in pieces for item in (separator, piece)][1:]
    return items[0] if len(items) == 1 else concat(items)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter of transformers, keeping marks."""
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    dumps: Callable[[Any], str] = partial(json.dumps, ensure_ascii=ensure_ascii, **options)  # type: ignore[arg-type]
    text = dumps(value)
    if isinstance(value, _Whole):
        return mark(text, value._label)
    marks, at, strings = [], 0, list(_strings(value, sort_keys))
    if not any(map(marks_of, strings)):
        return text
    for string in strings:
        # Between two strings JSON has no quote, so the next quote opens this one.
        at = text.index('"', at)
        if text[at : at + len(written := dumps(string))] != written:
            return text
        for start, end, label in marks_of(string):
            first, last = (at + len(dumps(plain(string)[:cut])) - 1 for cut in (start, end))
            marks.append(Mark(first, last, label))
        at += len(written)
    return Marked(text, marks)


def _strings(value: Any, sort_keys: bool) -> Iterator[str]:
    if isinstance(value, dict):
        value = sorted(value.items()) if sort_keys else list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, sort_keys)
    elif isinstance(value, str):
        yield value
