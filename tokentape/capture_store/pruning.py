"""Deleting what is old."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from tokentape.capture_store import export_cursors
from tokentape.capture_store.batches import batches_of, forget_empty_batches
from tokentape.capture_store.controls import forget_unset_controls
from tokentape.capture_store.database import Database, DiskFullError
from tokentape.capture_store.groups import forget_pruned_groups
from tokentape.capture_store.locks import Mode
from tokentape.capture_store.overview import count_trajectories
from tokentape.capture_store.queries import conditions, is_unjudged
from tokentape.capture_store.schema import exchanges, sought_keys, tombstones, trajectories
from tokentape.capture_store.search import drop_deleted_terms
from tokentape.capture_store.trajectories import delete_trajectories
from tokentape.model import clock
from tokentape.model.trajectory import Filters

PRUNING_LOCK = "pruning"
"""Exports share it, since a prune's half-deleted groups would give wrong advantages."""

# Tombstones and sought keys serve only calls that are still in some replica's journal.
_LONGEST_JOURNAL_WAIT = 7 * 24 * 3600 * clock.SECOND
_BATCH = 50


class Pruned(NamedTuple):
    deleted: int
    kept: int
    """Old ones that stay for the sake of their group."""


def count_old(
    database: Database, before: int, filters: Filters, *, split_groups: bool = False
) -> Pruned:
    """Return what `prune` would."""
    old = _is_old(before, filters)
    going = _count(database, old if split_groups else old & ~_is_needed(old))
    return Pruned(going, _count(database, old) - going)


def prune(
    database: Database, before: int, filters: Filters, *, split_groups: bool = False
) -> Pruned:
    """Delete the trajectories that last changed before a time. Exported rows stay valid."""
    old = _is_old(before, filters)
    going = sa.select(trajectories.c.id).where(old if split_groups else old & ~_is_needed(old))
    count = 0
    with database.reserve.released(), database.lock(PRUNING_LOCK, Mode.EXCLUSIVE):
        # Search without the write lock, and never again through those that stay.
        for page in database.pages(going, [trajectories.c.id], _BATCH):
            count += _delete_making_room(database, going, [row.id for row in page])
        database.reclaim_space()
        if count and database.is_sqlite:
            _shrink_the_index(database)
        _forget_expired(database)
    return Pruned(count, _count(database, old))


def _shrink_the_index(database: Database) -> None:
    began = time.monotonic()
    with suppress(DiskFullError):  # Later writes merge it too.
        for _ in drop_deleted_terms(database):
            time.sleep(time.monotonic() - began)  # As after a deletion.
            began = time.monotonic()
        database.reclaim_space()


def _delete_making_room(database: Database, going: sa.Select[Any], ids: Sequence[str]) -> int:
    """Deleting takes room before it frees any, so on a full disk it goes in smaller steps."""
    try:
        return _delete(database, going, ids)
    except DiskFullError:
        with suppress(DiskFullError):
            database.reclaim_space()
        if len(ids) == 1:
            return _delete(database, going, ids)
    halves = (ids[: len(ids) // 2], ids[len(ids) // 2 :])
    return sum(_delete_making_room(database, going, half) for half in halves)


def _delete(database: Database, going: sa.Select[Any], ids: Sequence[str]) -> int:
    began = time.monotonic()
    with database.writing() as write:
        if database.is_sqlite:
            # Some builds overwrite each freed page, through the log. These are cut off the file.
            write.connection.exec_driver_sql("PRAGMA secure_delete=FAST")
        if ids := write.connection.scalars(going.where(trajectories.c.id.in_(ids))).all():
            own, taken = trajectories.c, batches_of(write.connection, ids)
            named = trajectories.select().where(own.id.in_(ids), own.group_name.is_not(None))
            members = write.connection.execute(named).all()
            delete_trajectories(write, ids)
            forget_pruned_groups(write, members)
            forget_empty_batches(write, taken)
            export_cursors.forget(write, ids)
    if database.is_sqlite:
        # Its waiting writers poll for the lock, and would never find it free.
        time.sleep(time.monotonic() - began)
    return len(ids)


def _is_old(before: int, filters: Filters) -> sa.ColumnElement[bool]:
    return sa.and_(trajectories.c.updated_at < before, ~is_unjudged(filters), *conditions(filters))


def _is_needed(is_old: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """Whether a trajectory's reward is part of the advantage of one that stays."""
    own, mate = trajectories.c, trajectories.alias("mate")
    goes_too = sa.exists().where(own.id == mate.c.id, is_old).correlate(mate)
    stays = sa.exists().where(
        mate.c.group_name == own.group_name, mate.c.reward.is_not(None), ~goes_too
    )
    # Two tests, since IS NOT DISTINCT FROM can use no index.
    return own.reward.is_not(None) & (
        stays.where(mate.c.run == own.run) | own.run.is_(None) & stays.where(mate.c.run.is_(None))
    )


def _count(database: Database, which: sa.ColumnElement[bool]) -> int:
    with database.reading() as connection:
        return count_trajectories(connection, Filters(), which)


def _forget_expired(database: Database) -> None:
    horizon = clock.now() - _LONGEST_JOURNAL_WAIT
    is_expired = sa.exists().where(
        exchanges.c.id == sought_keys.c.exchange_id, exchanges.c.ended_at < horizon
    )
    with database.writing() as write:
        write.connection.execute(tombstones.delete().where(tombstones.c.deleted_at < horizon))
        write.connection.execute(sought_keys.delete().where(is_expired))
        forget_unset_controls(write)
