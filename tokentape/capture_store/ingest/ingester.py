"""Putting captured calls into SQL. A call that is already there is skipped."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, Write, batches
from tokentape.capture_store.encoding.bodies import BodyWriter
from tokentape.capture_store.ingest import linking
from tokentape.capture_store.schema import (
    exchange_bodies,
    exchanges,
    offered_keys,
    tombstones,
    trajectories,
)
from tokentape.capture_store.trajectories import ensure_trajectory, resolve_aliases, touched
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Status
from tokentape.model.names import column_text


class Ingester:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._bodies = BodyWriter()

    def ingest(self, captures: Sequence[Capture]) -> int:
        """Store the calls, a batch to a transaction, and return how many were new."""
        count = 0
        for batch in batches(captures, 200):
            with self._database.writing() as write:
                if new := _not_yet_stored(write.connection, batch):
                    self._store(write, new)
                count += len(new)
        return count

    def mark_gaps(self, trajectory_ids: Collection[str]) -> None:
        """Note that each of these trajectories lacks a call that its agent made."""
        with self._database.writing() as write:
            for trajectory_id in trajectory_ids:
                is_it = trajectories.c.id == ensure_trajectory(write, trajectory_id)
                change = trajectories.update().where(is_it).values(has_gap=True, **touched(write))
                write.connection.execute(change)

    def _store(self, write: Write, captures: list[Capture]) -> None:
        connection = write.connection
        named = resolve_aliases(connection, {c.exchange.trajectory_id for c in captures})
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
            conversation = (named[exchange.trajectory_id], exchange.thread)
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
    names = {capture.exchange.trajectory_id for capture in captures}
    graves = connection.execute(tombstones.select().where(tombstones.c.trajectory_id.in_(names)))
    deleted_at = {row.trajectory_id: row.deleted_at for row in graves}
    alive = (
        capture
        for capture in by_id.values()
        if capture.exchange.ended_at > deleted_at.get(capture.exchange.trajectory_id, -1)
    )
    return sorted(alive, key=lambda capture: capture.exchange.started_at)


def _upsert_trajectories(write: Write, captures: list[Capture], named: dict[str, str]) -> set[str]:
    """Create or touch the calls' trajectories, and return the ids of the new ones."""
    column = trajectories.c
    query = sa.select(column.id, column.run, column.group_name, column.created_at)
    found = write.connection.execute(query.where(column.id.in_(named.values())))
    stored = {row.id: row._asdict() for row in found}
    rows: dict[str, dict[str, Any]] = {}
    for capture in captures:
        key = named[capture.exchange.trajectory_id]
        blank = {"id": key, "run": None, "group_name": None, "created_at": clock.now()}
        row = rows.setdefault(key, stored.get(key, blank) | touched(write, exchanges_changed=True))
        row["run"] = row["run"] or capture.run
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
        "trajectory_id": named[exchange.trajectory_id],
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
