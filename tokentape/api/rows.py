"""Pages of rows in a trainer's format, for the feed and for batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from pydantic import BaseModel

from tokentape.api import schemas
from tokentape.api.parameters import BAD_CURSOR, Page, decode_cursor, encode_cursor
from tokentape.api.responses import Uncopied, invalid
from tokentape.capture_store.queries import Position
from tokentape.formats.registry import ARROW, Format, FormatOptions, Shaper
from tokentape.formats.selection import Caveat, FormatError, Include, LeftOut, TrajectoryData, named
from tokentape.model.jsonio import JsonObject

FORMAT_OPTIONS = ("format", "max_tokens", "include", "exclude", "scale_advantages")

Sources = Callable[[Position, bool], Iterable[tuple[Position, TrajectoryData]]]
"""Gives the trajectories after a position, and with True the one at it again."""


class RowPage(BaseModel):
    data: list[schemas.Record | dict[str, Any]]
    next_cursor: str
    has_more: bool
    left_out: dict[LeftOut, int]
    caveats: dict[Caveat, int]


def _format_options(
    model: str | None = None,
    format: Format = Format.RECORDS,
    max_tokens: Annotated[int | None, Query(ge=1)] = None,
    include: Annotated[list[Include] | None, Query()] = None,
    exclude: Annotated[list[Caveat] | None, Query()] = None,
    scale_advantages: bool = False,
) -> FormatOptions:
    with _refusing():
        wanted, unwanted = frozenset(include or ()), frozenset(exclude or ())
        return FormatOptions(format, model, max_tokens, wanted, scale_advantages, unwanted)


Formatted = Annotated[FormatOptions, Depends(_format_options)]


class ArrowPage(Page):
    """The rows as an Arrow stream, with the rest of a page in its schema's metadata."""

    def __init__(self, limit: int, options: FormatOptions) -> None:
        super().__init__(limit)
        if not (columns := options.columns):
            cause = f"The format {options.format} has no fixed columns"
            raise invalid(f"{cause}, so it comes only as JSON.")
        from tokentape.formats import arrow  # pyarrow is slow to import.

        self._arrow, self._columns = arrow, columns
        self._rows: list[JsonObject] = []

    def _hold(self, item: JsonObject) -> int:
        self._rows.append(item)
        return self._size + self._arrow.size_of(item)

    def _written(self, rest: JsonObject) -> Response:
        return Uncopied(self._arrow.write_page(self._columns, self._rows, rest), media_type=ARROW)


def page_of_rows(
    found: Page, options: FormatOptions, cursor: str | None, sources: Sources
) -> Response:
    # `delivered` counts the trajectory's rows that earlier pages held, or is 0 after all.
    parts = decode_cursor(cursor, int, str, int, str, str, optional=1) or (0, "", 0, "")
    number, name, delivered, model, *rest = parts
    verdicts = _read_verdicts(rest[0], delivered) if rest else ()
    shaper = Shaper(options, model or None)
    left_out: Counter[LeftOut] = Counter()
    caveats: Counter[Caveat] = Counter()
    has_more = False
    after = last = (number, name)
    for position, source in sources(after, bool(delivered)):
        if has_more := found.is_full:
            break
        if (last := position) != after:
            delivered, verdicts = 0, ()
        with _refusing():
            shaped = shaper.shape(source, delivered, verdicts)
            while not found.is_full and (row := next(shaped.rows, None)):
                found.add(row)
                delivered += 1
        left_out += shaped.left_out
        caveats += shaped.caveats
        if has_more := shaped.has_more():
            rest = [_write_verdicts(shaped.verdicts)]
            break
        delivered, rest = 0, []
    counts = {"left_out": named(left_out), "caveats": named(caveats)}
    next_cursor = encode_cursor(*last, delivered, shaper.model or "", *rest)
    return found.response(next_cursor, has_more=has_more, **counts)


def _write_verdicts(verdicts: list[bool]) -> str:
    """A bit for each record that was left out. With them, the next page can begin at its own."""
    return f"{sum(1 << ordinal for ordinal, is_kept in enumerate(verdicts) if not is_kept):x}"


def _read_verdicts(text: str, delivered: int) -> Iterable[bool]:
    try:
        bits = int(text, 16)
    except ValueError:
        raise invalid(BAD_CURSOR) from None
    return (not bits >> ordinal & 1 for ordinal in range(delivered + bits.bit_count()))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise invalid(str(error)) from error
