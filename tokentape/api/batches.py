"""Routes for one group, and for batches of complete groups."""

import asyncio
import time
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import Header, Request, Response
from pydantic import AfterValidator, Field
from sqlalchemy import Connection
from starlette.concurrency import run_in_threadpool

from tokentape.api import schemas
from tokentape.api.parameters import (
    DEFAULT_LIMIT,
    YEAR_SECONDS,
    Backend,
    Body,
    Cursor,
    Limit,
    Page,
    RunOrEmpty,
    SmallJsonRoute,
    Store,
    UnsyncedStore,
    decode_cursor,
    only,
    paged,
)
from tokentape.api.responses import Json, api_router, error_response, invalid, not_found
from tokentape.api.rows import FORMAT_OPTIONS, ArrowPage, Formatted, RowPage, page_of_rows
from tokentape.capture_store import batches, groups
from tokentape.capture_store.queries import Position
from tokentape.formats.registry import ARROW
from tokentape.formats.selection import TrajectoryData
from tokentape.model import clock
from tokentape.model.clock import DAY_SECONDS
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import counted
from tokentape.model.validating import name_of
from tokentape.worker.batching import (
    NoCurrentVersionError,
    Order,
    TooFewError,
    members_of,
    take_batch,
)

router = api_router(route_class=SmallJsonRoute)


_MOST = 100_000
_POLL_SECONDS = 0.2
_RESTS_PER_LOOK = 4

BatchName = Annotated[str, name_of("batch")]


def _moment(given: float | str | None) -> int | None:
    if given is None or isinstance(given, str):
        return None if given is None else clock.from_iso(given)
    if not 0 <= given <= YEAR_SECONDS:
        raise ValueError("a number is seconds from now, up to a year; give a time as ISO 8601")
    return clock.now() + int(given * clock.SECOND)


class GroupSettings(Body):
    """What is left out stays as it is, and null removes."""

    size: Annotated[int, Field(ge=1, le=_MOST)] | None = None
    deadline: Annotated[float | str | None, AfterValidator(_moment)] = Field(
        default=None, description="Seconds from now, or an ISO 8601 time."
    )


class BatchRequest(Body):
    run: Annotated[str, name_of("run")] | None = None
    groups: int = Field(ge=1, le=_MOST, description="How many complete groups to take.")
    max_staleness: Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="In weight versions, from a group's oldest token."
    )
    skip_equal_rewards: bool = False
    wait: float = Field(
        default=0, ge=0, le=DAY_SECONDS, description="Seconds to wait for the groups."
    )


@router.get("/groups/{id:path}", response_model=schemas.Group, dependencies=[only("run")])
def get_group(store: Store, id: str, run: str | None = None) -> Json:
    """Get a group. `run` is needed where several runs use the name; an empty one means no run."""
    groups.expire_groups(store.database)
    with store.database.reading() as connection:
        (group,) = groups.read_groups(connection, [(_run_of(connection, id, run), id)])
    if not (group.members or group.settings):
        raise not_found("group", id)
    return Json(group.to_json())


@router.patch("/groups/{id:path}", response_model=schemas.Group, dependencies=[only("run")])
def update_group(
    store: Store, id: Annotated[str, name_of("group")], body: GroupSettings, run: RunOrEmpty = None
) -> Json:
    """Say when a group is complete. It needs no member yet."""
    changes = {name: getattr(body, name) for name in body.model_fields_set}
    groups.expire_groups(store.database)
    with store.database.writing() as write:
        run = _run_of(write.connection, id, run)
        groups.set_group(write, run, id, changes)
        return Json(groups.read_groups(write.connection, [(run, id)])[0].to_json())


def _run_of(connection: Connection, group: str, run: str | None) -> str | None:
    runs = groups.runs_of_group(connection, group) if run is None else [run or None]
    if len(runs) > 1:
        names = ", ".join(repr(name or "") for name in runs)
        raise invalid(f"Several runs have a group {group!r}. Pass run= with one of: {names}.")
    return runs[0] if runs else None


@router.put("/batches/{name}", response_model=schemas.Batch, dependencies=[only()])
async def put_batch(request: Request, store: Store, name: BatchName, body: BatchRequest) -> Json:
    """Take complete groups, or none and a 409 if there are too few. A name is taken only once."""
    order = Order(name, body.run, body.groups, body.max_staleness, body.skip_equal_rewards)
    deadline = time.monotonic() + body.wait
    while True:
        began = time.monotonic()
        try:
            return _if_as_ordered(await run_in_threadpool(take_batch, store.records, order), order)
        except NoCurrentVersionError:
            raise invalid(
                "max_staleness counts from the current weight version, and none is set. Give it "
                "to /resume or /weight-version (resume or set_weight_version in Python)."
            ) from None
        except TooFewError as error:
            now = time.monotonic()
            pause = max(_POLL_SECONDS, (now - began) * _RESTS_PER_LOOK)
            await asyncio.sleep(min(pause, deadline - now))
            # A trainer that has gone may come back at another step.
            if began >= deadline or await request.is_disconnected():
                return await run_in_threadpool(_too_few, store, order, error)


def _if_as_ordered(batch: JsonObject, order: Order) -> Json:
    if (batch["run"], len(batch["groups"])) == (order.run, order.groups):
        return Json(batch)
    has = f"{counted(len(batch['groups']), 'group')} of the run {batch['run']!r}"
    return error_response(409, f"The batch {order.name!r} has {has}. Use another name.")


def _too_few(store: Backend, order: Order, error: TooFewError) -> Json:
    with store.database.reading() as connection:
        counts = error.skipped | groups.count_unusable(connection, order.run)
    counts = {why: count for why, count in counts.items() if count}
    others = ", ".join(f"{count:,} {why}" for why, count in counts.items()) or "none"
    message = (
        f"The run {order.run!r} has {error.usable:,} of the {counted(order.groups, 'group')} "
        f"that {order.name!r} needs, so none was taken. Others in no batch: {others}."
    )
    problem = {"type": "too_few_groups", "message": message}
    return Json({"error": problem | {"usable": error.usable, "skipped": counts}}, 409)


@router.get(
    "/batches", response_model=schemas.BatchPage, dependencies=[only("run", "limit", "cursor")]
)
def list_batches(
    store: UnsyncedStore,
    run: RunOrEmpty = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Response:
    """List batches, oldest first."""
    (after,) = decode_cursor(cursor, int) or (0,)
    with store.database.reading() as connection:
        found = batches.list_batches(connection, run, after, limit + 1)
    return paged(found, limit, lambda batch: (batch[0],), lambda batch: batch[1])


@router.get("/batches/{name}", response_model=schemas.Batch, dependencies=[only()])
def get_batch(store: UnsyncedStore, name: str) -> Json:
    return Json(_existing(store, name))


@router.delete("/batches/{name}", status_code=204, dependencies=[only()])
def remove_batch(store: UnsyncedStore, name: str) -> Response:
    """Delete a batch, which frees its groups for another."""
    with store.database.writing() as write:
        if not batches.delete_batch(write, name):
            raise not_found("batch", name)
    return Response(status_code=204)


_AS_ARROW: dict[int | str, Any] = {
    200: {"content": {ARROW: {"schema": {"type": "string", "format": "binary"}}}}
}


@router.get(
    "/batches/{name}/rows",
    response_model=RowPage,
    responses=_AS_ARROW,
    dependencies=[only("limit", "cursor", "model", *FORMAT_OPTIONS)],
)
def list_batch_rows(
    store: UnsyncedStore,
    name: str,
    options: Formatted,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """List a batch's rows as they were when it was taken, group by group."""
    batch = _existing(store, name)

    def sources(after: Position, again: bool) -> Iterator[tuple[Position, TrajectoryData]]:
        if after[1] not in ("", batch["created_at"]):
            raise invalid(f"cursor: the batch {name!r} has been deleted and taken anew since.")
        start = after[0] + bool(after[1] and not again)
        for position, source in members_of(store.database, batch, options, start):
            yield (position, batch["created_at"]), source

    found = ArrowPage(limit, options) if ARROW in accept else Page(limit)
    return page_of_rows(found, options, cursor, sources)


def _existing(store: Backend, name: str) -> JsonObject:
    with store.database.reading() as connection:
        if batch := batches.find_batch(connection, name):
            return batch
    raise not_found("batch", name)
