"""Routes for trajectories and what is in them."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from sqlalchemy import Connection

from tokentape.api.backend import Backend, Store
from tokentape.api.parameters import (
    DEFAULT_LIMIT,
    Cursor,
    Filtered,
    Limit,
    decode_cursor,
    only,
    paged,
)
from tokentape.api.responses import Json, invalid, not_found
from tokentape.capture_store import queries
from tokentape.capture_store.records import Built
from tokentape.capture_store.trajectories import delete_trajectory, set_labels
from tokentape.model.exchange import Exchange
from tokentape.model.names import check_name
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.conversations import describe_history

router = APIRouter()
_PAGED = [only("limit", "cursor")]


class Labels(BaseModel):
    """What is left out stays as it is, and null removes. Metrics and metadata merge by key."""

    model_config = ConfigDict(extra="forbid", strict=True)

    reward: Annotated[float, Field(allow_inf_nan=False)] | None = None
    run: Annotated[str, AfterValidator(lambda name: check_name("run", name))] | None = None
    group: Annotated[str, AfterValidator(lambda name: check_name("group", name))] | None = None
    metrics: dict[str, bool | int | float | None] | None = None
    metadata: dict[str, Any] | None = None
    finished: bool = False


@router.get("/trajectories", dependencies=[only("limit", "cursor", filters=True)])
def list_trajectories(
    store: Store, filters: Filtered, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    """List trajectories, oldest first. `metadata.KEY=VALUE` filters too."""
    after = decode_cursor(cursor, int, str)
    with store.database.reading() as connection:
        found = queries.list_trajectories(connection, filters, after=after, limit=limit + 1)
    return paged(found, limit, lambda info: (info.created_at, info.id), TrajectoryInfo.to_json)


@router.get("/trajectories/{id}")
def get_trajectory(store: Store, id: str) -> Json:
    with store.database.reading() as connection:
        info = _existing(connection, id)
    return Json((_built(store, id).trajectory if info.record_count is None else info).to_json())


@router.patch("/trajectories/{id}")
def update_trajectory(store: Store, id: str, labels: Labels) -> Json:
    """Set a trajectory's labels, creating it if need be."""
    try:
        check_name("trajectory", id)
    except ValueError as error:
        raise invalid(f"Invalid id: {error}.") from error
    changes = {name: getattr(labels, name) for name in labels.model_fields_set}
    with store.database.writing() as write:
        return Json(_existing(write.connection, set_labels(write, id, changes)).to_json())


@router.delete("/trajectories/{id}", status_code=204)
def remove_trajectory(store: Store, id: str) -> Response:
    with store.database.writing() as write:
        if not delete_trajectory(write, id):
            raise not_found("trajectory", id)
    return Response(status_code=204)


@router.get("/trajectories/{id}/exchanges", dependencies=_PAGED)
def list_exchanges(
    store: Store, id: str, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    after = decode_cursor(cursor, int, str)
    with store.database.reading() as connection:
        found = queries.list_exchanges(connection, _existing(connection, id).id, after, limit + 1)
    return paged(
        found, limit, lambda exchange: (exchange.started_at, exchange.id), Exchange.to_json
    )


@router.get("/trajectories/{id}/records", dependencies=_PAGED)
def list_records(
    store: Store, id: str, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    (start,) = decode_cursor(cursor, int) or (0,)
    numbered = list(enumerate(_built(store, id).records, 1))[start:]
    return paged(numbered, limit, lambda item: (item[0],), lambda item: item[1].to_json())


@router.get("/trajectories/{id}/histories", dependencies=_PAGED)
def list_histories(
    store: Store, id: str, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Json:
    """List the conversation behind each record, as Chat messages."""
    (start,) = decode_cursor(cursor, int) or (0,)
    built = _built(store, id)
    with store.database.reading() as connection:
        found = queries.list_exchanges(connection, _existing(connection, id).id)
    exchanges = {exchange.id: exchange for exchange in found}
    numbered = list(enumerate(built.records, 1))[start:]
    return paged(
        numbered, limit, lambda item: (item[0],), lambda item: describe_history(item[1], exchanges)
    )


@router.get("/exchanges/{id}")
def get_exchange(store: Store, id: str) -> Json:
    """Get an exchange by its id, or by the response id that the agent saw."""
    with store.database.reading() as connection:
        exchange = queries.get_exchange(connection, id)
    if exchange is None:
        raise not_found("exchange", id)
    return Json(exchange.to_json() | {"upstream_request": exchange.upstream_request})


def _existing(connection: Connection, name: str) -> TrajectoryInfo:
    if info := queries.get_trajectory(connection, name):
        return info
    raise not_found("trajectory", name)


def _built(store: Backend, name: str) -> Built:
    if built := store.records.read(name):
        return built
    raise not_found("trajectory", name)
