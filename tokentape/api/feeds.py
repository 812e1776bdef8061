"""Routes over many trajectories. A feed's last cursor can be polled for what has changed since."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Query, Response

from tokentape.api import schemas
from tokentape.api.parameters import (
    DEFAULT_LIMIT,
    PREPARE_SECONDS,
    Cursor,
    Filtered,
    Limit,
    Page,
    Store,
    decode_cursor,
    encode_cursor,
    only,
)
from tokentape.api.responses import Json, api_router, page
from tokentape.api.rows import FORMAT_OPTIONS, Formatted, RowPage, page_of_rows
from tokentape.capture_store import groups
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.queries import Position
from tokentape.capture_store.records import stale_ids
from tokentape.formats.selection import TrajectoryData

router = api_router()

_CATCH_UP_SECONDS = 5.0


@router.get(
    "/records",
    response_model=RowPage,
    dependencies=[only("limit", "cursor", *FORMAT_OPTIONS, filters=True)],
)
def feed_records(
    store: Store,
    filters: Filtered,
    options: Formatted,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Response:
    """List records, or a trainer's rows, in the order in which their trajectories last changed."""

    def sources(after: Position, again: bool) -> Iterator[tuple[Position, TrajectoryData]]:
        for source in store.records.changes(filters, options, after, again=again):
            yield (source.trajectory.revision, source.trajectory.id), source

    return page_of_rows(Page(limit), options, cursor, sources)


@router.get(
    "/groups",
    response_model=schemas.GroupPage,
    dependencies=[only("limit", "cursor", "complete", filters=True)],
)
def feed_groups(
    store: Store,
    filters: Filtered,
    complete: Annotated[bool | None, Query(description="By its size or its deadline.")] = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Json:
    """List whole groups that have a member passing the filters, in order of their last change."""
    position = decode_cursor(cursor, int, str) or (0, "")
    groups.expire_groups(store.database)
    judged = store.records.prepare_fully(filters)
    with store.database.reading() as connection:
        changed = groups.changed_groups(connection, filters, complete, position, limit + 1)
        changed = [(place, key) for place, key in changed if place[0] <= judged]
        found = groups.read_groups(connection, [key for _, key in changed[:limit]])
    position = changed[len(found) - 1][0] if found else position
    items = (group.to_json() for group in found)
    return page(items, encode_cursor(*position), has_more=len(changed) > limit)


@router.get("/stats", response_model=schemas.Stats, dependencies=[only(filters=True)])
def get_stats(store: Store, filters: Filtered) -> Json:
    """Get totals. Records are first brought up to date, as far as a few seconds allow."""
    store.records.prepare(filters, PREPARE_SECONDS)
    with store.database.reading() as connection:
        behind = stale_ids(connection, filters, limit=1000)
    store.records.catch_up(behind, _CATCH_UP_SECONDS)
    with store.database.reading() as connection:
        return Json(collect_stats(connection, filters))
