"""Reading text files as people save them."""

import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

_BLANK = " \t\r\n\ufeff\x1a"
"""Joining files leaves byte order marks inside, and DOS ends a file with Ctrl-Z."""


class InputError(ValueError):
    """What is wrong with a file, and where."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


def decoded(file: BinaryIO) -> TextIO:
    """Read UTF-8, UTF-16 or UTF-32, as it streams. Other bytes become lone surrogates."""
    head = file.read(4)
    file.seek(0)
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise InputError(None, "this is no text file. Unpack it, or save it as CSV or JSONL")
    # It goes by marks and zero bytes alone. Detectors that weigh letters misread short files.
    return io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape", newline=None)


def lines_of(text: TextIO) -> Iterator[str]:
    text.seek(0)
    try:
        for line in iter(text.readline, ""):
            yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        raise InputError(None, f"the file is damaged: {error}") from None


def json_objects(text: TextIO) -> Iterator[tuple[int, JsonObject]]:
    """Yield each object with its line: of JSONL, of a JSON array, or of indented objects."""
    is_first = True
    for number, line in enumerate(lines_of(text), 1):
        if not (line := line.strip(_BLANK)):
            continue
        try:
            value = jsonio.loads_exact(_utf8(number, line))
        except json.JSONDecodeError as error:
            if is_first and line[0] in "[{" and (line[0] == "[" or error.pos == len(line)):
                yield from _spread_objects("".join(lines_of(text)))
                return
            raise InputError(
                number, f"this is not JSON: {error.msg}, column {error.colno}"
            ) from None
        is_first = False
        for item in value if isinstance(value, list) else [value]:
            yield number, _object(number, item)


def _spread_objects(text: str) -> Iterator[tuple[int, JsonObject]]:
    decoder = json.JSONDecoder()
    number, start, depth = 1, 0, 0
    while start < len(text):
        if text[start] in f"{_BLANK}[,]":
            depth += (text[start] == "[") - (text[start] == "]")
            end = start + 1
        else:
            try:
                _, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise InputError(error.lineno, f"this is not JSON: {error.msg}") from None
            yield number, _object(number, jsonio.loads_exact(_utf8(number, text[start:end])))
        number += text.count("\n", start, end)
        start = end
    if depth:
        raise InputError(number, "the array is not closed. The file may have been cut short")


def _utf8(number: int, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(number, "this is not UTF-8. Save the file as UTF-8") from None


def _object(number: int, value: Any) -> JsonObject:
    if not isinstance(value, dict):
        raise InputError(number, "expected a JSON object")
    return value
