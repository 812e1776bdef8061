"""Joining calls that name no trajectory, in whatever order they reach SQL.

The relay could only guess from its own memory. Here each call looks for its parent among all
replicas' calls. One that finds no parent, or none that is free, waits for a later arrival.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write, batches
from tokentape.capture_store.schema import (
    exchanges,
    offered_keys,
    sought_keys,
    trajectories,
    trajectory_aliases,
)
from tokentape.capture_store.trajectories import merge_labels, touched
from tokentape.model.capture import Capture, Lookup, choose_parent
from tokentape.model.exchange import GroupedBy, Status
from tokentape.model.fields import Fields

_LOOKUP = Fields("key conclusive must_be_unique")
_MAX_CANDIDATES = 256

_child = exchanges.alias("child")
_CANDIDATES = (
    sa.select(
        exchanges.c.id,
        exchanges.c.trajectory_id,
        sa.exists()
        .where(_child.c.parent_id == exchanges.c.id, _child.c.succeeds_parent)
        .label("has_successor"),
    )
    .join(offered_keys)
    .where(
        offered_keys.c.key == sa.bindparam("key"),
        exchanges.c.started_at < sa.bindparam("started_at"),
        # Across machines, the parent's own duration is the allowance for clocks that differ.
        sa.or_(
            exchanges.c.origin != sa.bindparam("origin"),
            exchanges.c.ended_at <= sa.bindparam("started_at"),
        ),
    )
)
_NEWEST = _CANDIDATES.order_by(offered_keys.c.exchange_id.desc()).limit(_MAX_CANDIDATES)
_HINTED = _CANDIDATES.where(offered_keys.c.exchange_id == sa.bindparam("hint"))
_EXCHANGE = exchanges.select().where(exchanges.c.id == sa.bindparam("key"))
_UPDATE = exchanges.update().where(exchanges.c.id == sa.bindparam("key"))


def is_inferred(capture: Capture) -> bool:
    inferred = (GroupedBy.REPLY, GroupedBy.NEW)
    return capture.exchange.grouped_by in inferred and bool(capture.links.lookups)


def link(write: Write, captures: Sequence[Capture]) -> dict[str, str]:
    """Link new calls and those that waited for them. Return the parents found for the new ones."""
    connection = write.connection
    awaited = _waiting_for(connection, captures)
    parents = {}
    for capture in filter(is_inferred, captures):
        key, lookups = capture.exchange.id, capture.links.lookups
        parent_id, pending = _link_one(write, key, lookups, capture.exchange.parent_id)
        if parent_id:
            parents[key] = parent_id
        _wait(connection, key, pending)
    for key in awaited:
        is_its = sought_keys.c.exchange_id == key
        stored = connection.execute(sought_keys.select().where(is_its).order_by("rank"))
        lookups = [Lookup(**_LOOKUP.load(row._asdict())) for row in stored]
        if (pending := _link_one(write, key, lookups, hint=None)[1]) != lookups:
            connection.execute(sought_keys.delete().where(is_its))
            _wait(connection, key, pending)
    return parents


def _wait(connection: Connection, exchange_id: str, lookups: Sequence[Lookup]) -> None:
    rows = [
        _LOOKUP.dump(s) | {"exchange_id": exchange_id, "rank": n} for n, s in enumerate(lookups)
    ]
    if rows:
        connection.execute(sought_keys.insert(), rows)


def _waiting_for(connection: Connection, captures: Sequence[Capture]) -> list[str]:
    keys = [key for capture in captures for key in capture.links.reply_keys]
    # A call cannot continue a later one. Without this, a common reply would wake all who ever
    # asked for it, each time that it is given.
    is_later = exchanges.c.started_at > min(capture.exchange.started_at for capture in captures)
    query = sa.select(exchanges.c.started_at, exchanges.c.id).join(sought_keys).where(is_later)
    found = {
        tuple(row)
        for batch in batches(keys)
        for row in connection.execute(
            query.where(sought_keys.c.key.in_(batch))
            .order_by(exchanges.c.started_at.desc())
            .limit(4 * _MAX_CANDIDATES)
        )
    }
    return [key for _, key in sorted(found)]


def _link_one(
    write: Write, exchange_id: str, lookups: list[Lookup], hint: str | None
) -> tuple[str | None, Sequence[Lookup]]:
    """Return the parent that was found, and the keys by which a better one may come."""
    connection = write.connection
    child = connection.execute(_EXCHANGE, {"key": exchange_id}).one()
    hint = hint or child.parent_id

    def replies_with(key: int) -> list[Any]:
        values = {"key": key, "started_at": child.started_at, "origin": child.origin}
        rows = list(connection.execute(_NEWEST, values))
        if hint and len(rows) == _MAX_CANDIDATES:
            rows += connection.execute(_HINTED, values | {"hint": hint})
        return sorted(rows, key=lambda row: row.id != hint)

    match = choose_parent(lookups, replies_with)
    if match is None:
        return None, lookups
    parent = match.parent
    if parent.trajectory_id != child.trajectory_id:
        _move(write, child, parent.trajectory_id)
    change = {
        "parent_id": parent.id,
        "succeeds_parent": match.firm and child.status == Status.COMPLETE,
        "grouped_by": GroupedBy.REPLY.value,
        "grouping_tie": match.tie or child.grouping_tie,
    }
    connection.execute(_UPDATE, change | {"key": exchange_id})
    return parent.id, match.pending


def _move(write: Write, child: Any, target: str) -> None:
    """Move a call and all that continues it. A trajectory that it began becomes an alias."""
    connection, source, aliases = write.connection, child.trajectory_id, trajectory_aliases
    if child.grouped_by == GroupedBy.NEW:
        for table in (exchanges, aliases):
            moved = table.update().where(table.c.trajectory_id == source)
            connection.execute(moved.values(trajectory_id=target))
        merge_labels(write, source, target)
        connection.execute(trajectories.delete().where(trajectories.c.id == source))
        alias = {"alias": source, "trajectory_id": target, "exchange_id": child.id}
        connection.execute(aliases.insert(), alias)
    else:
        for ids in batches(_descendants(connection, child)):
            for table, column in ((exchanges, exchanges.c.id), (aliases, aliases.c.exchange_id)):
                moved = table.update().where(table.c.trajectory_id == source, column.in_(ids))
                connection.execute(moved.values(trajectory_id=target))
    both = trajectories.update().where(trajectories.c.id.in_([source, target]))
    connection.execute(both.values(touched(write, exchanges_changed=True)))


def _descendants(connection: Connection, root: Any) -> list[str]:
    children = defaultdict(list)
    query = sa.select(exchanges.c.id, exchanges.c.parent_id)
    for row in connection.execute(query.where(exchanges.c.trajectory_id == root.trajectory_id)):
        children[row.parent_id].append(row.id)
    found = [root.id]
    for key in found:
        found += children[key]
    return found
