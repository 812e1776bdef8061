"""Stored records, and marking them as behind their exchanges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.encoding.layout import decode_record, decode_split, encode_outlines
from tokentape.capture_store.encoding.sections import (
    Sections,
    apply_patch,
    make_patch,
    pack,
    unpack,
)
from tokentape.capture_store.queries import conditions, fetch_exchanges
from tokentape.capture_store.schema import records, trajectories
from tokentape.model.exchange import Exchange
from tokentape.model.names import column_text
from tokentape.model.record import Record, labelled
from tokentape.model.split import SplitReason
from tokentape.model.trajectory import Filters, TrajectoryInfo
from tokentape.tokenization.outlines import Outline

RecordRow = dict[str, Any]

_NO_LEASE: dict[str, Any] = {"leased_until": 0, "leases": 0}
_BUILT = _NO_LEASE | {"stale": False}


@dataclass(frozen=True, slots=True)
class Draft:
    """A trajectory's records as they are to be stored, and what it was like when they were made."""

    trajectory: TrajectoryInfo
    exchanges_revision: int
    rows: list[RecordRow]


@dataclass(slots=True)
class Built:
    """A trajectory with its records, as they were at one moment."""

    trajectory: TrajectoryInfo
    records: list[Record]

    def __post_init__(self) -> None:
        self.trajectory.record_count = len(self.records)
        self.records = labelled(self.records, self.trajectory)


class StoredRecords:
    """The records of some trajectories that are not stale: fetched together, assembled singly."""

    def __init__(self, connection: Connection, trajectory_ids: Sequence[str]) -> None:
        self._layouts = _stored_layouts(connection, trajectory_ids)
        self._exchanges_of = fetch_exchanges(connection, trajectory_ids)

    def of(self, trajectory_id: str) -> tuple[list[Record], dict[str, Exchange]]:
        """Return the records, and the exchanges by id."""
        exchanges = self._exchanges_of(trajectory_id)
        layouts = _unpatched(self._layouts[trajectory_id])
        return [decode_record(sections, exchanges) for sections in layouts], exchanges


def read_draft(connection: Connection, draft: Draft) -> Built | None:
    """Return None if some of its calls have moved to another trajectory."""
    exchanges = fetch_exchanges(connection, [key := draft.trajectory.id])(key)
    try:
        layouts = _unpatched([row["layout"] for row in draft.rows])
        found = [decode_record(sections, exchanges) for sections in layouts]
    except KeyError:
        return None
    return Built(replace(draft.trajectory), found)


def newest_split(connection: Connection, filters: Filters, kind: str) -> SplitReason | None:
    """Return a split of this kind. Its advice fits the options that the server has now."""
    query = sa.select(records.c.trajectory_id, records.c.ordinal).join(trajectories)
    query = query.where(records.c.split_kind == kind, *conditions(filters))
    newest = query.order_by(trajectories.c.updated_at.desc(), records.c.ordinal.desc()).limit(1)
    for key, ordinal in connection.execute(newest):
        layouts = _unpatched(_stored_layouts(connection, [key])[key])
        return decode_split(next(islice(layouts, ordinal, None)))
    return None


def to_rows(outlines: Sequence[Outline]) -> list[RecordRow]:
    """Encode records, which is best done before taking the write lock."""
    rows: list[RecordRow] = []
    previous: Sections = {}
    for outline, sections in zip(outlines, encode_outlines(outlines), strict=True):
        patches = {name: make_patch(previous.get(name, b""), s) for name, s in sections.items()}
        previous = sections
        split = outline.split_reason
        rows.append(
            {
                "ordinal": len(rows),
                "id": outline.id,
                "model": column_text(outline.model),
                "token_count": outline.runs.length,
                "loss_token_count": outline.loss_token_count,
                "split_kind": split.kind.value if split else None,
                "repeated_token_count": split.token if split else 0,
                "attribution_failure": column_text(outline.attribution_failure),
                "layout": pack(patches),
            }
        )
    return rows


def save_records(write: Write, draft: Draft, *, is_final: bool = True) -> bool:
    """Store a draft, unless its trajectory's exchanges have changed. Return whether they have not.

    One that is not final leaves the trajectory stale, and replaces no records of the same calls.
    """
    current = _row(write, key := draft.trajectory.id)
    if current is None or current.exchanges_revision != draft.exchanges_revision:
        _update(write, key, _NO_LEASE)
        return False
    values = _BUILT | {"build_error": None} if is_final else {}
    if is_final or not _has_current_records(current):
        values |= _replace(write, current, draft.rows)
    if values:
        _update(write, key, values)
    return True


def save_failure(write: Write, key: str, error: str) -> None:
    """Take a trajectory out of the queue. It keeps its records if its calls have not changed."""
    if (current := _row(write, key)) and current.stale:
        values = {} if _has_current_records(current) else _replace(write, current, [])
        _update(write, key, values | _BUILT | {"build_error": column_text(error)})


def has_current_records(connection: Connection, key: str) -> bool:
    """Whether it has records of the calls that it has now, even if they are to be built again."""
    row = connection.execute(trajectories.select().filter_by(id=key)).first()
    return row is not None and _has_current_records(row)


def _has_current_records(row: sa.Row[Any]) -> bool:
    return bool(row.built_revision == row.exchanges_revision and row.record_count)


def _replace(write: Write, current: sa.Row[Any], rows: list[RecordRow]) -> dict[str, Any]:
    """Put these records in place of the stored ones. Return what changes in the trajectory."""
    connection, key = write.connection, current.id
    values = {"record_count": len(rows), "built_revision": current.exchanges_revision}
    if differ := _stored_layouts(connection, [key])[key] != [row["layout"] for row in rows]:
        connection.execute(records.delete().where(records.c.trajectory_id == key))
        if rows:
            connection.execute(records.insert().values(trajectory_id=key), rows)
    # Whoever got other records under this revision, or went on without any, must hear of these.
    is_other = differ and current.built_revision == current.exchanges_revision
    was_missed = current.build_error is not None and not _has_current_records(current)
    return values | {"revision": write.revision} if is_other or was_missed else values


def _row(write: Write, key: str) -> sa.Row[Any] | None:
    return write.connection.execute(trajectories.select().filter_by(id=key)).first()


def _update(write: Write, key: str, values: dict[str, Any]) -> None:
    write.connection.execute(trajectories.update().filter_by(id=key).values(values))


def stale_ids(connection: Connection, filters: Filters, limit: int | None = None) -> list[str]:
    query = sa.select(trajectories.c.id).where(trajectories.c.stale, *conditions(filters))
    return list(connection.scalars(query.order_by(trajectories.c.updated_at).limit(limit)))


def mark_stale(write: Write, *where: sa.ColumnElement[bool]) -> None:
    write.connection.execute(trajectories.update().where(*where).values(stale=True))


def _stored_layouts(connection: Connection, ids: Sequence[str]) -> dict[str, list[bytes]]:
    owner, layouts = records.c.trajectory_id, {key: list[bytes]() for key in ids}
    query = sa.select(owner, records.c.layout).where(owner.in_(ids))
    for key, layout in connection.execute(query.order_by(owner, records.c.ordinal)):
        layouts[key].append(layout)
    return layouts


def _unpatched(layouts: list[bytes]) -> Iterator[Sections]:
    sections: Sections = {}
    for layout in layouts:
        previous, sections = sections, {}
        for name, patch in unpack(layout).items():
            buffer = bytearray(previous.get(name, b""))
            apply_patch(buffer, patch)
            sections[name] = bytes(buffer)
        yield sections
