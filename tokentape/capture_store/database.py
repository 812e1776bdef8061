"""Connections and transactions, on SQLite or PostgreSQL."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import sqlalchemy as sa
from sqlalchemy import Connection, exc

from tokentape.capture_store import schema
from tokentape.capture_store.locks import Mode, locked

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")
_MIGRATION_LOCK = 0x746F6B656E  # Any number that no other program on the database uses.
_ADVISORY_LOCKS = {
    Mode.SHARED: sa.func.pg_advisory_lock_shared,
    Mode.EXCLUSIVE: sa.func.pg_advisory_lock,
    Mode.TRY_SHARED: sa.func.pg_try_advisory_lock_shared,
    Mode.TRY_EXCLUSIVE: sa.func.pg_try_advisory_lock,
}
_SQLITE_SETTINGS = (
    "busy_timeout=30000",
    "foreign_keys=ON",
    # The journal is trimmed after a commit, so a commit must be on the disk.
    "synchronous=FULL",
    "wal_autocheckpoint=128",
    "journal_size_limit=524288",
)
_PAGES_FREED_AT_ONCE = 2048
# A machine that freezes or vanishes while it holds the write lock would stop all the others.
_SILENCE_SECONDS = 30
# SQLSTATEs that fault the database and not the data: it is a read-only standby, our rights or our
# tables are gone, or its files are damaged.
_UNUSABLE_STATES = ("25006", "42501", "42P01", "XX")
_REVISION = schema.revision_counter.select()


class StoreError(Exception):
    """The store cannot be used as it is set up. The message says what to do."""


class StoreUnavailableError(StoreError):
    """The database did not answer. Trying again later may work."""


@dataclass(frozen=True, slots=True)
class Write:
    """A transaction that holds the store's one write lock."""

    connection: Connection
    revision: int


class Database:
    def __init__(self, url: str | Path) -> None:
        """Take a URL, or the path of a SQLite file."""
        self._engine = _create_engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self.file = Path(str(self._engine.url.database)) if self.is_sqlite else None
        self.name = self._engine.url.set(query={}).render_as_string(hide_password=True)
        self._is_checked = False
        self._checking = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Open a transaction in which every query sees the same state."""
        self.check_schema()
        with self._transaction(writes=False) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Write]:
        self.check_schema()
        counter = schema.revision_counter
        raised = counter.update().values(value=counter.c.value + 1)
        with self._transaction(writes=True) as connection:
            if self.is_sqlite:
                connection.execute(raised)
                result = connection.execute(counter.select())
            else:
                limit = ("idle_in_transaction_session_timeout", f"{_SILENCE_SECONDS}s", True)
                result = connection.execute(
                    raised.returning(counter.c.value, sa.func.set_config(*limit))
                )
            yield Write(connection, result.scalar_one())

    def pages(
        self, query: sa.Select[*_Ts], key: Sequence[sa.Column[Any]], size: int, after: Any = None
    ) -> Iterator[Sequence[sa.Row[*_Ts]]]:
        """Yield rows in the order of a unique key. No transaction stays open between pages."""
        query = query.order_by(*key).limit(size)
        while True:
            rest = query if after is None else query.where(sa.tuple_(*key) > after)
            with self.reading() as connection:
                page = connection.execute(rest).all()
            if not page:
                return
            yield page
            after = tuple(page[-1]._mapping[column] for column in key)

    @contextmanager
    def lock(self, name: str, mode: Mode) -> Iterator[bool]:
        """Hold a lock between the commands on this store, and give whether it was had."""
        key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
        if self.file:
            with locked(Path(f"{self.file.resolve()}.{key:x}.lock"), mode) as is_ours:
                yield is_ours
            return
        with self.reading() as connection:
            # It must not go back to the pool, where it would keep the lock.
            connection.detach()
            answer = connection.scalar(sa.select(_ADVISORY_LOCKS[mode](key)))
            connection.commit()  # An open transaction would hold up vacuuming.
            try:
                yield answer is not False
            finally:
                connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))

    @property
    def was_reached(self) -> bool:
        return self._is_checked

    def check_schema(self) -> None:
        """Migrate SQLite or an empty database. A shared one is upgraded only on request."""
        with self._checking:
            if self._is_checked:
                return
            found = self._stored_revision()
            if found is not None and found < schema.REVISION and not self.is_sqlite:
                raise StoreError(f"{self.name} has an older schema. Run: tokentape migrate")
            if found != schema.REVISION:
                self.migrate()
            self._is_checked = True

    def migrate(self) -> None:
        from tokentape.migrations.runner import upgrade  # Alembic is slow to import.

        if (self._stored_revision() or "") > schema.REVISION:
            raise StoreError(f"{self.name} was written by a newer Tokentape. Upgrade this one.")
        with self._transaction(writes=True) as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            upgrade(connection)

    def reclaim_space(self) -> None:
        """Free what deletions have left behind, without stopping readers or writers for long."""
        with self._connection() as connection:
            if not self.is_sqlite:
                tables = ", ".join(schema.metadata.tables)
                connection.execution_options(isolation_level="AUTOCOMMIT")
                connection.exec_driver_sql(f"VACUUM (ANALYZE) {tables}")
                return
            driver: Any = connection.connection.driver_connection
            free = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            for _ in range(0, free, _PAGES_FREED_AT_ONCE):
                # `execute` would stop after the first page.
                driver.executescript(f"PRAGMA incremental_vacuum({_PAGES_FREED_AT_ONCE})")
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._engine.dispose()

    def _stored_revision(self) -> str | None:
        with self._transaction(writes=False) as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            return connection.execute(sa.text("SELECT version_num FROM alembic_version")).scalar()

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[Connection]:
        with self._connection() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            elif not writes:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection
            connection.commit()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.OperationalError) as error:
            if isinstance(error, exc.DBAPIError) and not _is_outage(error):
                raise
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreUnavailableError(f"{self.name} is unavailable: {cause}") from error


def revision_of(connection: Connection) -> int:
    """Return the revision of the last write that this transaction sees."""
    revision: int = connection.execute(_REVISION).scalar_one()
    return revision


def batches(items: Sequence[_T], size: int = 500) -> Iterator[Sequence[_T]]:
    """Split a list to stay below the databases' limits on bound parameters."""
    return (items[start : start + size] for start in range(0, len(items), size))


def _is_outage(error: exc.DBAPIError) -> bool:
    return (
        isinstance(error, exc.OperationalError | exc.InterfaceError)
        or error.connection_invalidated
        or type(error) is exc.DatabaseError  # How SQLite reports a damaged file.
        or str(getattr(error.orig, "sqlstate", "")).startswith(_UNUSABLE_STATES)
    )


def _create_engine(place: str | Path) -> sa.Engine:
    try:
        is_file = isinstance(place, Path)
        url = sa.URL.create("sqlite", database=str(place)) if is_file else sa.make_url(str(place))
    except (exc.ArgumentError, ValueError):
        url = sa.make_url("unknown://")
    # Parameters hold conversations, which do not belong in a log.
    options: dict[str, Any] = {"hide_parameters": True, "max_overflow": 40}
    if url.get_backend_name() in ("postgres", "postgresql"):
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            connect_args={
                "connect_timeout": 5,
                "tcp_user_timeout": _SILENCE_SECONDS * 1000,
                "keepalives_idle": 10,
                "keepalives_interval": 5,
                # A prepared plan would outlive the table sizes and filter values that it suited.
                "prepare_threshold": None,
            },
            **options,
        )
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise StoreError("--db takes postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE")
    path = Path(str(url.database))
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
    except OSError as error:
        raise StoreError(f"cannot create {path}: {error.strerror}") from error
    engine = sa.create_engine(url, connect_args={"isolation_level": None}, **options)
    sa.event.listen(engine, "connect", lambda connection, _: _set_up_sqlite(connection, path))
    return engine


def _set_up_sqlite(connection: Any, path: Path) -> None:
    for setting in _SQLITE_SETTINGS:
        connection.execute(f"PRAGMA {setting}")
    if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
        # SQLite does not wait for this change, so two first starts would collide.
        (lock_path := path.with_name(f"{path.name}.lock")).touch(0o600)
        with locked(lock_path, Mode.EXCLUSIVE):
            # Only a file that is still empty can be made able to shrink.
            connection.execute("PRAGMA auto_vacuum=INCREMENTAL")
            connection.execute("PRAGMA journal_mode=WAL")
