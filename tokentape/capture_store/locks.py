"""Locks between the commands on one store. Each ends with its process, however that dies."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import sqlalchemy as sa

from tokentape.capture_store.database import Database

_POSTGRESQL_FUNCTIONS = {
    fcntl.LOCK_SH: "pg_advisory_lock_shared",
    fcntl.LOCK_EX: "pg_advisory_lock",
    fcntl.LOCK_EX | fcntl.LOCK_NB: "pg_try_advisory_lock",
}


def try_cursor(database: Database, name: str) -> AbstractContextManager[bool]:
    """Give whether the cursor was free, and hold it if so."""
    return _lock(database, f"cursor {name}", fcntl.LOCK_EX | fcntl.LOCK_NB)


def exporting(database: Database) -> AbstractContextManager[bool]:
    """Wait for a prune, whose half-deleted groups would give wrong advantages."""
    return _lock(database, "pruning", fcntl.LOCK_SH)


def pruning(database: Database) -> AbstractContextManager[bool]:
    """Wait for all exports, and keep new ones waiting."""
    return _lock(database, "pruning", fcntl.LOCK_EX)


def _lock(database: Database, name: str, mode: int) -> AbstractContextManager[bool]:
    key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
    if database.file:
        return _file_lock(database.file.resolve(), key, mode)
    return _advisory_lock(database, key, mode)


@contextmanager
def _file_lock(path: Path, key: int, mode: int) -> Iterator[bool]:
    with path.with_name(f"{path.name}.{key:x}.lock").open("w+") as file:
        try:
            fcntl.flock(file, mode)
            is_ours = True
        except BlockingIOError:
            is_ours = False
        yield is_ours


@contextmanager
def _advisory_lock(database: Database, key: int, mode: int) -> Iterator[bool]:
    with database.reading() as connection:
        # It must not go back to the pool, where it would keep the lock.
        connection.detach()
        answer = connection.scalar(sa.select(getattr(sa.func, _POSTGRESQL_FUNCTIONS[mode])(key)))
        connection.commit()  # An open transaction would hold up vacuuming.
        try:
            yield answer is not False
        finally:
            connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))
