"""Reading rewards from CSV or JSONL. What could mean two things is an error, never a guess."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple, TextIO

from tokentape.formats.textfiles import InputError, json_objects, lines_of
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Spaces only ever group digits, and so does a mark that is followed by the other mark.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?:(?:([\s'])\d{3})+(?:[.,]\d+)?|(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+)"
)
_TO_ASCII = {ord("\N{MINUS SIGN}"): "-"} | {ord(c) + 0xFEE0: c for c in "0123456789+-.,"}
_WORDS = {"true": 1.0, "false": 0.0}


class IdKind(StrEnum):
    TRAJECTORY = "trajectory"
    RESPONSE = "response"
    EITHER = "trajectory or response"
    TURN = "exchange or response"


class _Columns(NamedTuple):
    ids: dict[str, IdKind]
    needed: str
    others: tuple[str, ...]


_OF_TRAJECTORIES = _Columns(
    {
        "trajectoryid": IdKind.TRAJECTORY,
        "trajectory": IdKind.TRAJECTORY,
        "responseid": IdKind.RESPONSE,
        "id": IdKind.EITHER,
    },
    "reward, and trajectory_id, response_id or id",
    ("reward", "run"),
)
_OF_TURNS = _Columns(
    dict.fromkeys(("exchangeid", "responseid", "id"), IdKind.TURN),
    "reward, and exchange_id, response_id or id",
    ("reward", "metadata"),
)

_Row = tuple[int, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Reward:
    line: int
    kind: IdKind
    id: str
    value: float | None
    """None where the file leaves it blank."""
    run: str | None = None
    metadata: JsonObject | None = None
    """Only of a turn."""


def read_rewards(text: TextIO, *, of_turns: bool = False) -> list[Reward]:
    known = _OF_TURNS if of_turns else _OF_TRAJECTORIES
    filled = (line.lstrip() for line in lines_of(text) if line.strip())
    opening = list(islice(filled, 2))
    if not opening:
        raise InputError(None, "the file is empty")
    rows: list[_Row]
    # JSON below a stray line is refused as JSON, where the message can name that line.
    if opening[0].startswith(("{", "[")) or opening[-1].startswith('{"'):
        delimiter = None
        objects = json_objects(text)
        rows = [(n, _by_column(n, list(row), [*row.values()], known)) for n, row in objects]
    else:
        lines = list(map(_with_legacy_letters, lines_of(text)))
        start, delimiter = _find_header(lines, known)
        rows = list(_table_rows(lines, start, delimiter, known))
    texts = [_plain(row["reward"]) for _, row in rows if isinstance(row.get("reward"), str)]
    has_commas = any("," in text and not _MAY_BE_THOUSANDS.fullmatch(text) for text in texts)
    has_points = any("." in text for text in texts)
    # Spreadsheets separate by semicolons exactly where the comma is the decimal mark.
    decimal_comma = has_commas or (delimiter == ";" and not has_points)
    return [
        Reward(
            n,
            *_id_of(n, row, known),
            _value(n, row, known, decimal_comma),
            _run_of(row),
            _metadata_of(n, row) if of_turns else None,
        )
        for n, row in rows
    ]


def _with_legacy_letters(line: str) -> str:
    """Excel's plain CSV is Windows-1252. An id read wrongly so would only be unknown."""
    raw = line.encode(errors="surrogateescape")
    return line if raw.decode(errors="replace") == line else raw.decode("cp1252", "replace")


def _column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _by_column(
    line: int, names: Sequence[str], values: Sequence[Any], known: _Columns
) -> dict[str, Any]:
    columns = list(map(_column, names))
    for column in (*known.others, *known.ids):
        if columns.count(column) > 1:
            raise InputError(line, f"{names[columns.index(column)]!r} is there twice")
    return dict(zip(columns, values, strict=False))


def _find_header(lines: list[str], known: _Columns) -> tuple[int, str]:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            columns = set(map(_column, line.split(delimiter)))
            if "reward" in columns and columns & known.ids.keys():
                return number, delimiter
    raise InputError(1, f"no header names the columns {known.needed}")


def _table_rows(lines: list[str], start: int, delimiter: str, known: _Columns) -> Iterator[_Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [cell.strip() for cell in next(reader)]
        width = max(n for n, name in enumerate(header, 1) if name)
        ended = reader.line_num
        for cells in reader:
            line, ended = start + ended + 1, reader.line_num
            spanned = lines[line - 1 : start + ended]
            if len(spanned) > 1 and "".join(spanned).count('"') % 2:
                raise InputError(line, "a quote is not closed")
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == header:
                continue
            if any(cells[width:]) or len(cells) > len(header) > width:
                advice = ". Put a decimal comma in quotes" if delimiter == "," else ""
                raise InputError(line, f"there are more cells than the header names{advice}")
            yield line, _by_column(start + 1, header, cells + [""] * width, known)
    except csv.Error as error:
        raise InputError(start + reader.line_num, str(error)) from None


def _id_of(line: int, row: dict[str, Any], known: _Columns) -> tuple[IdKind, str]:
    for column, kind in known.ids.items():
        name = row.get(column)
        if name not in (None, ""):
            if type(name) not in (str, int):
                raise InputError(line, f"the id {name!r} is no text")
            return kind, str(name)
    raise InputError(line, f"there is no id. A row needs {known.needed}")


def _run_of(row: dict[str, Any]) -> str | None:
    return None if row.get("run") in (None, "") else str(row["run"])


def _metadata_of(line: int, row: dict[str, Any]) -> JsonObject | None:
    if (given := row.get("metadata")) in (None, ""):
        return None
    with suppress(ValueError):
        if isinstance(value := jsonio.loads_exact(given) if type(given) is str else given, dict):
            return value
    raise InputError(line, 'the metadata is no JSON object, such as {"judge": "tests"}')


def _plain(number: str) -> str:
    """Spell a number in ASCII, without the thousands separators that can be nothing else."""
    number = number.strip().translate(_TO_ASCII)
    grouped = _GROUPED.fullmatch(number)
    return number.replace(next(filter(None, grouped.groups())), "") if grouped else number


def _value(line: int, row: dict[str, Any], known: _Columns, decimal_comma: bool) -> float | None:
    if "reward" not in row:
        raise InputError(line, f"there is no reward. A row needs {known.needed}")
    given = row["reward"]
    text = _plain(str(given))
    if given is None or not text:
        return None
    if isinstance(given, str):
        marked = text.replace(".", ",")
        if _MAY_BE_THOUSANDS.fullmatch(marked) and ("," in text) != decimal_comma:
            whole, decimal = marked.replace(",", ""), marked.replace(",", ".") + "0"
            raise InputError(line, f"the reward {given!r} is ambiguous. Write {whole} or {decimal}")
        text = text.replace(",", ".")
    value = float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.casefold(), math.nan)
    if not math.isfinite(value):
        raise InputError(line, f"the reward {given!r} is no plain, finite number")
    return value
