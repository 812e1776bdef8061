"""Which replicas are alive, and waiting until they have applied a control or drained a journal."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from tokentape.capture_store.controls import SYNC, set_controls
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.locks import Mode, lock
from tokentape.capture_store.schema import replicas
from tokentape.model import clock
from tokentape.model.names import new_id

_SYNC_SECONDS = 10.0
_CONFIRM_SECONDS = 10.0
_RECHECK_SECONDS = 0.01
_FORGET_AFTER = 7 * 86_400 * clock.SECOND
# Other processes' admin calls wait for a replica's poll, and so do reads on other machines.
_POLL_SECONDS_ALONE = 1.0
_POLL_SECONDS_ONE_MACHINE = 0.1
_POLL_SECONDS_SEVERAL_MACHINES = 0.025


class Cluster:
    """The replicas, as seen from one data folder. A command looks on, and a server reports too."""

    def __init__(
        self,
        database: Database,
        recorder: Recorder,
        timeout_seconds: float,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self.id = new_id("replica")
        self.database = database
        self.poll_seconds = _POLL_SECONDS_ALONE
        self._journal = recorder.journal
        self._recorder = recorder
        self._while_waiting = while_waiting
        self._timeout = int(timeout_seconds * clock.SECOND)
        self._lock: int | None = None
        self._reported_at = clock.now()
        # Until the second time, silence is counted only up to the first.
        self._grace = (0, 0)

    def live_replicas(self) -> list[sa.Row[Any]]:
        """Return those that have been heard of in time, and are not known to have died."""
        query = replicas.select().where(replicas.c.seen_at > self._listened_until() - self._timeout)
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(replicas.c.id)).all()
        own = self._journal_id
        return [row for row in rows if row.journal_id != own or self._holds_its_lock(row.id)]

    def report(self, acknowledged: int, in_flight: int) -> None:
        """Say that this process is a replica, and alive."""
        with suppress(OSError):  # With a journal that cannot be written, it is a stranger to all.
            self._hold_lock()
        live, own = self.live_replicas(), self._journal_id if self._lock else self.id
        row = {"journal_id": own, "seen_at": clock.now()}
        row |= {"acknowledged": acknowledged, "in_flight": in_flight}
        with self.database.writing() as write:
            beside = write.connection.scalars(sa.select(replicas.c.id).filter_by(journal_id=own))
            is_dead = replicas.c.id.in_([key for key in beside if not self._holds_its_lock(key)])
            is_forgotten = replicas.c.seen_at < clock.now() - _FORGET_AFTER
            gone = is_dead | is_forgotten | (replicas.c.id == self.id)
            write.connection.execute(replicas.delete().where(gone))
            write.connection.execute(replicas.insert(), row | {"id": self.id})
        now = clock.now()
        if self._has_been_cut_off(now):
            # After an outage, give the other replicas the whole timeout to come back too.
            self._grace = (self._listened_until(), now + self._timeout)
        self._reported_at = now
        self.poll_seconds = _POLL_SECONDS_ALONE
        if any(other.journal_id != own for other in live):
            self.poll_seconds = _POLL_SECONDS_SEVERAL_MACHINES
        elif any(other.id != self.id for other in live):
            self.poll_seconds = _POLL_SECONDS_ONE_MACHINE

    def leave(self) -> None:
        """Stop being waited for, once the journal is drained."""
        with suppress(StoreError, OSError):
            if self._lock is not None:
                (self._journal.folder / f"{self.id}.lock").unlink(missing_ok=True)
                os.close(self._lock)
                self._lock = None
            with self.database.writing() as write:
                write.connection.execute(replicas.delete().where(replicas.c.id == self.id))

    def sync(self) -> None:
        """Bring every call that any replica has answered into SQL, or raise StoreError."""
        self._recorder.sync()
        others = {row.journal_id for row in self.live_replicas()} - {self._journal_id}
        if not others:
            return
        with self.database.writing() as write:
            ticket = set_controls(write, {SYNC: None})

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

    @property
    def _journal_id(self) -> str:
        with suppress(OSError):
            return (self._journal.folder / "id").read_text()
        return ""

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
            self._while_waiting()
            time.sleep(_RECHECK_SECONDS + min(waited / 10, 0.2))

    def _holds_its_lock(self, replica_id: str) -> bool:
        path = self._journal.folder / f"{replica_id}.lock"
        try:
            with path.open("rb") as file:
                if not lock(file.fileno(), Mode.TRY_SHARED):
                    return True
        except OSError:
            return False
        path.unlink(missing_ok=True)
        return False

    def _hold_lock(self) -> None:
        if self._lock is not None:
            return
        folder = self._journal.folder
        self._journal.create_folder()
        path = folder / f"{self.id}.lock"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:  # noqa: PTH123
            lock(file.fileno(), Mode.EXCLUSIVE)
            file.write(self.id)
            file.flush()
            # The first replica in a folder names its journal. A link appears whole or not at all.
            with suppress(FileExistsError):
                os.link(path, folder / "id")
            self._lock = os.dup(file.fileno())
