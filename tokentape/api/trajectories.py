"""Routes for trajectories and what is in them."""

import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError
from sqlalchemy import Connection

from tokentape.api import schemas
from tokentape.api.parameters import (
    BAD_CURSOR,
    DEFAULT_LIMIT,
    PREPARE_SECONDS,
    Backend,
    Cursor,
    Filtered,
    Limit,
    Run,
    Store,
    body_parts,
    decode_cursor,
    only,
    paged,
    read_body,
)
from tokentape.api.responses import Json, api_router, invalid, not_found
from tokentape.capture_store import queries
from tokentape.capture_store.controls import changed_controls
from tokentape.capture_store.database import Write
from tokentape.capture_store.ingest.imports import Survey, import_trajectories
from tokentape.capture_store.naming import find_named, is_earlier_rollout, namesakes
from tokentape.capture_store.records import NO_RECORD, Built
from tokentape.capture_store.trajectories import (
    MAX_LABEL_BYTES,
    LabelError,
    claim,
    delete_trajectories,
    exchanges_named,
    set_labels,
    set_turn_labels,
)
from tokentape.formats.textfiles import InputError
from tokentape.importing.files import read_trajectories
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import check_name
from tokentape.model.record import Record
from tokentape.model.trajectory import Sort, TrajectoryInfo, finite
from tokentape.model.validating import cause_of, name_of
from tokentape.preserve.notes import upstream_request
from tokentape.tokenization.records import describe_history

# Escapes and indentation make a body larger than what it stores.
_MAX_BODY_BYTES = 8 * MAX_LABEL_BYTES


class TurnLabels(BaseModel):
    """What is left out stays as it is, and null removes. Metadata merges by key."""

    model_config = ConfigDict(extra="forbid", strict=True)

    reward: FiniteFloat | None = None
    metadata: dict[str, Any] | None = None


class Labels(TurnLabels):
    """What is left out stays as it is, and null removes. Metrics and metadata merge by key."""

    run: Annotated[str, name_of("run")] | None = None
    group: Annotated[str, name_of("group")] | None = None
    metrics: dict[str, bool | int | float | None] | None = None
    finished: bool = False


async def _read(request: Request, kind: type[TurnLabels]) -> dict[str, Any]:
    try:
        given = jsonio.loads_exact(await read_body(request, _MAX_BODY_BYTES))
    except ValueError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise invalid('The body must be a JSON object, such as {"reward": 1}.')
    try:
        labels = kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"][:2])) or "body"
        is_metric = place.startswith("metrics.")
        cause = "a metric is a number, a boolean or null" if is_metric else cause_of(problem)
        raise invalid(f"{place}: {cause}") from error
    return {name: getattr(labels, name) for name in labels.model_fields_set}


async def _labels(request: Request) -> dict[str, Any]:
    return await _read(request, Labels)


async def _turn_labels(request: Request) -> dict[str, Any]:
    return await _read(request, TurnLabels)


def _body_of(kind: type[TurnLabels]) -> JsonObject:
    content = {"application/json": {"schema": kind.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


Changes = Annotated[dict[str, Any], Depends(_labels)]
TurnChanges = Annotated[dict[str, Any], Depends(_turn_labels)]

_IfMatch = Annotated[
    str | None, Header(description="With `*`, a missing trajectory is not created.")
]

router = api_router()
_PAGED = [only("run", "limit", "cursor")]


@router.get(
    "/trajectories",
    response_model=schemas.TrajectoryPage,
    dependencies=[only("limit", "cursor", "sort", filters=True)],
)
def list_trajectories(
    store: Store,
    filters: Filtered,
    sort: Sort = Sort.TIME,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Response:
    """List trajectories, by default oldest first.

    `metadata.KEY`, `request_metadata.KEY`, `min_metric.KEY` and `max_metric.KEY` filter too.
    """
    after, value = _place_in(cursor, sort)
    pending = store.records.prepare(filters, PREPARE_SECONDS, sort).pending
    with store.database.reading() as connection:
        found = queries.list_trajectories(
            connection, filters, sort=sort, after=after, value=value, limit=limit + 1
        )

    def place(info: TrajectoryInfo) -> tuple[int | str, ...]:
        order = () if sort is Sort.TIME else (sort.value, str(sort.value_of(info)))
        return info.created_at, info.id, *order

    return paged(found, limit, place, TrajectoryInfo.to_json, pending=pending)


def _place_in(cursor: str | None, sort: Sort) -> tuple[queries.Position | None, float]:
    if sort is Sort.TIME or not cursor:
        return decode_cursor(cursor, int, str), 0
    created_at, key, made_for, value = decode_cursor(cursor, int, str, str, str)
    with suppress(ValueError):
        if made_for == sort:
            return (created_at, key), sort.last if value == str(sort.last) else finite(value)
    raise invalid(BAD_CURSOR)


@router.get("/trajectories/{id}", response_model=schemas.Trajectory)
def get_trajectory(store: Store, id: str, run: Run = None) -> Json:
    with store.database.reading() as connection:
        info = _existing(connection, id, run)
    is_behind = info.record_count is None
    return Json((_built(store, id, run, NO_RECORD).trajectory if is_behind else info).to_json())


@router.patch("/trajectories/{id}", response_model=schemas.Labelled, openapi_extra=_body_of(Labels))
def update_trajectory(
    changes: Changes, store: Store, id: str, run: Run = None, if_match: _IfMatch = None
) -> Json:
    """Set a trajectory's labels, creating it if need be."""
    try:
        check_name("trajectory", id)
    except ValueError as error:
        raise invalid(f"Invalid id: {error}.") from error
    try:
        with store.database.writing() as write:
            before = [row.id for row in namesakes(write.connection, id)]
            # A name's only trajectory can be given another run. Among several, the run picks.
            if run is None and len(before) > 1:
                run = changes.get("run")
            found = _to_label(write, id, run, changes, must_exist=if_match is not None)
            key = set_labels(write, found, changes)
            (info,) = queries.get_trajectories(write.connection, [key])
            return Json(info.to_json() | {"created": key not in before})
    except LabelError as error:
        raise invalid(f"{error}.") from error


def _to_label(
    write: Write, name: str, run: str | None, changes: dict[str, Any], *, must_exist: bool
) -> str:
    label = changes.get("run")
    if (row := find_named(write.connection, name, run)) is None:
        if must_exist:
            raise HTTPException(412, not_found("trajectory", name, run).detail)
        return claim(write, name, run, is_asked=True)
    if run is None and label and len(changes) > 1 and is_earlier_rollout(row, label):
        raise HTTPException(
            409,
            f"{name!r} is a finished or rewarded rollout of the run {row.run or row.named_run!r}. "
            f"Say which run's you mean with ?run= (in_run= in Python): {label!r} for a new one, "
            "or its own to move it.",
        )
    if run and not (row.named_run or row.exchanges_revision) and changes.get("run", run) == run:
        return claim(write, name, run)  # From here on, no other run's calls take it up.
    return str(row.id)


@router.delete("/trajectories/{id}", status_code=204)
def remove_trajectory(store: Store, id: str, run: Run = None) -> Response:
    with store.database.writing() as write:
        delete_trajectories(write, [_id_of(write.connection, id, run)])
        had_pins = changed_controls(write.connection, write.revision - 1)[0]
    if had_pins:  # Or a new rollout under the same id might still get them.
        store.cluster.wait_for(write.revision)
    return Response(status_code=204)


@router.get(
    "/trajectories/{id}/exchanges", response_model=schemas.ExchangePage, dependencies=_PAGED
)
def list_exchanges(
    store: Store, id: str, run: Run = None, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Response:
    after = decode_cursor(cursor, int, str)
    with store.database.reading() as connection:
        found = queries.page_of_exchanges(connection, _id_of(connection, id, run), after, limit + 1)
    return paged(list(found), limit, found.position, lambda key: found[key].to_json())


@router.get("/trajectories/{id}/records", response_model=schemas.RecordPage, dependencies=_PAGED)
def list_records(
    store: Store, id: str, run: Run = None, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Response:
    return _page_of_records(store, id, run, limit, cursor, lambda record, _: record.to_json())


@router.get("/trajectories/{id}/histories", response_model=schemas.HistoryPage, dependencies=_PAGED)
def list_histories(
    store: Store, id: str, run: Run = None, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Response:
    """List the conversation behind each record, as Chat messages."""
    return _page_of_records(store, id, run, limit, cursor, describe_history)


@router.get("/exchanges/{id:path}", response_model=schemas.ExchangeDetail)
def get_exchange(store: Store, id: str) -> Json:
    """Get an exchange by its id, or by the response id that the agent saw."""
    with store.database.reading() as connection:
        exchange = queries.get_exchange(connection, id)
    if exchange is None:
        raise not_found("exchange", id)
    return Json(exchange.to_json() | {"upstream_request": upstream_request(exchange)})


@router.patch(
    "/exchanges/{id:path}",
    response_model=schemas.TurnLabels,
    dependencies=[only()],
    openapi_extra=_body_of(TurnLabels),
)
def update_exchange(changes: TurnChanges, store: Store, id: str) -> Json:
    """Set one turn's reward and metadata, by our id or by the response id that the agent saw."""
    try:
        with store.database.writing() as write:
            if not (found := exchanges_named(write.connection, id)):
                raise not_found("exchange", id)
            if len(found) > 1:
                raise HTTPException(
                    409, f"{len(found)} calls have the response id {id!r}. Use ours."
                )
            return Json(set_turn_labels(write, found[0].id, changes))
    except LabelError as error:
        raise invalid(f"{error}.") from error


def _id_of(connection: Connection, name: str, run: str | None) -> str:
    if row := find_named(connection, name, run):
        return str(row.id)
    raise not_found("trajectory", name, run)


def _existing(connection: Connection, name: str, run: str | None) -> TrajectoryInfo:
    if info := queries.get_trajectory(connection, _id_of(connection, name, run)):
        return info
    raise not_found("trajectory", name, run)


def _page_of_records(
    store: Backend,
    name: str,
    run: str | None,
    limit: int,
    cursor: str | None,
    to_json: Callable[[Record, Mapping[str, Exchange]], JsonObject],
) -> Response:
    (start,) = decode_cursor(cursor, int) or (0,)
    built = _built(store, name, run, slice(start, start + limit))
    rest = range(start, len(built.records))
    return paged(
        rest, limit, lambda n: (n + 1,), lambda n: to_json(built.records[n], built.exchanges)
    )


def _built(store: Backend, name: str, run: str | None, part: slice) -> Built:
    with store.database.reading() as connection:
        key = _id_of(connection, name, run)
    if built := store.records.read(key, part):
        return built
    raise not_found("trajectory", name)


_MAX_IMPORT_BYTES = 1 << 30
_IMPORT_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/jsonl": {"schema": {"type": "string"}}},
    }
}


async def _spooled(request: Request) -> AsyncIterator[Any]:
    with tempfile.TemporaryFile() as file:
        too_large = "The body is larger than 1 GiB. Send it in parts."
        async for part in body_parts(request, _MAX_IMPORT_BYTES, too_large):
            file.write(part)
        file.seek(0)
        yield file


@router.post(
    "/import", dependencies=[only()], response_model=schemas.Imported, openapi_extra=_IMPORT_BODY
)
def import_lines(store: Store, body: Annotated[Any, Depends(_spooled)]) -> Json:
    """Store a dump, chats or ATIF, as JSON lines or Parquet. A call that is stored is skipped."""
    try:
        with closing(Survey()) as survey:
            survey.read(read_trajectories(body, {}))
            lines = ((place, read()) for place, read in read_trajectories(body, {}))
            result = asdict(import_trajectories(store.database, lines, survey))
        result["unread"] = dict(survey.unread)
        return Json({name: value for name, value in result.items() if value != {}})
    except InputError as error:
        raise invalid(f"The body cannot be imported: {str(error).removesuffix('.')}.") from error
