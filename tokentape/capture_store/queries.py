"""Reading trajectories, groups and exchanges."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.encoding.bodies import BodyReader
from tokentape.capture_store.schema import (
    exchanges,
    trajectories,
    trajectory_metrics,
    trajectory_tags,
)
from tokentape.capture_store.search import IS_UNINDEXED, search_conditions
from tokentape.capture_store.trajectories import find_row, load_labels, metric_tag, tag_of
from tokentape.model.exchange import Exchange, GroupedBy, Protocol, Status
from tokentape.model.names import column_text, model_prefix
from tokentape.model.trajectory import Filters, Sort, TrajectoryInfo

Position = tuple[int, str]
"""A place in a listing: the value that it is ordered by, and an id to break ties."""

IS_UNBUILT = trajectories.c.stale & (
    trajectories.c.built_revision < trajectories.c.exchanges_revision
)

_LENGTH = sa.case((trajectories.c.record_count > 0, trajectories.c.token_count))
_Then = Mapping[str, Mapping[str, Any]]
_EXCHANGE_ORDER = (exchanges.c.started_at, exchanges.c.id)


def get_trajectory(connection: Connection, name: str) -> TrajectoryInfo | None:
    row = find_row(connection, name)
    return describe(connection, [row])[0] if row else None


def get_trajectories(connection: Connection, ids: Sequence[str]) -> list[TrajectoryInfo]:
    query = trajectories.select().where(trajectories.c.id.in_(ids))
    return describe(connection, connection.execute(query).all())


def list_trajectories(
    connection: Connection,
    filters: Filters,
    *where: sa.ColumnElement[bool],
    sort: Sort = Sort.TIME,
    after: Position | None = None,
    value: float = 0,
    limit: int | None = None,
) -> list[TrajectoryInfo]:
    """`after` has the time and id of the last one before, and `value` its `Sort.value_of`."""
    own = trajectories.c
    key: list[sa.ColumnElement[Any]] = [own.created_at, own.id]
    place = list(as_row(after).clauses) if after else []
    if sort.by is not Sort.TIME:
        known = own.reward if sort.by is Sort.REWARD else sa.case((~own.stale, _LENGTH))
        key.insert(0, sa.func.coalesce(known, sa.literal(sort.last, sa.Double)))
        place.insert(0, sa.literal(value, sa.Double))
    query = trajectories.select().where(*conditions(filters), *where)
    if after:
        ours, theirs = sa.tuple_(*key), sa.tuple_(*place)
        query = query.where(ours < theirs if sort.descends else ours > theirs)
    query = query.order_by(*(part.desc() if sort.descends else part for part in key))
    return describe(connection, connection.execute(query.limit(limit)).all())


def changes(database: Database, filters: Filters, after: Position) -> Iterator[list[Position]]:
    """Yield pages of trajectories' revisions and ids, in the order of their last change."""
    key = (trajectories.c.revision, trajectories.c.id)
    query = sa.select(*key).where(*conditions(filters))
    for page in database.pages(query, key, 200, after):
        yield [(row.revision, row.id) for row in page]


class StoredExchanges(Mapping[str, Exchange]):
    """Exchanges by id, oldest first: fetched as they are stored, and unpacked when asked for.

    Each holds the conversation so far, so only those that were last unpacked are kept.
    """

    def __init__(
        self, rows: Iterable[sa.Row[Any]], bodies: BodyReader, then: _Then | None = None
    ) -> None:
        """`then` has, for each exchange, earlier values of what can change."""
        self._rows, self._bodies, self._then = {row.id: row for row in rows}, bodies, then
        self._last: dict[str, Exchange] = {}

    @classmethod
    def fetch(
        cls, connection: Connection, rows: Sequence[sa.Row[Any]], then: _Then | None = None
    ) -> "StoredExchanges":
        return cls(rows, BodyReader(connection, [row.id for row in rows]), then)

    def together(self, ids: Sequence[str]) -> dict[str, Exchange]:
        """Unpack several, which then share the memory of what they repeat."""
        if not self._last.keys() >= set(ids):
            self._last = dict(zip(ids, self._bodies.exchanges(ids), strict=True))
            for key, exchange in self._last.items():
                # Linking may have changed these since the body was written.
                row = self._rows[key]
                exchange.trajectory_id, exchange.parent_id = row.trajectory_id, row.parent_id
                exchange.grouped_by = GroupedBy(row.grouped_by)
                exchange.grouping_tie = row.grouping_tie
                exchange.reward, exchange.metadata = row.reward, load_labels(row.metadata)
                for name, value in self._then[key].items() if self._then else ():
                    setattr(exchange, name, value)
        return self._last

    def values(self) -> ValuesView[Exchange]:
        self._last = {}
        return self.together(list(self._rows)).values()

    def position(self, key: str) -> Position:
        return self._rows[key].started_at, key

    def __getitem__(self, key: str) -> Exchange:
        return (self._last if key in self._last else self.together([key]))[key]

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def page_of_exchanges(
    connection: Connection,
    trajectory_id: str,
    after: Position | None = None,
    limit: int | None = None,
) -> StoredExchanges:
    query = exchanges.select().where(exchanges.c.trajectory_id == trajectory_id)
    rows = connection.execute(page_of(query, _EXCHANGE_ORDER, after, limit)).all()
    return StoredExchanges.fetch(connection, rows)


def list_exchanges(
    connection: Connection,
    trajectory_id: str,
    after: Position | None = None,
    limit: int | None = None,
) -> list[Exchange]:
    return list(page_of_exchanges(connection, trajectory_id, after, limit).values())


def fetch_exchanges(
    connection: Connection, trajectory_ids: Sequence[str], only: Container[str] | None = None
) -> dict[str, StoredExchanges]:
    """Fetch the exchanges of several trajectories, or `only` those with these ids."""
    query = exchanges.select().where(exchanges.c.trajectory_id.in_(trajectory_ids))
    found = connection.execute(query.order_by(*_EXCHANGE_ORDER))
    rows = [row for row in found if only is None or row.id in only]
    bodies = BodyReader(connection, [row.id for row in rows])
    return {
        key: StoredExchanges((row for row in rows if row.trajectory_id == key), bodies)
        for key in trajectory_ids
    }


def get_exchange(connection: Connection, name: str) -> Exchange | None:
    """Return the exchange with this id, or else the latest with this response id."""
    for column in (exchanges.c.id, exchanges.c.response_id):
        query = exchanges.select().where(column == column_text(name))
        if row := connection.execute(
            query.order_by(exchanges.c.started_at.desc()).limit(1)
        ).first():
            return StoredExchanges.fetch(connection, [row])[row.id]
    return None


def conditions(filters: Filters) -> list[sa.ColumnElement[bool]]:
    column = trajectories.c
    comparisons = (
        (column.run.__eq__, column_text(filters.run)),
        (column.group_name.__eq__, column_text(filters.group)),
        (column.created_at.__ge__, filters.since),
        (column.created_at.__lt__, filters.until),
        (column.reward.__ge__, filters.min_reward),
        (column.reward.__le__, filters.max_reward),
        (column.finished.__eq__, filters.finished),
        (sa.type_coerce(_LENGTH, sa.BigInteger).__ge__, filters.min_length),
        (sa.type_coerce(_LENGTH, sa.BigInteger).__le__, filters.max_length),
    )
    found: list[sa.ColumnElement[bool]] = [
        compare(value) for compare, value in comparisons if value is not None
    ]
    if filters.model is not None:
        calls = exchanges.alias()  # The outer query may be over exchanges too.
        has_model = calls.c.model == column_text(filters.model)
        if (start := model_prefix(filters.model)) is not None:
            # LIKE would ignore case on SQLite.
            has_model = sa.func.substr(calls.c.model, 1, len(start)) == start
        found.append(column.id.in_(sa.select(calls.c.trajectory_id).where(has_model)))
    for key, value in filters.metadata:
        tagged = sa.select(trajectory_tags.c.trajectory_id).filter_by(tag=tag_of(key, value))
        found.append(column.id.in_(tagged))
    metric = trajectory_metrics.c
    measured = sa.exists().where(metric.trajectory_id == column.id)
    measured = measured.correlate_except(trajectory_metrics)
    for name, bound in filters.min_metric:
        found.append(measured.where(metric.tag == metric_tag(name), metric.value >= bound))
    for name, bound in filters.max_metric:
        found.append(measured.where(metric.tag == metric_tag(name), metric.value <= bound))
    return found + search_conditions(filters)


def is_unjudged(filters: Filters) -> sa.ColumnElement[bool]:
    """Whether the filters go by something that the worker has yet to bring up to date."""
    needs = ((filters.needs_index, IS_UNINDEXED), (filters.needs_records, IS_UNBUILT))
    return sa.or_(sa.false(), *(is_behind for is_needed, is_behind in needs if is_needed))


def describe(connection: Connection, rows: Sequence[sa.Row[Any]]) -> list[TrajectoryInfo]:
    """Complete rows of `trajectories` with what their exchanges add up to."""
    found = {
        row.id: TrajectoryInfo(
            id=row.id,
            run=row.run,
            group=row.group_name,
            reward=row.reward,
            metrics=load_labels(row.metrics),
            metadata=load_labels(row.metadata),
            finished=row.finished,
            has_gap=row.has_gap,
            revision=row.revision,
            created_at=row.created_at,
            updated_at=row.updated_at,
            record_count=None if row.stale else row.record_count,
            build_error=None if row.stale else row.build_error,
            name=row.name or row.id,
            set_aside=row.set_aside,
            truncated=None if row.stale else row.truncated,
            token_count=None if row.stale else row.token_count,
        )
        for row in rows
    }
    key = (exchanges.c.trajectory_id, exchanges.c.model, exchanges.c.grouping_tie)
    totals = sa.select(*key, sa.func.count()).group_by(*key)
    for ids in batches(list(found)):
        for owner, model, tie, count in connection.execute(totals.where(key[0].in_(ids))):
            info = found[owner]
            info.exchange_count += count
            info.grouping_tie |= tie
            info.models = sorted({*info.models, model} - {None})
    return list(found.values())


def as_row(position: Position) -> sa.Tuple:
    """Return a position as the row value that a listing's key is compared with."""
    return sa.tuple_(sa.literal(position[0], sa.BigInteger), sa.literal(position[1], sa.Text))


def page_of(
    query: sa.Select[Any],
    key: tuple[sa.ColumnElement[Any], sa.ColumnElement[Any]],
    after: Position | None,
    limit: int | None,
) -> sa.Select[Any]:
    if after is not None:
        query = query.where(sa.tuple_(*key) > as_row(after))
    return query.order_by(*key).limit(limit)


def find_response(connection: Connection, response_id: str, caller: str) -> Exchange | None:
    query = sa.select(exchanges.c.id).filter_by(
        response_id=column_text(response_id),
        caller=caller,
        protocol=Protocol.RESPONSES.value,
        status=Status.COMPLETE.value,
    )
    found = connection.scalar(query.order_by(exchanges.c.started_at.desc()))
    return get_exchange(connection, found) if found else None
