"""Stored records, and marking them as behind their exchanges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


def save_records(
    write: Write, source: sa.Row[Any], rows: list[RecordRow], error: str | None
) -> int:
    """Store what was built from the trajectory row `source`, unless its exchanges have changed.

    Return the revision under which these records may be handed out.
    """
    connection, is_it = write.connection, trajectories.c.id == source.id
    current = connection.execute(trajectories.select().where(is_it)).first()
    values: dict[str, Any] = {"leased_until": 0, "leases": 0}
    revision: int = source.revision
    if current is not None and current.exchanges_revision == source.exchanges_revision:
        values |= {"stale": False, "record_count": len(rows), "build_error": column_text(error)}
        if _stored_layouts(connection, [source.id])[source.id] != [row["layout"] for row in rows]:
            connection.execute(records.delete().where(records.c.trajectory_id == source.id))
            if rows:
                connection.execute(records.insert().values(trajectory_id=source.id), rows)
            # Other records from the same exchanges: whoever has the old ones must hear of it.
            if current.built_revision == source.exchanges_revision:
                values["revision"] = write.revision
                revision = write.revision if current.revision == revision else revision
        values["built_revision"] = source.exchanges_revision
    connection.execute(trajectories.update().where(is_it).values(values))
    return revision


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
