"""Deleting what is old."""

import time

import sqlalchemy as sa

from tokentape.capture_store.cluster import forget_unset_controls
from tokentape.capture_store.database import Database
from tokentape.capture_store.queries import conditions
from tokentape.capture_store.schema import exchanges, sought_keys, tombstones, trajectories
from tokentape.capture_store.trajectories import delete_trajectories
from tokentape.model import clock
from tokentape.model.trajectory import Filters

# Tombstones and sought keys serve only calls that are still in some replica's journal.
_LONGEST_JOURNAL_WAIT = 7 * 24 * 3600 * clock.SECOND
_BATCH = 50


def count_old(database: Database, before: int, filters: Filters) -> int:
    with database.reading() as connection:
        old = _old(before, filters).subquery()
        return connection.scalar(sa.select(sa.func.count()).select_from(old)) or 0


def prune(database: Database, before: int, filters: Filters) -> int:
    """Delete the trajectories that last changed before a time, and return how many they were."""
    count = 0
    while True:
        began = time.monotonic()
        with database.writing() as write:
            oldest = _old(before, filters).order_by(trajectories.c.created_at).limit(_BATCH)
            if ids := write.connection.scalars(oldest).all():
                delete_trajectories(write, ids)
        count += len(ids)
        if len(ids) < _BATCH:
            break
        if database.is_sqlite:
            # Its waiting writers poll for the lock, and would never find it free.
            time.sleep(time.monotonic() - began)
    _forget_expired(database)
    database.reclaim_space()
    return count


def _old(before: int, filters: Filters) -> sa.Select[str]:
    column = trajectories.c
    return sa.select(column.id).where(column.updated_at < before, *conditions(filters))


def _forget_expired(database: Database) -> None:
    horizon = clock.now() - _LONGEST_JOURNAL_WAIT
    is_expired = sa.exists().where(
        exchanges.c.id == sought_keys.c.exchange_id, exchanges.c.ended_at < horizon
    )
    with database.writing() as write:
        write.connection.execute(tombstones.delete().where(tombstones.c.deleted_at < horizon))
        write.connection.execute(sought_keys.delete().where(is_expired))
        forget_unset_controls(write)
