"""Stored records, and marking them as behind their exchanges."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.encoding.layout import (
    decode_head,
    decode_record,
    decode_split,
    encode_outlines,
    exchange_ids,
)
from tokentape.capture_store.encoding.sections import (
    Sections,
    apply_patch,
    make_patch,
    pack,
    unpack,
)
from tokentape.capture_store.images import Use, add_uses
from tokentape.capture_store.queries import StoredExchanges, conditions, fetch_exchanges
from tokentape.capture_store.schema import records, trajectories
from tokentape.capture_store.tallies import Lacking, note_lacking, replace_records
from tokentape.model import jsonio
from tokentape.model.names import column_text
from tokentape.model.record import LazyRecords, Record, RecordHead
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
    lacking: list[Lacking]
    """The models that would have more or better records with a tokenizer."""
    weight_versions: list[tuple[str | None, int]]
    """Each with the first time at which it was seen in use."""
    images: Sequence[Use] = ()
    """Those that were not cut out of their calls, as none were before schema 0004."""
    refusal: str | None = field(default=None, kw_only=True)
    """Why an imported conversation has no record."""


class Built(NamedTuple):
    """A trajectory with its records and exchanges, as they were at one moment."""

    trajectory: TrajectoryInfo
    records: LazyRecords
    exchanges: StoredExchanges


EVERY_RECORD = slice(None)
NO_RECORD = slice(0)


def fetch_built(
    connection: Connection, infos: Sequence[TrajectoryInfo], part: slice = EVERY_RECORD
) -> list[Built]:
    """Fetch stored records. Only those in `part` can be assembled, and have their exchanges."""
    rows = stored_rows(connection, [info.id for info in infos])
    only = None
    if part != EVERY_RECORD:
        only = {key for own in rows.values() for key in _Layouts(own).exchange_ids(part)}
    exchanges = fetch_exchanges(connection, list(rows), only)
    return [built_of(info, rows[info.id], exchanges[info.id]) for info in infos]


def stored_rows(connection: Connection, ids: Sequence[str]) -> dict[str, list[RecordRow]]:
    rows: dict[str, list[RecordRow]] = {key: [] for key in ids}
    owner, column = records.c.trajectory_id, records.c
    query = sa.select(owner, column.layout, column.token_count, column.loss_token_count)
    for row in connection.execute(query.where(owner.in_(ids)).order_by(owner, column.ordinal)):
        rows[row.trajectory_id].append(row._asdict())
    return rows


def read_draft(connection: Connection, draft: Draft) -> Built | None:
    """Return None if some of its calls have moved to another trajectory."""
    key = draft.trajectory.id
    exchanges = fetch_exchanges(connection, [key])[key]
    if all(name in exchanges for name in _Layouts(draft.rows).exchange_ids(EVERY_RECORD)):
        return built_of(draft.trajectory, draft.rows, exchanges)
    return None


def built_of(info: TrajectoryInfo, rows: list[RecordRow], exchanges: StoredExchanges) -> Built:
    tokens = sum(row["token_count"] for row in rows)
    layouts, info = _Layouts(rows), replace(info, record_count=len(rows), token_count=tokens)

    def assemble(ordinal: int) -> Record:
        sections = layouts.at(ordinal)
        return decode_record(sections, exchanges.together(exchange_ids(sections)))

    def head(ordinal: int) -> RecordHead:
        row = rows[ordinal]
        return decode_head(layouts.at(ordinal), row["token_count"], row["loss_token_count"])

    return Built(info, LazyRecords(info, len(rows), assemble, head), exchanges)


class _Layouts:
    """Each is a patch against the one before, so they are cheapest to read in order."""

    def __init__(self, rows: Sequence[RecordRow]) -> None:
        self._rows = rows
        self._applied = 0
        self._sections: Sections = {}

    def at(self, ordinal: int) -> Sections:
        if ordinal < self._applied - 1:
            self._applied, self._sections = 0, {}
        while self._applied <= ordinal:
            previous, self._sections = self._sections, {}
            for name, patch in unpack(self._rows[self._applied]["layout"]).items():
                apply_patch(buffer := bytearray(previous.get(name, b"")), patch)
                self._sections[name] = bytes(buffer)
            self._applied += 1
        return self._sections

    def exchange_ids(self, part: slice) -> set[str]:
        ordinals = range(len(self._rows))[part]
        return {key for ordinal in ordinals for key in exchange_ids(self.at(ordinal))}


def newest_split(connection: Connection, filters: Filters, kind: str) -> SplitReason | None:
    """Return a split of this kind. Its advice fits the options that the server has now."""
    query = sa.select(records.c.trajectory_id, records.c.ordinal).join(trajectories)
    query = query.where(records.c.split_kind == kind, *conditions(filters))
    newest = query.order_by(trajectories.c.updated_at.desc(), records.c.ordinal.desc()).limit(1)
    for key, ordinal in connection.execute(newest):
        rows = [{"layout": layout} for layout in _stored_layouts(connection, key)]
        return decode_split(_Layouts(rows).at(ordinal))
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
    note_lacking(write, draft.lacking)
    add_uses(write.connection, draft.images)
    values = _BUILT | {"build_error": column_text(draft.refusal)} if is_final else {}
    if is_final or not _has_current_records(current):
        values |= _replace(write, current, draft.rows, is_refused=bool(draft.refusal))
        values["weight_versions"] = jsonio.dumps(draft.weight_versions)
        values["truncated"] = draft.trajectory.truncated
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


def _replace(
    write: Write, current: sa.Row[Any], rows: list[RecordRow], *, is_refused: bool = False
) -> dict[str, Any]:
    """Put these records in place of the stored ones. Return what changes in the trajectory."""
    connection, key = write.connection, current.id
    values = {"record_count": len(rows), "built_revision": current.exchanges_revision}
    values["token_count"] = sum(row["token_count"] for row in rows)
    if differ := _stored_layouts(connection, key) != [row["layout"] for row in rows]:
        replace_records(write, [key], (row | {"trajectory_id": key} for row in rows))
    # Whoever got other records under this revision, or went on without any, must hear of these.
    was_built, had_error = current.built_revision == current.exchanges_revision, current.build_error
    is_other = was_built and (differ or (is_refused and not had_error))
    is_refused_again = was_built and is_refused
    was_missed = had_error and not (_has_current_records(current) or is_refused_again)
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


def _stored_layouts(connection: Connection, key: str) -> list[bytes]:
    query = sa.select(records.c.layout).filter_by(trajectory_id=key)
    return list(connection.scalars(query.order_by(records.c.ordinal)))
