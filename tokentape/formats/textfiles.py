"""Reading text files as people save them."""

import io
import json
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, BinaryIO, TextIO

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

_BLANK = " \t\r\n\ufeff\x1a"
"""Joining files leaves byte order marks inside, and DOS ends a file with Ctrl-Z."""
_CHUNK = 1 << 20
_MARGIN = 32
"""What ends or fails this close to the end of what was read, as a number can, may go on."""
_FIND_END = json.JSONDecoder().raw_decode


class InputError(ValueError):
    """What is wrong with a file, and where."""

    def __init__(self, place: int | str | None, cause: str) -> None:
        """A number is a line's."""
        place = f"line {place}" if isinstance(place, int) else place
        super().__init__(cause if place is None else f"{place}: {cause}")


def decoded(file: BinaryIO) -> io.TextIOWrapper:
    """Read UTF-8, UTF-16 or UTF-32, as it streams. Other bytes become lone surrogates."""
    head = file.read(4)
    file.seek(0)
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise InputError(None, "this is no text file. Unpack it, or save it as CSV or JSONL")
    # It goes by marks and zero bytes alone. Detectors that weigh letters misread short files.
    return io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape", newline=None)


def lines_of(text: TextIO) -> Iterator[str]:
    text.seek(0)
    with _reading():
        for line in iter(text.readline, ""):
            yield line.lstrip("\ufeff").rstrip("\x1a")


def json_objects(text: TextIO, *long_lists: str) -> Iterator[tuple[int, JsonObject]]:
    """Yield each object with its line: of JSONL, of a JSON array, or of indented objects.

    In a large object, a list with a key among `long_lists` waits on disk. It is given as an
    iterator, which lasts until the next object is asked for.
    """
    text.seek(0)
    is_first = True
    for number in count(1):
        with _reading():
            raw = text.readline(_CHUNK)
        if not raw or len(raw) == _CHUNK:
            yield from _Scanner(text, raw, number, long_lists).objects()
            return
        if not (line := raw.strip(_BLANK)):
            continue
        try:
            value = jsonio.loads_exact(_utf8(number, line))
        except json.JSONDecodeError as error:
            if is_first and line[0] in "[{" and (line[0] == "[" or error.pos == len(line)):
                yield from _Scanner(text, raw, number, long_lists).objects()
                return
            raise InputError(
                number, f"this is not JSON: {error.msg}, column {error.colno}"
            ) from None
        is_first = False
        for item in value if isinstance(value, list) else [value]:
            yield number, _object(number, item)


class _Scanner:
    """Reads the rest of a file in any layout, holding one member or one list item at a time."""

    def __init__(self, text: TextIO, begun: str, line: int, long_lists: Container[str]) -> None:
        self._text, self._buffer, self._line, self._long_lists = text, begun, line, long_lists
        self._at, self._is_over = 0, False
        self._largest = 0

    def objects(self) -> Iterator[tuple[int, JsonObject]]:
        depth = 0
        while mark := self._peek():
            if mark in "[,]":
                depth += (mark == "[") - (mark == "]")
                self._take(1)
            elif mark != "{":
                yield self._line, _object(self._line, self._value())
            else:
                with ExitStack() as spools:
                    yield self._line, dict(self._members(spools))
        if depth:
            raise InputError(
                self._line, "the array is not closed. The file may have been cut short"
            )

    def _members(self, spools: ExitStack) -> Iterator[tuple[str, Any]]:
        for _ in self._parts("}"):
            if self._peek() != '"':
                raise self._refusal("Expecting property name enclosed in double quotes")
            key = self._value()
            self._expect(":")
            if key.strip().lower() in self._long_lists and self._peek() == "[":
                spool = spools.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                for _ in self._parts("]"):
                    # Outside strings, where alone it can stand, a line break is only a space.
                    spool.write(self._raw().replace(b"\n", b" ") + b"\n")
                spool.seek(0)
                yield key, map(jsonio.loads_exact, spool)
            else:
                yield key, self._value()

    def _parts(self, end: str) -> Iterator[None]:
        """Step into an object or a list, stop before each of its parts, and step out."""
        self._take(1)
        if self._peek() != end:
            yield
            while self._peek() != end:
                self._expect(",")
                yield
        self._take(1)

    def _value(self) -> Any:
        return jsonio.loads_exact(self._raw())

    def _raw(self) -> bytes:
        self._peek()
        wanted = min(2 * self._largest, _CHUNK << 4)
        while True:
            self._fill(wanted + _MARGIN)
            wanted, sure = 2 * len(self._buffer), len(self._buffer) - _MARGIN
            try:
                end = _FIND_END(self._buffer, self._at)[1]
                if end < sure or self._is_over:
                    self._largest = max(self._largest, end - self._at)
                    return _utf8(self._line, self._take(end - self._at))
            except RecursionError:
                raise self._refusal("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= sure or error.msg.startswith("Unterminated")
                if self._is_over or not may_go_on:
                    self._take(error.pos - self._at)
                    raise self._refusal(error.msg) from None

    def _peek(self) -> str:
        """Return the next character that is not blank, or nothing at the end."""
        while True:
            self._fill(1)
            if not (mark := self._buffer[self._at : self._at + 1]) or mark not in _BLANK:
                return mark
            self._take(1)

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._refusal(f"Expecting {mark!r} delimiter")
        self._take(1)

    def _take(self, size: int) -> str:
        taken = self._buffer[self._at : self._at + size]
        self._at, self._line = self._at + size, self._line + taken.count("\n")
        return taken

    def _fill(self, size: int) -> None:
        if len(self._buffer) - self._at < size and not self._is_over:
            with _reading():
                more = self._text.read(size := max(size, _CHUNK))
            self._buffer, self._at = self._buffer[self._at :] + more, 0
            self._is_over = len(more) < size

    def _refusal(self, why: str) -> InputError:
        return InputError(self._line, f"this is not JSON: {why}")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(None, f"the file is damaged: {error}") from None


def _utf8(number: int, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(number, "this is not UTF-8. Save the file as UTF-8") from None


def _object(number: int, value: Any) -> JsonObject:
    if not isinstance(value, dict):
        raise InputError(number, "expected a JSON object")
    return value
