"""Connections and transactions, on SQLite or PostgreSQL."""

import hashlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import sqlalchemy as sa
from sqlalchemy import Connection, exc

from tokentape.capture_store import schema
from tokentape.capture_store.encoding.sections import decompress
from tokentape.capture_store.locks import Mode, locked
from tokentape.capture_store.reserve import Reserve, free_bytes
from tokentape.model import clock

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")
_MIGRATION_LOCK = 0x746F6B656E  # Any number that no other program on the database uses.
# Those of a session would stay on whichever connection a pooler such as PgBouncer had lent.
_ADVISORY_LOCKS = {
    Mode.SHARED: "pg_advisory_xact_lock_shared",
    Mode.EXCLUSIVE: "pg_advisory_xact_lock",
    Mode.TRY_SHARED: "pg_try_advisory_xact_lock_shared",
    Mode.TRY_EXCLUSIVE: "pg_try_advisory_xact_lock",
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
_ROOM_TO_FREE_A_PAGE = 16 << 10
_FULL_BELOW_BYTES = 1 << 20
_WAIT_SECONDS = 30.0
_WAIT_AGAIN_SECONDS = 0.25
_CLOCK_SECONDS = 1.0
# A machine that freezes or vanishes while it holds the write lock would stop all the others.
_SILENCE_SECONDS = 30
# SQLSTATEs that fault the database and not the data: it is a read-only standby, our rights or our
# tables are gone, or its files are damaged.
_UNUSABLE_STATES = ("25006", "42501", "42P01", "XX")
_LOCK_TIMEOUT, _DISK_FULL = "55P03", "53100"
_REVISION = schema.revision_counter.select()
_WITHOUT_LIMITS = "SET LOCAL lock_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
_EMPTY_THE_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"
_RAISE = "UPDATE revision_counter SET value = value + 1"
_POSTGRES_TIME = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)"
_TIMES = """SELECT {}, (SELECT max(seen_at) FROM replicas),
    (SELECT updated_at FROM trajectories ORDER BY revision DESC, id DESC LIMIT 1)"""
_LAST_DELETION = ", (SELECT max(deleted_at) FROM tombstones)"


class StoreError(Exception):
    """The store cannot be used as it is set up. The message says what to do."""


class StoreUnavailableError(StoreError):
    """The database did not answer. Trying again later may work."""


class DiskFullError(StoreUnavailableError):
    """The database has no room to write."""


@dataclass(frozen=True, slots=True)
class Write:
    """A transaction that holds the store's one write lock."""

    connection: Connection
    revision: int


class Database:
    def __init__(self, url: str | Path, wait_seconds: float = _WAIT_SECONDS) -> None:
        """Take a URL or the path of a SQLite file, and how long to wait for another's lock."""
        self._engine = _create_engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self.file = Path(str(self._engine.url.database)) if self.is_sqlite else None
        self.name = self._engine.url.set(query={}).render_as_string(hide_password=True)
        self.reserve = Reserve(self.file)
        self._is_checked = False
        self._checking, self._writers = threading.Lock(), threading.Lock()
        self._wait_seconds = wait_seconds
        self._locked_out_until = 0.0
        self._clock_is_due_at = 0.0

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Open a transaction in which every query sees the same state."""
        self.check_schema()
        with self._transaction(writes=False, wait_seconds=self._wait_seconds) as connection:
            self._follow_clock(connection)
            yield connection

    @contextmanager
    def writing(
        self, before_locking: Callable[[Connection], None] = lambda _: None
    ) -> Iterator[Write]:
        with self._changing() as connection:
            before_locking(connection)
            if self.is_sqlite:
                connection.exec_driver_sql(_RAISE)
                revision = revision_of(connection)
            else:
                revision = connection.exec_driver_sql(f"{_RAISE} RETURNING value").scalar_one()
            self._locked_out_until = 0.0
            yield Write(connection, revision)

    def writing_unordered(self) -> AbstractContextManager[Connection]:
        """Open a transaction for rows without a revision, which on PostgreSQL takes no lock."""
        return self._changing()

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
        self.check_schema()
        with self._connection() as connection:
            # At this level, and without parameters, it keeps no snapshot to hold up vacuuming.
            connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL READ COMMITTED; {_WITHOUT_LIMITS}")
            answer = connection.exec_driver_sql(f"SELECT {_ADVISORY_LOCKS[mode]}({key})").scalar()
            yield answer is not False
            connection.commit()

    @contextmanager
    def own_session(self) -> Iterator[Connection | None]:
        """Give a PostgreSQL session that ends with the block, or None if we can have none."""
        with self._connection() as connection:
            driver: Any = connection.connection.driver_connection
            # A pooler makes up the process id that it tells its client.
            ask = "SELECT pg_backend_pid()"
            if self.is_sqlite or connection.scalar(sa.text(ask)) != driver.info.backend_pid:
                yield None
                return
            try:
                yield connection
            finally:
                connection.invalidate()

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
            with self._connection() as connection:
                self._follow_clock(connection)
            self._is_checked = True

    def migrate(self) -> None:
        from tokentape.migrations.runner import upgrade  # Alembic is slow to import.

        if (self._stored_revision() or "") > schema.REVISION:
            raise StoreError(f"{self.name} was written by a newer Tokentape. Upgrade this one.")
        with self._transaction(writes=True, wait_seconds=_WAIT_SECONDS) as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql(_WITHOUT_LIMITS)
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            upgrade(connection)

    def reclaim_space(self) -> None:
        """Free what deletions have left behind, without stopping readers or writers for long."""
        with self._connection() as connection:
            if self.file is None:
                connection.exec_driver_sql(f"VACUUM (ANALYZE) {', '.join(schema.metadata.tables)}")
                return
            driver: Any = connection.connection.driver_connection
            left = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            while left > 0:
                # The pages that move go through the log first, and the disk may be nearly full.
                room = free_bytes(self.file) // _ROOM_TO_FREE_A_PAGE
                left -= (pages := min(max(room, 8), _PAGES_FREED_AT_ONCE))
                # `execute` would stop after the first page.
                driver.executescript(f"PRAGMA incremental_vacuum({pages})")
                if pages < _PAGES_FREED_AT_ONCE:
                    driver.executescript(_EMPTY_THE_LOG)
            driver.executescript(_EMPTY_THE_LOG)

    def close(self) -> None:
        self._engine.dispose()

    def _stored_revision(self) -> str | None:
        with self._transaction(writes=False, wait_seconds=self._wait_seconds) as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            return connection.execute(sa.text("SELECT version_num FROM alembic_version")).scalar()

    def _follow_clock(self, connection: Connection) -> None:
        """The store's time is the database's, but never before what was last stamped in it."""
        if time.monotonic() < self._clock_is_due_at:
            return
        asked_at, query = clock.elapsed(), _TIMES.format(0 if self.is_sqlite else _POSTGRES_TIME)
        if not self._is_checked:
            query += _LAST_DELETION  # It has no index, so only a process that starts asks.
        moment, *stamps = connection.exec_driver_sql(query).one()
        moment = moment or clock.wall()
        moment = max([moment, *(s for s in stamps if s and s < moment + clock.LONGEST_LEAD)])
        clock.follow(moment, moment + clock.elapsed() - asked_at)
        self._clock_is_due_at = time.monotonic() + _CLOCK_SECONDS

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        self.check_schema()
        self.reserve.keep()
        with self._turn():
            # Once one has waited in vain, those behind it would each wait as long again.
            seconds = self._wait_seconds
            seconds = min(_WAIT_AGAIN_SECONDS, seconds) if self._is_locked_out else seconds
            with self._transaction(writes=True, wait_seconds=seconds) as connection:
                yield connection

    @property
    def _is_locked_out(self) -> bool:
        return time.monotonic() < self._locked_out_until

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """SQLite's writers poll for its lock, so in a rush some would never get it."""
        deadline = time.monotonic() + max(_WAIT_SECONDS, self._wait_seconds)
        while self.is_sqlite and not self._writers.acquire(timeout=_WAIT_AGAIN_SECONDS):
            if self._is_locked_out or time.monotonic() > deadline:
                raise StoreUnavailableError(f"{self.name} is unavailable: database is locked")
        try:
            yield
        finally:
            if self.is_sqlite:
                self._writers.release()

    @contextmanager
    def _transaction(self, *, writes: bool, wait_seconds: float) -> Iterator[Connection]:
        wait = int(wait_seconds * 1000)
        with self._connection() as connection:
            if self.is_sqlite:
                if connection.info.get("wait") != wait:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout={wait}")
                    connection.info["wait"] = wait
                begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
            elif writes:
                begin = (
                    f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {wait}; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_SILENCE_SECONDS}s'"
                )
            else:
                begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = {wait}"
            connection.exec_driver_sql(begin)
            yield connection
            connection.commit()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (exc.DBAPIError, sqlite3.OperationalError) as error:
            if isinstance(error, exc.DBAPIError) and not _is_outage(error):
                raise
            raise self._unavailable(getattr(error, "orig", error)) from error

    def _unavailable(self, cause: Exception) -> StoreUnavailableError:
        message = f"{self.name} is unavailable: " + str(cause).partition("\n")[0]
        code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in (_LOCK_TIMEOUT, sqlite3.SQLITE_BUSY):
            self._locked_out_until = time.monotonic() + self._wait_seconds
        elif code in (_DISK_FULL, sqlite3.SQLITE_FULL) or (
            code == sqlite3.SQLITE_IOERR and self.file and free_bytes(self.file) < _FULL_BELOW_BYTES
        ):
            return DiskFullError(f"{message}. `tokentape prune` makes room on a full disk.")
        return StoreUnavailableError(message)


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
    options: dict[str, Any] = {"hide_parameters": True}
    # Threads bound the connections. With a limit here, reads could take those of the controls.
    options["max_overflow"] = -1
    if url.get_backend_name() in ("postgres", "postgresql"):
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            connect_args={
                "autocommit": True,  # `_transaction` begins, and sets its limits in the same trip.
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
    connection.create_function("decompress", 1, decompress)  # For the trigger on `passages`.
    for setting in _SQLITE_SETTINGS:
        connection.execute(f"PRAGMA {setting}")
    if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
        # SQLite does not wait for this change, so two first starts would collide.
        (lock_path := path.with_name(f"{path.name}.lock")).touch(0o600)
        with locked(lock_path, Mode.EXCLUSIVE):
            # Both hold only for a file that is still empty. A call's row is a few kB, and with
            # the default of 4 kB a sixth of the file would be the unused ends of pages.
            connection.execute("PRAGMA page_size=2048")
            connection.execute("PRAGMA auto_vacuum=INCREMENTAL")
            connection.execute("PRAGMA journal_mode=WAL")
