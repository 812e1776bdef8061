"""Routes over many trajectories. A feed's last cursor can be polled for what has changed since."""

import time
from collections.abc import Iterator

from fastapi import APIRouter
from sqlalchemy import Connection

from tokentape.api.backend import Backend, Store
from tokentape.api.parameters import (
    DEFAULT_LIMIT,
    Cursor,
    Filtered,
    Limit,
    decode_cursor,
    encode_cursor,
    only,
)
from tokentape.api.responses import Json, invalid, not_found, page
from tokentape.capture_store import queries
from tokentape.capture_store.records import stale_ids
from tokentape.capture_store.stats import collect_stats
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import Record
from tokentape.model.trajectory import Filters

router = APIRouter()

_MAX_PAGE_TOKENS = 2_000_000
_CATCH_UP_SECONDS = 5.0


@router.get("/records", dependencies=[only("limit", "cursor", filters=True)])
def feed_records(
    store: Store, filters: Filtered, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    """List records in the order in which their trajectories last changed."""
    position = decode_cursor(cursor, int, str, int) or (0, "", 0)
    found: list[JsonObject] = []
    tokens = 0
    for after, record in _records_after(store, filters, *position):
        if len(found) == limit or tokens >= _MAX_PAGE_TOKENS:
            return page(found, encode_cursor(*position), has_more=True)
        found.append(record.to_json())
        position, tokens = after, tokens + len(record.token_ids)
    return page(found, encode_cursor(*position), has_more=False)


@router.get("/groups", dependencies=[only("limit", "cursor", filters=True)])
def feed_groups(
    store: Store, filters: Filtered, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    """List whole groups that have a member passing the filters, in order of their last change."""
    position = decode_cursor(cursor, int, str) or (0, "")
    with store.database.reading() as connection:
        heads = queries.list_group_heads(connection, filters, position, limit + 1)
        groups = [_group(connection, head.run, head.group_name) for head in heads[:limit]]
    if groups:
        position = (heads[len(groups) - 1].revision, heads[len(groups) - 1].id)
    return page(groups, encode_cursor(*position), has_more=len(heads) > limit)


@router.get("/groups/{id:path}", dependencies=[only("run")])
def get_group(store: Store, id: str, run: str | None = None) -> Json:
    """Get a group. `run` is needed where several runs use the name; an empty one means no run."""
    with store.database.reading() as connection:
        runs = queries.runs_of_group(connection, id) if run is None else [run or None]
        if len(runs) > 1:
            names = ", ".join(repr(name or "") for name in runs)
            raise invalid(f"Several runs have a group {id!r}. Pass run= with one of: {names}.")
        group = _group(connection, runs[0], id) if runs else None
    if not group or not group["trajectories"]:
        raise not_found("group", id)
    return Json(group)


@router.get("/stats", dependencies=[only(filters=True)])
def get_stats(store: Store, filters: Filtered) -> Json:
    """Get totals. Records are first brought up to date, as far as a few seconds allow."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    with store.database.reading() as connection:
        behind = stale_ids(connection, filters, limit=1000)
    for trajectory_id in behind:
        if time.monotonic() < deadline:
            store.records.build(trajectory_id)
    with store.database.reading() as connection:
        return Json(collect_stats(connection, filters))


def _records_after(
    store: Backend, filters: Filters, revision: int, trajectory_id: str, delivered: int
) -> Iterator[tuple[tuple[int, str, int], Record]]:
    """`delivered` counts the trajectory's records that earlier pages held, or is 0 after all."""
    unfinished = store.records.read(trajectory_id) if delivered else None
    if unfinished and unfinished.trajectory.revision == revision:
        yield from _numbered((revision, trajectory_id), unfinished.records, delivered)
    for position, built in store.records.changes(filters, (revision, trajectory_id)):
        yield from _numbered(position, built.records, 0)


def _numbered(
    position: tuple[int, str], records: list[Record], start: int
) -> Iterator[tuple[tuple[int, str, int], Record]]:
    for count, record in enumerate(records[start:], start + 1):
        yield (*position, count % len(records)), record


def _group(connection: Connection, run: str | None, name: str) -> JsonObject:
    members = queries.group_members(connection, run, name)
    return {
        "id": name,
        "run": run,
        "revision": max((member.revision for member in members), default=0),
        "finished": all(member.finished for member in members),
        "trajectories": [member.to_json() for member in members],
    }
