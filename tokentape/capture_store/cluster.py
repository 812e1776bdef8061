"""What replicas tell each other through the database.

Each replica polls the controls. Having applied one, it drains its journal and acknowledges the
control's revision. So waiting for acknowledgements serves both a pause and a read that must see
the calls which other machines have answered.
"""

import fcntl
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, StoreUnavailableError, Write
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.schema import controls, replicas
from tokentape.model import clock, jsonio
from tokentape.model.names import new_id

_SYNC = "sync"
_UNSET = jsonio.dumps(None)
_SYNC_SECONDS = 10.0
_CONFIRM_SECONDS = 10.0
_POLL_SECONDS = 0.01
_FORGET_AFTER = 7 * 86_400 * clock.SECOND


def set_controls(write: Write, values: Mapping[str, Any]) -> int:
    """Store controls, None for one that is unset, and return the revision to wait for."""
    for name, value in values.items():
        row = {"value": jsonio.dumps(value), "revision": write.revision}
        change = controls.update().where(controls.c.name == name).values(row)
        if not write.connection.execute(change).rowcount:
            write.connection.execute(controls.insert(), row | {"name": name})
    return write.revision


def unset_controls(write: Write, names: Sequence[str]) -> None:
    """Unset those that exist. Their rows stay, since that is how replicas learn of it."""
    change = controls.update().where(controls.c.name.in_(names))
    write.connection.execute(change.values(value=_UNSET, revision=write.revision))


def forget_unset_controls(write: Write) -> None:
    """Delete the rows of unset controls that every replica has seen."""
    is_awaited = sa.exists().where(replicas.c.acknowledged < controls.c.revision)
    unset = controls.delete().where(controls.c.value == _UNSET, controls.c.name != _SYNC)
    write.connection.execute(unset.where(~is_awaited))


def get_control(connection: Connection, name: str) -> Any:
    value = connection.scalar(sa.select(controls.c.value).where(controls.c.name == name))
    return value and jsonio.loads(value)


def changed_controls(connection: Connection, after: int) -> tuple[dict[str, Any], int]:
    """Return the controls set after a revision, and the revision that they reach."""
    rows = connection.execute(controls.select().where(controls.c.revision > after)).all()
    values = {row.name: jsonio.loads(row.value) for row in rows if row.name != _SYNC}
    return values, max((row.revision for row in rows), default=after)


class Cluster:
    """The replicas, as seen from one data folder."""

    def __init__(self, database: Database, journal: Journal, timeout_seconds: float) -> None:
        self.database = database
        self.journal = journal
        self.wake_own_replica: Callable[[], object] = lambda: None
        self._timeout = int(timeout_seconds * clock.SECOND)
        self._reported_at = clock.now()
        # Until the second time, silence is counted only up to the first.
        self._grace = (0, 0)

    @property
    def journal_id(self) -> str:
        with suppress(OSError):
            return (self.journal.folder / "id").read_text()
        return ""

    def live_replicas(self) -> list[sa.Row[Any]]:
        """Return those that have been heard of in time, and are not known to have died."""
        query = replicas.select().where(replicas.c.seen_at > self._listened_until() - self._timeout)
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(replicas.c.id)).all()
        own = self.journal_id
        return [row for row in rows if row.journal_id != own or self.holds_its_lock(row.id)]

    def note_report(self) -> None:
        """After an outage, give the other replicas the whole timeout to come back too."""
        now = clock.now()
        if self._has_been_cut_off(now):
            self._grace = (self._listened_until(), now + self._timeout)
        self._reported_at = now

    def sync_others(self) -> None:
        """Wait until other machines' journals are in SQL, or raise StoreUnavailableError."""
        others = {row.journal_id for row in self.live_replicas()} - {self.journal_id}
        if not others:
            return
        with self.database.writing() as write:
            ticket = set_controls(write, {_SYNC: None})

        def behind(rows: list[sa.Row[Any]]) -> list[str]:
            # Any replica drains the whole folder that it shares, also for one that has died.
            drained = {row.journal_id for row in rows if row.acknowledged >= ticket}
            return [row.id for row in rows if row.journal_id in others - drained]

        self._wait(behind, _SYNC_SECONDS, "has not drained its journal")

    def wait_for(
        self, revision: int, seconds: float = _CONFIRM_SECONDS, *, idle: bool = False
    ) -> None:
        """Wait until every replica has applied a control, and if `idle`, has no call running."""

        def behind(rows: list[sa.Row[Any]]) -> list[str]:
            return [r.id for r in rows if r.acknowledged < revision or (idle and r.in_flight)]

        self._wait(behind, seconds, "still has calls running" if idle else "has not confirmed it")

    def _has_been_cut_off(self, now: int) -> bool:
        return now - self._reported_at > self._timeout / 2

    def _listened_until(self) -> int:
        """While the database is away all are silent, and that is when their journals fill."""
        now, (began, ends) = clock.now(), self._grace
        if now < ends:
            return began
        return self._reported_at if self._has_been_cut_off(now) else now

    def _wait(self, behind: Callable[[list[Any]], list[str]], seconds: float, fault: str) -> None:
        started = time.monotonic()
        while late := behind(self.live_replicas()):
            waited = time.monotonic() - started
            if waited > seconds:
                raise StoreUnavailableError(
                    f"The replica {late[0]} {fault} after {seconds:g} s. One that stays silent "
                    f"for {self._timeout / clock.SECOND:g} s is no longer waited for."
                )
            self.wake_own_replica()
            time.sleep(_POLL_SECONDS + min(waited / 10, 0.2))

    def holds_its_lock(self, replica_id: str) -> bool:
        path = self.journal.folder / f"{replica_id}.lock"
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        path.unlink(missing_ok=True)
        return False


class Peers(Enum):
    NONE = auto()
    ON_THIS_MACHINE = auto()
    ON_OTHER_MACHINES = auto()


class Membership:
    """One replica's own row."""

    def __init__(self, cluster: Cluster) -> None:
        self.id = new_id("replica")
        self._cluster = cluster
        self._lock: int | None = None

    def report(self, acknowledged: int, in_flight: int) -> Peers:
        """Say that this replica is alive, and return which others are."""
        cluster = self._cluster
        with suppress(OSError):  # With a journal that cannot be written, it is a stranger to all.
            self._hold_lock()
        live, own = cluster.live_replicas(), cluster.journal_id if self._lock else self.id
        row = {"journal_id": own, "seen_at": clock.now()}
        row |= {"acknowledged": acknowledged, "in_flight": in_flight}
        with cluster.database.writing() as write:
            beside = write.connection.scalars(sa.select(replicas.c.id).filter_by(journal_id=own))
            is_dead = replicas.c.id.in_([key for key in beside if not cluster.holds_its_lock(key)])
            is_forgotten = replicas.c.seen_at < clock.now() - _FORGET_AFTER
            gone = is_dead | is_forgotten | (replicas.c.id == self.id)
            write.connection.execute(replicas.delete().where(gone))
            write.connection.execute(replicas.insert(), row | {"id": self.id})
        cluster.note_report()
        if any(other.journal_id != own for other in live):
            return Peers.ON_OTHER_MACHINES
        return Peers.ON_THIS_MACHINE if any(row.id != self.id for row in live) else Peers.NONE

    def leave(self) -> None:
        if self._lock is not None:
            (self._cluster.journal.folder / f"{self.id}.lock").unlink(missing_ok=True)
            os.close(self._lock)
            self._lock = None
        with self._cluster.database.writing() as write:
            write.connection.execute(replicas.delete().where(replicas.c.id == self.id))

    def _hold_lock(self) -> None:
        if self._lock is not None:
            return
        folder = self._cluster.journal.folder
        self._cluster.journal.create_folder()
        path = folder / f"{self.id}.lock"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:  # noqa: PTH123
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(self.id)
            file.flush()
            # The first replica in a folder names its journal. A link appears whole or not at all.
            with suppress(FileExistsError):
                os.link(path, folder / "id")
            self._lock = os.dup(file.fileno())
