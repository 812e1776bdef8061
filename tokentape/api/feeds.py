"""Routes over many trajectories. A feed's last cursor can be polled for what has changed since."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from pydantic import BaseModel
from sqlalchemy import Connection

from tokentape.api import schemas
from tokentape.api.parameters import (
    BAD_CURSOR,
    DEFAULT_LIMIT,
    Cursor,
    Filtered,
    Limit,
    Page,
    Store,
    decode_cursor,
    encode_cursor,
    only,
)
from tokentape.api.responses import Json, api_router, invalid, not_found, page
from tokentape.capture_store import queries
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.records import stale_ids
from tokentape.formats.registry import Format, FormatOptions, Shaper
from tokentape.formats.selection import Caveat, FormatError, Include, LeftOut, named
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import TrajectoryInfo

router = api_router()

_CATCH_UP_SECONDS = 5.0
_FORMAT_OPTIONS = ("format", "max_tokens", "include", "exclude", "scale_advantages")


class RowPage(BaseModel):
    data: list[schemas.Record | dict[str, Any]]
    next_cursor: str
    has_more: bool
    left_out: dict[LeftOut, int]
    caveats: dict[Caveat, int]


def _format_options(
    filters: Filtered,
    format: Format = Format.RECORDS,
    max_tokens: Annotated[int | None, Query(ge=1)] = None,
    include: Annotated[list[Include] | None, Query()] = None,
    exclude: Annotated[list[Caveat] | None, Query()] = None,
    scale_advantages: bool = False,
) -> FormatOptions:
    with _refusing():
        wanted, unwanted = frozenset(include or ()), frozenset(exclude or ())
        return FormatOptions(format, filters.model, max_tokens, wanted, scale_advantages, unwanted)


@router.get(
    "/records",
    response_model=RowPage,
    dependencies=[only("limit", "cursor", *_FORMAT_OPTIONS, filters=True)],
)
def feed_records(
    store: Store,
    filters: Filtered,
    options: Annotated[FormatOptions, Depends(_format_options)],
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Response:
    """List records, or a trainer's rows, in the order in which their trajectories last changed."""
    # `delivered` counts the trajectory's rows that earlier pages held, or is 0 after all.
    parts = decode_cursor(cursor, int, str, int, str, str, optional=1) or (0, "", 0, "")
    revision, name, delivered, model, *rest = parts
    verdicts = _read_verdicts(rest[0], delivered) if rest else ()
    shaper, found = Shaper(options, model or None), Page(limit)
    left_out: Counter[LeftOut] = Counter()
    caveats: Counter[Caveat] = Counter()
    has_more = False
    after = (revision, name)
    for source in store.records.changes(filters, options, after, again=bool(delivered)):
        if has_more := found.is_full:
            break
        revision, name = source.trajectory.revision, source.trajectory.id
        if (revision, name) != after:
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
    position = encode_cursor(revision, name, delivered, shaper.model or "", *rest)
    counts = {"left_out": named(left_out), "caveats": named(caveats)}
    return found.response(position, has_more=has_more, **counts)


def _write_verdicts(verdicts: list[bool]) -> str:
    """A bit for each record that was left out. With them, the next page can begin at its own."""
    return f"{sum(1 << ordinal for ordinal, is_kept in enumerate(verdicts) if not is_kept):x}"


def _read_verdicts(text: str, delivered: int) -> Iterable[bool]:
    try:
        bits = int(text, 16)
    except ValueError:
        raise invalid(BAD_CURSOR) from None
    return (not bits >> ordinal & 1 for ordinal in range(delivered + bits.bit_count()))


@router.get(
    "/groups",
    response_model=schemas.GroupPage,
    dependencies=[only("limit", "cursor", filters=True)],
)
def feed_groups(
    store: Store, filters: Filtered, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    """List whole groups that have a member passing the filters, in order of their last change."""
    position = decode_cursor(cursor, int, str) or (0, "")
    with store.database.reading() as connection:
        heads = queries.list_group_heads(connection, filters, position, limit + 1)
        groups = _groups(connection, [(head.run, head.group_name) for head in heads[:limit]])
    if groups:
        position = (heads[len(groups) - 1].revision, heads[len(groups) - 1].id)
    return page(groups, encode_cursor(*position), has_more=len(heads) > limit)


@router.get("/groups/{id:path}", response_model=schemas.Group, dependencies=[only("run")])
def get_group(store: Store, id: str, run: str | None = None) -> Json:
    """Get a group. `run` is needed where several runs use the name; an empty one means no run."""
    with store.database.reading() as connection:
        runs = queries.runs_of_group(connection, id) if run is None else [run or None]
        if len(runs) > 1:
            names = ", ".join(repr(name or "") for name in runs)
            raise invalid(f"Several runs have a group {id!r}. Pass run= with one of: {names}.")
        group = _groups(connection, [(runs[0], id)])[0] if runs else None
    if not group or not group["trajectories"]:
        raise not_found("group", id)
    return Json(group)


@router.get("/stats", response_model=schemas.Stats, dependencies=[only(filters=True)])
def get_stats(store: Store, filters: Filtered) -> Json:
    """Get totals. Records are first brought up to date, as far as a few seconds allow."""
    with store.database.reading() as connection:
        behind = stale_ids(connection, filters, limit=1000)
    store.records.catch_up(behind, _CATCH_UP_SECONDS)
    with store.database.reading() as connection:
        return Json(collect_stats(connection, filters))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise invalid(str(error)) from error


def _groups(connection: Connection, keys: list[tuple[str | None, str]]) -> list[JsonObject]:
    found = zip(keys, queries.members_of_groups(connection, keys), strict=True)
    return [_group(*key, members) for key, members in found]


def _group(run: str | None, name: str, members: list[TrajectoryInfo]) -> JsonObject:
    return {
        "id": name,
        "run": run,
        "revision": max((member.revision for member in members), default=0),
        "finished": all(member.finished for member in members),
        "trajectories": [member.to_json() for member in members],
    }
