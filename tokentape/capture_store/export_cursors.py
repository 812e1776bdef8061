"""What each export cursor has written.

A cursor is no position in time. It holds a mark for each trajectory, and whatever differs from its
mark is due, so the order in which changes reach the database cannot matter. A run adds pending
marks, which count only once its files are published. It compares only the marks that can differ
since the run before.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, StoreError, Write, batches
from tokentape.capture_store.locks import Mode
from tokentape.capture_store.queries import conditions
from tokentape.capture_store.schema import (
    export_cursors,
    export_marks,
    export_notes,
    trajectories,
    trajectory_aliases,
)
from tokentape.capture_store.tallies import last_departure
from tokentape.model import jsonio
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import Filters

_PAGE = 1000
_MOST_CHANGES = 20_000
_STATE = Fields("settings model pending checked")
_MARK = Fields("trajectory_id seen_revision written_revision advantage")


class CursorBusyError(StoreError):
    """Another export holds the cursor."""


@dataclass(slots=True)
class CursorState:
    settings: JsonObject | None = None
    """The format and filters of its runs, or None before the first."""
    model: str | None = None
    pending: JsonObject | None = None
    """The run that is under way, or that was when its process died."""
    checked: int = 0
    """The marks were right for all that had happened up to this revision."""


@dataclass(frozen=True, slots=True)
class ExportMark:
    trajectory_id: str
    seen_revision: int | None = None
    written_revision: int | None = None
    advantage: float | None = None


class Cursor:
    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self.state = CursorState()
        self._stored: bytes | None = None
        self._is_it = export_cursors.c.name == name
        self._is_pending = (export_marks.c.cursor_name == name) & (
            export_marks.c.pending == sa.true()
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, by a lock that ends with this process however it dies."""
        with self.database.lock(f"cursor {self.name}", Mode.TRY_EXCLUSIVE) as is_ours:
            if not is_ours:
                raise self._busy()
            with self.database.reading() as connection:
                self._stored = self._read(connection)
            if self._stored:
                self.state = CursorState(**_STATE.load(jsonio.loads(self._stored)))
            yield

    def save(self, marks: Sequence[ExportMark]) -> int:
        """Store `state` and pending marks. Return a revision that is higher than any so far."""
        by_id = {mark.trajectory_id: _MARK.dump(mark) for mark in marks}
        with self._writing() as write:
            if by_id:
                is_again = export_marks.c.trajectory_id.in_(by_id)
                write.connection.execute(export_marks.delete().where(self._is_pending, is_again))
                insert = export_marks.insert().values(cursor_name=self.name, pending=True)
                write.connection.execute(insert, list(by_id.values()))
        return write.revision

    def note(self, name: str) -> str | None:
        """Return what a published run has noted under this name."""
        query = sa.select(export_notes.c.value)
        query = query.filter_by(cursor_name=self.name, pending=False, name=name)
        with self.database.reading() as connection:
            value: str | None = connection.scalar(query)
        return value

    def notes_of(self, values: Sequence[str]) -> list[str]:
        """Return the names of the notes that have one of these values."""
        query = sa.select(export_notes.c.name).filter_by(cursor_name=self.name, pending=False)
        with self.database.reading() as connection:
            queries = (query.where(export_notes.c.value.in_(some)) for some in batches(values))
            return [name for each in queries for name in connection.scalars(each)]

    def save_notes(self, notes: Sequence[tuple[str, str | None]]) -> None:
        """Store pending notes, each once in a run. None removes one."""
        insert = export_notes.insert().values(cursor_name=self.name, pending=True)
        with self._writing() as write:
            write.connection.execute(insert, [{"name": n, "value": v} for n, v in notes])

    def changed(self, *, with_groups: bool) -> list[str] | None:
        """Return the trajectories whose marks can be outdated, oldest first, or None for any."""
        own, other = trajectories.c, trajectories.alias()
        is_new = other.c.revision > self.state.checked
        found = sa.select(own.created_at, own.id)
        parts = [found.where(own.revision > self.state.checked), found.where(own.stale)]
        # Two, since IS NOT DISTINCT FROM can use no index.
        for has_run in (True, False) if with_groups else ():
            groups = sa.select(other.c.run, other.c.group_name).where(is_new).distinct().subquery()
            is_same = (
                own.run == groups.c.run if has_run else own.run.is_(None) & groups.c.run.is_(None)
            )
            parts.append(
                found.join_from(
                    groups, trajectories, is_same & (own.group_name == groups.c.group_name)
                )
            )
        rows: set[tuple[int, str]] = set()
        with self.database.reading() as connection:
            if not self.state.checked or last_departure(connection) > self.state.checked:
                return None
            for part in parts:
                rows.update(map(tuple, connection.execute(part.limit(_MOST_CHANGES))))
                if len(rows) >= _MOST_CHANGES:
                    return None
        return [key for _, key in sorted(rows)]

    def end_run(self, *, published: bool) -> None:
        """Make the pending marks and notes count, or forget them."""
        run, self.state.pending = self.state.pending, None
        if published and run:
            self.state.settings, self.state.model = run["settings"], run["model"]
            self.state.checked = run.get("checked", 0)
        mark, pending = export_marks.c, export_marks.alias()
        with self._writing() as write:
            execute = write.connection.execute
            if published:
                newer = sa.select(pending.c.trajectory_id)
                newer = newer.filter_by(cursor_name=self.name, pending=True)
                older = export_marks.delete().filter_by(cursor_name=self.name, pending=False)
                execute(older.where(mark.trajectory_id.in_(newer)))
                kept = self._is_pending & mark.seen_revision.is_not(None)
                execute(export_marks.update().where(kept).values(pending=False))
            execute(export_marks.delete().where(self._is_pending))
            self._end_notes(write.connection, published=published)

    def _end_notes(self, connection: Connection, *, published: bool) -> None:
        note, own = export_notes.c, {"cursor_name": self.name}
        if published:
            newer = sa.select(export_notes.alias().c.name).filter_by(**own, pending=True)
            older = export_notes.delete().filter_by(**own, pending=False)
            connection.execute(older.where(note.name.in_(newer)))
            kept = export_notes.update().filter_by(**own, pending=True)
            connection.execute(kept.where(note.value.is_not(None)).values(pending=False))
        connection.execute(export_notes.delete().filter_by(**own, pending=True))

    def departed(
        self, filters: Filters, among: Sequence[str] | None, *, pending: bool
    ) -> Iterator[sa.Row[Any]]:
        """Yield the marked trajectories that no longer pass the filters, each with why."""
        key = export_marks.c.trajectory_id
        why = sa.case(
            (sa.exists().where(trajectories.c.id == key), "filtered"),
            (sa.exists().where(trajectory_aliases.c.alias == key), "merged"),
            else_="deleted",
        )
        query = sa.select(key, why.label("why")).where(
            export_marks.c.cursor_name == self.name,
            export_marks.c.pending == pending,
            export_marks.c.seen_revision.is_not(None),
            ~sa.exists().where(trajectories.c.id == key, *conditions(filters)),
        )
        if not pending:
            newer = export_marks.alias()
            is_newer = (newer.c.cursor_name == self.name) & (newer.c.trajectory_id == key)
            query = query.where(~sa.exists().where(is_newer, newer.c.pending == sa.true()))
        return _rows(self.database, query, [key], among)

    @contextmanager
    def _writing(self) -> Iterator[Write]:
        """A lock ends if its connection does, so each write checks that no run has taken over."""
        state = jsonio.dumps(_STATE.dump(self.state))
        with self.database.writing() as write:
            if self._read(write.connection) != self._stored:
                raise self._busy()
            write.connection.execute(export_cursors.delete().where(self._is_it))
            write.connection.execute(export_cursors.insert().values(name=self.name, state=state))
            yield write
        self._stored = state

    def _read(self, connection: Connection) -> bytes | None:
        query = sa.select(export_cursors.c.state).where(self._is_it)
        state: bytes | None = connection.scalar(query)
        return state

    def _busy(self) -> CursorBusyError:
        return CursorBusyError(f"Another export is running with the cursor {self.name!r}.")


def scan(
    database: Database, filters: Filters, cursor: str | None, among: Sequence[str] | None = None
) -> Iterator[sa.Row[Any]]:
    """Yield each trajectory that passes the filters, oldest first, beside the cursor's mark."""
    own, mark = trajectories.c, export_marks.c
    is_its = (
        (mark.cursor_name == cursor) & (mark.trajectory_id == own.id) & (mark.pending == sa.false())
    )
    query = (
        sa.select(own.id, own.created_at, own.updated_at, own.finished, own.revision)
        .add_columns(own.run, own.group_name, own.reward, own.stale)
        .add_columns(mark.seen_revision, mark.written_revision, mark.advantage)
        .outerjoin_from(trajectories, export_marks, is_its)
        .where(*conditions(filters))
    )
    return _rows(database, query, [own.created_at, own.id], among)


def _rows(
    database: Database,
    query: sa.Select[Any],
    key: list[sa.Column[Any]],
    among: Sequence[str] | None,
) -> Iterator[sa.Row[Any]]:
    """Yield the rows in the order of a key that ends with the id, or only those `among` some."""
    if among is None:
        yield from chain.from_iterable(database.pages(query, key, _PAGE))
    for ids in batches(among or ()):
        with database.reading() as connection:
            found = connection.execute(query.where(key[-1].in_(ids)).order_by(*key)).all()
        yield from found


def forget(write: Write, trajectory_ids: Sequence[str]) -> None:
    """Have every cursor leave what it wrote of these as it is, though they go from the store."""
    mark = export_marks.c
    is_theirs = mark.trajectory_id.in_(trajectory_ids)
    # Naming the whole primary key spares a scan of all marks.
    cursors = mark.cursor_name.in_(sa.select(export_cursors.c.name))
    write.connection.execute(
        export_marks.delete().where(cursors, mark.pending.in_([False, True]), is_theirs)
    )
