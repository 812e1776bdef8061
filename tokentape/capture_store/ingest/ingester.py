"""Putting captured calls into SQL. A call that is already there is skipped."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, Write, batches
from tokentape.capture_store.encoding.bodies import BodyWriter
from tokentape.capture_store.ingest import linking
from tokentape.capture_store.naming import Row, namesakes_of, resolve_aliases
from tokentape.capture_store.schema import (
    exchange_bodies,
    exchanges,
    offered_keys,
    tombstones,
    trajectories,
)
from tokentape.capture_store.trajectories import claim, find_row, set_aside_of, touched
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Status
from tokentape.model.names import column_text, id_in_run, name_in


class Ingester:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._bodies = BodyWriter()

    def ingest(self, captures: Sequence[Capture], *, by_id: bool = False) -> int:
        """Store the calls, a batch to a transaction, and return how many were new.

        With `by_id`, each gives its trajectory's id, and not a name that runs may share.
        """
        count = 0
        for batch in batches(captures, 200):
            with self._database.writing() as write:
                if new := _not_yet_stored(write.connection, batch):
                    self._store(write, new, (_owners_by_id if by_id else _owners)(write, new))
                count += len(new)
        return count

    def mark_gaps(self, names: Collection[tuple[str, str | None]]) -> None:
        """Note that the trajectory of each name and run lacks a call that its agent made."""
        with self._database.writing() as write:
            for name, run in names:
                is_it = trajectories.c.id == claim(write, name, run)
                change = trajectories.update().where(is_it).values(has_gap=True, **touched(write))
                write.connection.execute(change)

    def _store(self, write: Write, captures: list[Capture], named: dict[str, str]) -> None:
        """`named` has the trajectory's id for each exchange's."""
        connection = write.connection
        created = _upsert_trajectories(write, captures, named)
        connection.execute(exchanges.insert(), [_exchange_row(c, named) for c in captures])
        keys = [
            {"key": key, "exchange_id": c.exchange.id}
            for c in captures
            for key in set(c.links.reply_keys)
        ]
        if keys:
            connection.execute(offered_keys.insert(), keys)
        parents = linking.link(write, captures)

        based = []
        newest: dict[tuple[str, str | None], str] = {}
        for exchange in (capture.exchange for capture in captures):
            conversation = (named[exchange.id], exchange.thread)
            base = parents.get(exchange.id) or exchange.parent_id or newest.get(conversation)
            if base is None and conversation[0] not in created:
                base = _newest_stored(connection, conversation[0], exchange)
            based.append((exchange, base))
            newest[conversation] = exchange.id
        self._bodies.write(connection, based)


def _not_yet_stored(connection: Connection, captures: Sequence[Capture]) -> list[Capture]:
    by_id = {capture.exchange.id: capture for capture in captures}
    for key in connection.scalars(sa.select(exchanges.c.id).where(exchanges.c.id.in_(by_id))):
        del by_id[key]
    ids = {
        key: (c.exchange.trajectory_id, id_in_run(c.exchange.trajectory_id, c.run))
        for key, c in by_id.items()
    }
    is_theirs = tombstones.c.trajectory_id.in_({name for pair in ids.values() for name in pair})
    graves = {r.trajectory_id: r for r in connection.execute(tombstones.select().where(is_theirs))}
    alive = (
        capture
        for key, capture in by_id.items()
        if not any(
            capture.exchange.ended_at <= grave.deleted_at
            and (capture.run == grave.run or None in (capture.run, grave.run))
            for grave in filter(None, map(graves.get, ids[key]))
        )
    )
    return sorted(alive, key=lambda capture: capture.exchange.started_at)


def _owners_by_id(write: Write, captures: list[Capture]) -> dict[str, str]:
    ids = resolve_aliases(write.connection, {c.exchange.trajectory_id for c in captures})
    return {c.exchange.id: ids[c.exchange.trajectory_id] for c in captures}


def _owners(write: Write, captures: list[Capture]) -> dict[str, str]:
    """Return the id of each call's trajectory. One with a name of its own may not exist yet."""
    connection = write.connection
    wanted = dict.fromkeys((c.exchange.trajectory_id, c.run) for c in captures)
    runs = Counter(name for name, _ in wanted)
    stored = namesakes_of(connection, runs)
    buried = tombstones.c.trajectory_id
    spent = set(connection.scalars(sa.select(buried).where(buried.in_(runs))))
    ids = {}
    rows: dict[tuple[str, str | None], Row | None] = {}
    for key in wanted:
        name, run = key
        row = next((row for row in stored[name] if run and row.named_run == run), None)
        if run is None and runs[name] == len(stored[name]) == 1:
            row = stored[name][0]
        # The usual two cases take no query of their own.
        if row:
            ids[key], rows[key] = row.id, row
        elif runs[name] == 1 and not (stored[name] or name in spent or name_in(name)):
            ids[key] = name
        else:
            ids[key] = claim(write, name, run)
            rows[key] = find_row(connection, ids[key])
    owners = {}
    for capture in captures:
        exchange = capture.exchange
        row = rows.get(key := (exchange.trajectory_id, capture.run))
        # It was still running at the restart, or waited in a dead replica's journal.
        is_late = row and exchange.started_at < (row.restarted_at or 0)
        owners[exchange.id] = set_aside_of(write, row) if row and is_late else ids[key]
    return owners


def _upsert_trajectories(write: Write, captures: list[Capture], named: dict[str, str]) -> set[str]:
    """Create or touch the calls' trajectories, and return the ids of the new ones."""
    column = trajectories.c
    query = sa.select(column.id, column.run, column.named_run, column.group_name, column.created_at)
    query = query.add_columns(column.set_aside).where(column.id.in_(set(named.values())))
    found = write.connection.execute(query)
    stored = {row.id: row._asdict() for row in found}
    set_aside = {key for key, row in stored.items() if row.pop("set_aside")}
    rows: dict[str, dict[str, Any]] = {}
    for capture in captures:
        key = named[capture.exchange.id]
        blank = {"id": key, "created_at": clock.now()} | dict.fromkeys(
            ("run", "named_run", "group_name")
        )
        row = rows.setdefault(key, stored.get(key, blank) | touched(write, exchanges_changed=True))
        row["run"] = row["run"] or capture.run
        row["named_run"] = row["named_run"] or capture.run
        if key not in set_aside:
            row["group_name"] = row["group_name"] or capture.group
        row["created_at"] = min(row["created_at"], capture.exchange.started_at)
    if new := [row for key, row in rows.items() if key not in stored]:
        write.connection.execute(trajectories.insert(), new)
    if old := [row | {"key": key} for key, row in rows.items() if key in stored]:
        write.connection.execute(trajectories.update().where(column.id == sa.bindparam("key")), old)
    return rows.keys() - stored.keys()


def _exchange_row(capture: Capture, named: dict[str, str]) -> dict[str, Any]:
    exchange = capture.exchange
    # The relay's guess at an inferred parent counts only once `linking` has confirmed it.
    parent_id = None if linking.is_inferred(capture) else exchange.parent_id
    return {
        "id": exchange.id,
        "trajectory_id": named[exchange.id],
        "parent_id": parent_id,
        "succeeds_parent": parent_id is not None and exchange.status is Status.COMPLETE,
        "grouped_by": exchange.grouped_by.value,
        "grouping_tie": exchange.grouping_tie,
        "thread": column_text(exchange.thread),
        "origin": capture.origin,
        "caller": capture.caller,
        "protocol": exchange.protocol.value,
        "model": column_text(exchange.model),
        "status": exchange.status.value,
        "evidence_problem": column_text(exchange.evidence_problem),
        "response_id": column_text(exchange.response_id),
        "started_at": exchange.started_at,
        "ended_at": exchange.ended_at,
    }


def _newest_stored(connection: Connection, trajectory_id: str, like: Exchange) -> str | None:
    newest: str | None = connection.scalar(
        sa.select(exchanges.c.id)
        .join(exchange_bodies)
        .where(exchanges.c.trajectory_id == trajectory_id)
        .where(exchanges.c.thread == column_text(like.thread))
        .order_by(exchanges.c.started_at.desc())
        .limit(1)
    )
    return newest
