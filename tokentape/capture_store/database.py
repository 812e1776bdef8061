"""Connections and transactions, on SQLite or PostgreSQL."""

import fcntl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection, exc

from tokentape.capture_store import schema

_T = TypeVar("_T")
_MIGRATION_LOCK = 0x746F6B656E  # Any number that no other program on the database uses.
_SQLITE_SETTINGS = (
    "busy_timeout=30000",
    "foreign_keys=ON",
    # The journal is trimmed after a commit, so a commit must be on the disk.
    "synchronous=FULL",
    "wal_autocheckpoint=128",
    "journal_size_limit=524288",
)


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
        with self._transaction(writes=True) as connection:
            connection.execute(counter.update().values(value=counter.c.value + 1))
            yield Write(connection, connection.execute(counter.select()).scalar_one())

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

    def close(self) -> None:
        self._engine.dispose()

    def _stored_revision(self) -> str | None:
        with self._transaction(writes=False) as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            return connection.execute(sa.text("SELECT version_num FROM alembic_version")).scalar()

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                if self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                elif not writes:
                    connection.execution_options(isolation_level="REPEATABLE READ")
                yield connection
                connection.commit()
        except (exc.DBAPIError, exc.TimeoutError) as error:
            # Plain DatabaseError is how SQLite reports a damaged file.
            kinds = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)
            if not isinstance(error, kinds) and type(error) is not exc.DatabaseError:
                raise
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreUnavailableError(f"{self.name} is unavailable: {cause}") from error


def batches(items: Sequence[_T], size: int = 500) -> Iterator[Sequence[_T]]:
    """Split a list to stay below the databases' limits on bound parameters."""
    return (items[start : start + size] for start in range(0, len(items), size))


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
            connect_args={"connect_timeout": 5, "tcp_user_timeout": 30_000},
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
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            connection.execute("PRAGMA journal_mode=WAL")
