"""The way from the relay into SQL: append to the journal now, drain it in the background."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.drain import Drain, LeftToItsWriterError
from tokentape.capture_store.ingest.entries import Entries
from tokentape.capture_store.ingest.gaps import Gaps
from tokentape.capture_store.ingest.group_commit import GroupCommit
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.owner import note_reached
from tokentape.model.capture import Capture

logger = logging.getLogger(__name__)

_BATCH_SECONDS = 1.0  # No reader waits for this: each drains the journal first.
_WAITS_FOR_A_WRITER = 30
_ROOM_FOR_A_CALL = 256 << 10


class Recorder:
    def __init__(
        self, journal: Journal, database: Database, claim: ExitStack | None = None
    ) -> None:
        """A server gives its claim on the journal, which ends with `stop`."""
        self.journal = journal
        self._database = database
        self._claim = claim or ExitStack()
        self.journal_error: str | None = None
        """Why the latest call could not be journaled, if it could not."""
        self.database_error: str | None = None
        self.lost_calls = 0
        self._entries = Entries(journal)
        self._segments = Drain(journal, self._entries, Ingester(database), self._tell_of_loss)
        self._gaps = Gaps(journal)
        self._commits = GroupCommit(self._commit)
        self._draining = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def record(self, capture: Capture) -> bool:
        """Append a call, and return whether that worked. It never raises or waits for SQL."""
        try:
            capture.entry_number = self._entries.append(capture)
        except Exception as error:
            if isinstance(error, OSError):
                self.journal_error = str(error)
            self.record_gap(capture, f"cannot write the journal: {error}")
            return False
        self.journal_error = None
        return True

    async def synced(self, capture: Capture) -> bool:
        """Wait until a recorded call, or else its gap, is on the disk. Return whether it is."""
        if not self.journal.syncs:
            return capture.entry_number is not None
        return await self._commits.join(capture)

    def record_gap(self, capture: Capture, cause: str) -> None:
        """Note a call that was served but not captured."""
        self._gaps.add(capture)
        self._tell_of_loss(capture, cause)

    def sync(self) -> None:
        """Bring every call answered so far into SQL, or raise StoreError."""
        for _ in range(_WAITS_FOR_A_WRITER):
            with suppress(LeftToItsWriterError):
                return self._drain(even_if_in_use=True)
            time.sleep(_BATCH_SECONDS / 10)
        return self._drain(even_if_in_use=True)

    def start(self) -> None:
        self._look_after_files()
        self._check_journal()
        self._thread = threading.Thread(target=self._run, name="drain", daemon=True)
        self._thread.start()

    def stop(self) -> bool:
        """Return whether all was drained. What was not stays in the journal for the next start."""
        self._stopping.set()
        if self._thread:
            self._thread.join()
        self._commits.stop()
        try:
            self._drain(even_if_in_use=False)
        except (StoreError, OSError):
            return False
        finally:
            self.journal.close()
            self._gaps.reserve()
            self._gaps.close()
            self._claim.close()
        return True

    def _tell_of_loss(self, capture: Capture, cause: str) -> None:
        self.lost_calls += 1
        name = capture.exchange.trajectory_id
        logger.error("A call of %r was not captured, so it has a gap: %s", name, cause)

    def _commit(self, captures: Sequence[Capture]) -> list[bool]:
        self.journal.flush()
        results = [(c.entry_number or 0) > self.journal.failed_up_to for c in captures]
        for capture, is_synced in zip(captures, results, strict=True):
            if capture.entry_number and not is_synced:
                self.journal_error = str(self.journal.sync_error)
                self._entries.forget_bases()
                self.record_gap(capture, f"cannot sync the journal: {self.journal.sync_error}")
        self._gaps.flush()
        return results

    def _run(self) -> None:
        failure = None
        while not self._stopping.wait(_BATCH_SECONDS):
            try:
                self._drain(even_if_in_use=False)
            except Exception as error:
                if str(error) != failure:
                    logger.error("Calls wait in the journal: %s", error)
                failure = str(error)
            else:
                if failure:
                    logger.info("The journal is drained again.")
                failure = None
            self.database_error = failure
            self._look_after_files()
            if self.journal_error:
                self._check_journal()

    def _look_after_files(self) -> None:
        self._gaps.reserve()
        self._gaps.flush()
        if self._database.was_reached:
            note_reached(self.journal)

    def _check_journal(self) -> None:
        """Find out whether calls can be journaled, without losing one to learn it."""
        try:
            self.journal.measure()
            self.journal.check_room(_ROOM_FOR_A_CALL)
        except OSError as error:
            if self.journal_error is None:
                logger.error("The journal cannot be written: %s", error)
            self.journal_error = str(error)
        else:
            self.journal_error = None

    def _drain(self, *, even_if_in_use: bool) -> None:
        with self._draining:
            try:
                # The backlog goes first: sealing during an outage would only multiply the files.
                self._segments.run(even_if_in_use=False)
                self.journal.seal()
                self._segments.run(even_if_in_use=even_if_in_use)
            except OSError:
                self._gaps.drain(self._segments.store_gaps, even_if_in_use=False)
                raise
            finally:
                self.journal.measure()
            self._gaps.drain(self._segments.store_gaps, even_if_in_use=even_if_in_use)
