"""Which replicas are alive, and waiting until they have applied a control or drained a journal."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from tokentape.capture_store.controls import CONTROLS_CHANGED, EVERYONE, SYNC, notify, set_controls
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.locks import Mode, lock
from tokentape.capture_store.schema import replicas
from tokentape.cluster.listener import Listener
from tokentape.cluster.rounds import Rounds
from tokentape.model import clock
from tokentape.model.names import new_id

_SYNC_SECONDS = 10.0
_CONFIRM_SECONDS = 10.0
_ANSWER_SECONDS = 1.0
_RECHECK_SECONDS = 0.01
_FORGET_AFTER = 7 * clock.DAY
# Without notifications, other processes' controls and reads wait for a replica's poll.
_POLL_SECONDS_ALONE = 1.0
_POLL_SECONDS_WITH_OTHERS = 0.1
_POLL_SECONDS_LISTENING = 5.0

_REPORTED = "reported"
# Each of these two is followed by the sender's id and the number of the asker's round.
_DRAIN, _DRAINED = "drain", "drained"
_REPLICAS = replicas.select().order_by(replicas.c.id)


class Cluster:
    """The replicas, as seen from one data folder. A command looks on, and a server reports too."""

    def __init__(
        self,
        database: Database,
        recorder: Recorder,
        timeout_seconds: float,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` is called, from any thread, when the controls may have changed."""
        self.id = new_id("replica")
        self.database = database
        self.listener = Listener(database, [EVERYONE, self.id], self._receive)
        self._journal = recorder.journal
        self._wake = wake
        self._timeout = int(timeout_seconds * clock.SECOND)
        self._lock: int | None = None
        self._last_journal_id = ""
        self._is_alone = True
        self._reported: tuple[int, int] | None = None

        # These times are `clock.elapsed`, so that no clock's step makes a replica seem silent.
        self._reported_at = self._looked_at = clock.elapsed()
        self._heard: dict[str, tuple[int, int]] = {}
        """Each replica's `seen_at`, and when it wrote that."""
        # Until the second time, silence is counted only up to the first.
        self._grace = (0, 0)

        self._recorder = recorder
        self._barriers = Rounds(self._sync, "barrier")
        self._answers = Rounds(self._answer, "answer")
        self._news = threading.Condition()
        self._reports = self._round = 0
        self._awaited: set[str] = set()
        self._askers: dict[str, str] = {}

    @property
    def poll_seconds(self) -> float:
        if self.listener.is_listening:
            return _POLL_SECONDS_LISTENING
        return _POLL_SECONDS_ALONE if self._is_alone else _POLL_SECONDS_WITH_OTHERS

    def live_replicas(self) -> list[sa.Row[Any]]:
        """Return those that have been heard of in time, and are not known to have died."""
        with self.database.reading() as connection:
            rows = connection.execute(_REPLICAS).all()
        heard, since = self._hear(rows), self._listened_until() - self._timeout
        own = self._journal_id
        return [
            row
            for row in rows
            if heard[row.id] > since and (row.journal_id != own or self._holds_its_lock(row.id))
        ]

    def report(self, acknowledged: int, in_flight: int) -> None:
        """Say that this process is a replica, and alive."""
        with suppress(OSError):  # With a journal that cannot be written, it is a stranger to all.
            self._hold_lock()
        live, own = self.live_replicas(), self._journal_id if self._lock else self.id
        row = {"journal_id": own, "seen_at": clock.now()}
        row |= {"acknowledged": acknowledged, "in_flight": in_flight}
        with self.database.writing_unordered() as connection:
            beside = connection.scalars(sa.select(replicas.c.id).filter_by(journal_id=own))
            is_dead = replicas.c.id.in_([key for key in beside if not self._holds_its_lock(key)])
            is_forgotten = (replicas.c.seen_at < clock.now() - _FORGET_AFTER) & (
                replicas.c.id.not_in([other.id for other in live])
            )
            connection.execute(replicas.delete().where(is_dead | is_forgotten))
            if not connection.execute(replicas.update().filter_by(id=self.id), row).rowcount:
                connection.execute(replicas.insert(), row | {"id": self.id})
            if (acknowledged, in_flight) != self._reported:
                notify(connection, [EVERYONE], _REPORTED)
        now = clock.elapsed()
        if self._has_been_cut_off(now):
            # After an outage, give the other replicas the whole timeout to come back too.
            self._grace = (self._listened_until(), now + self._timeout)
        self._reported, self._reported_at = (acknowledged, in_flight), now
        self._is_alone = all(other.id == self.id for other in live)
        self._receive(_REPORTED)

    def leave(self) -> None:
        """Stop being waited for, once the journal is drained."""
        with suppress(StoreError, OSError):
            if self._lock is not None:
                (self._journal.folder / f"{self.id}.lock").unlink(missing_ok=True)
                os.close(self._lock)
                self._lock = None
            with self.database.writing_unordered() as connection:
                connection.execute(replicas.delete().where(replicas.c.id == self.id))
                notify(connection, [EVERYONE], _REPORTED)

    def sync(self) -> None:
        """Bring every call that any replica has answered into SQL, or raise StoreError."""
        self._barriers.join().result()

    async def synced(self) -> None:
        """Like `sync`, but the wait takes no thread."""
        await asyncio.wrap_future(self._barriers.join())

    def wait_for(
        self, revision: int, seconds: float = _CONFIRM_SECONDS, *, idle: bool = False
    ) -> None:
        """Wait until every replica has applied a control, and if `idle`, has no call running."""

        def behind(rows: list[sa.Row[Any]]) -> list[str]:
            return [r.id for r in rows if r.acknowledged < revision or (idle and r.in_flight)]

        self._wait(behind, seconds, "still has calls running" if idle else "has not confirmed it")

    @property
    def _journal_id(self) -> str:
        with suppress(OSError):  # Without a free descriptor, the last one that was read holds.
            self._last_journal_id = (self._journal.folder / "id").read_text()
        return self._last_journal_id

    def _sync(self) -> None:
        # Any replica drains the whole folder that it shares, also for one that has died.
        others = {row.journal_id: row.id for row in self.live_replicas()}
        others.pop(self._journal_id, None)
        is_asked = bool(others) and self._ask(list(others.values()))
        self._recorder.sync()
        with self._news:
            if is_asked and self._news.wait_for(lambda: not self._awaited, _ANSWER_SECONDS):
                return
            late = {key for key, one in others.items() if not is_asked or one in self._awaited}
        if not late:
            return
        # A row also reaches a replica that does not listen, or the one beside one that has died.
        with self.database.writing() as write:
            ticket = set_controls(write, {SYNC: None})

        def behind(rows: list[sa.Row[Any]]) -> list[str]:
            drained = {row.journal_id for row in rows if row.acknowledged >= ticket}
            if is_asked:
                drained |= {key for key in late if others[key] not in self._awaited}
            return [row.id for row in rows if row.journal_id in late - drained]

        self._wait(behind, _SYNC_SECONDS, "has not drained its journal")

    def _ask(self, ids: list[str]) -> bool:
        """Ask these replicas to drain, if we could hear them answer."""
        if not self.listener.is_listening:
            return False
        with self._news:
            self._round += 1
            self._awaited = set(ids)
        with self.database.reading() as connection:
            notify(connection, ids, f"{_DRAIN} {self.id} {self._round}")
        return True

    def _answer(self) -> None:
        with self._news:
            askers, self._askers = self._askers, {}
        if askers:
            self._recorder.sync()
            with self.database.reading() as connection:
                for asker, number in askers.items():
                    notify(connection, [asker], f"{_DRAINED} {self.id} {number}")

    def _receive(self, message: str | None) -> None:
        with self._news:
            match (message or "").split():
                case [kind, sender, number] if kind == _DRAIN:
                    self._askers[sender] = number
                    self._answers.join()  # If it fails, the asker's own wait ends in an error.
                case [kind, sender, number] if kind == _DRAINED and number == str(self._round):
                    self._awaited.discard(sender)
            self._reports += 1
            self._news.notify_all()
        if message in (None, CONTROLS_CHANGED):
            self._wake()

    def _hear(self, rows: Sequence[sa.Row[Any]]) -> dict[str, int]:
        """Return when each replica last reported. Its own word counts only within what we saw."""
        with self._news:
            now, heard = clock.elapsed(), {}
            for row in rows:
                seen_at, at = self._heard.get(row.id, (None, 0))
                if seen_at != row.seen_at:
                    at = now - max(clock.now() - row.seen_at, 0)
                    at = at if seen_at is None else max(at, self._looked_at)
                heard[row.id] = (row.seen_at, at)
            self._heard, self._looked_at = heard, now
        return {key: at for key, (_, at) in heard.items()}

    def _has_been_cut_off(self, now: int) -> bool:
        return now - self._reported_at > self._timeout / 2

    def _listened_until(self) -> int:
        """While the database is away all are silent, and that is when their journals fill."""
        now, (began, ends) = clock.elapsed(), self._grace
        if now < ends:
            return began
        return self._reported_at if self._has_been_cut_off(now) else now

    def _wait(self, behind: Callable[[list[Any]], list[str]], seconds: float, fault: str) -> None:
        started = time.monotonic()
        self._wake()  # This replica is not to wait for its own poll.
        while True:
            reports = self._reports
            if not (late := behind(self.live_replicas())):
                return
            waited = time.monotonic() - started
            if waited > seconds:
                raise StoreUnavailableError(
                    f"The replica {late[0]} {fault} after {seconds:g} s. One that stays silent "
                    f"for {self._timeout / clock.SECOND:g} s is no longer waited for."
                )
            pause = _RECHECK_SECONDS + min(waited / 10, 0.2)
            if self.listener.is_listening:
                pause = min(_ANSWER_SECONDS, seconds - waited + _RECHECK_SECONDS)
            with self._news:
                if self._reports == reports:
                    self._news.wait(pause)

    def _holds_its_lock(self, replica_id: str) -> bool:
        path = self._journal.folder / f"{replica_id}.lock"
        try:
            with path.open("rb") as file:
                if not lock(file.fileno(), Mode.TRY_SHARED):
                    return True
        except OSError as error:  # Not being able to look proves no death.
            return not isinstance(error, FileNotFoundError)
        with suppress(OSError):
            path.unlink()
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
