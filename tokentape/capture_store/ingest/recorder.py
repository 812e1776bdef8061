"""The way from the relay into SQL: append to the journal now, drain it in the background."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace

from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.encoding.codec import decode_capture, encode_capture
from tokentape.capture_store.ingest.group_commit import GroupCommit
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.ingest.journal import Gaps, Journal, Segment, open_segment
from tokentape.model.capture import Capture, Links

logger = logging.getLogger(__name__)

_BATCH_SECONDS = 1.0  # No reader waits for this: each drains the journal first.
_ROOM_FOR_A_CALL = 256 << 10


class Recorder:
    def __init__(self, journal: Journal, database: Database) -> None:
        self.journal = journal
        self.journal_error: str | None = None
        """Why the latest call could not be journaled, if it could not."""
        self.database_error: str | None = None
        self.lost_calls = 0
        self._ingester = Ingester(database)
        self._gaps = Gaps(journal)
        self._commits = GroupCommit(self._commit)
        self._draining = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def record(self, capture: Capture) -> bool:
        """Append a call, and return whether that worked. It never raises or waits for SQL."""
        try:
            capture.entry_number = self.journal.append(encode_capture(capture))
        except Exception as error:
            if isinstance(error, OSError):
                self.journal_error = str(error)
            cause = f"cannot write the journal: {error}"
            self.record_gap(capture.exchange.trajectory_id, capture.run, cause)
            return False
        self.journal_error = None
        return True

    async def synced(self, capture: Capture) -> bool:
        """Wait until a recorded call is on the disk, and return whether it is."""
        if capture.entry_number is None or not self.journal.syncs:
            return capture.entry_number is not None
        return await self._commits.join(capture)

    def record_gap(self, trajectory_id: str, run: str | None, cause: str) -> None:
        """Note a call that was served but not captured."""
        self.lost_calls += 1
        # No trajectory's name holds a slash.
        self._gaps.add(f"{trajectory_id}/{run}" if run else trajectory_id)
        logger.error("A call of %r was not captured, so it has a gap: %s", trajectory_id, cause)

    def sync(self) -> None:
        """Bring every call answered so far into SQL, or raise StoreError."""
        self._drain(even_if_in_use=True)

    def start(self) -> None:
        self._gaps.reserve()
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
            self.journal.seal()
            self._gaps.close()
        return True

    def _commit(self, captures: Sequence[Capture]) -> list[bool]:
        self.journal.flush()
        results = [(c.entry_number or 0) > self.journal.failed_up_to for c in captures]
        for capture, is_synced in zip(captures, results, strict=True):
            if not is_synced:
                self.journal_error = str(self.journal.sync_error)
                cause = f"cannot sync the journal: {self.journal.sync_error}"
                self.record_gap(capture.exchange.trajectory_id, capture.run, cause)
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
            if self.journal_error:
                self._check_journal()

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
                self._drain_segments(even_if_in_use=False)
                self.journal.seal()
                self._drain_segments(even_if_in_use=even_if_in_use)
            finally:
                self.journal.measure()
            with self._gaps.taken(even_if_in_use=even_if_in_use) as gaps:
                if gaps:
                    parts = (gap.partition("/") for gap in sorted(gaps))
                    self._ingester.mark_gaps([(name, run or None) for name, _, run in parts])

    def _drain_segments(self, *, even_if_in_use: bool) -> None:
        for path in self.journal.paths():
            with open_segment(path, even_if_in_use=even_if_in_use) as segment:
                if segment is None:
                    continue
                self._ingest(segment)
                if segment.is_ours:
                    if segment.is_damaged:
                        logger.error("%s is damaged. It is kept in rejected/ beside it.", path)
                    self.journal.discard(segment)

    def _ingest(self, segment: Segment) -> None:
        try:
            self._ingester.ingest([decode_capture(entry) for entry in segment.entries])
        except StoreError:
            raise
        except Exception:
            # One bad entry must not sink its neighbours.
            for entry in segment.entries:
                self._ingest_alone(entry, segment)

    def _ingest_even_ungrouped(self, capture: Capture) -> None:
        try:
            self._ingester.ingest([capture])
        except StoreError:
            raise
        except Exception:
            self._ingester.ingest([replace(capture, links=Links())])
            logger.exception("%s is stored, but not matched with other calls.", capture.exchange.id)

    def _ingest_alone(self, entry: bytes, segment: Segment) -> None:
        capture = None
        try:
            capture = decode_capture(entry)
            self._ingest_even_ungrouped(capture)
        except StoreError:
            raise
        except Exception as error:
            if segment.is_ours:
                path = self.journal.set_aside(entry)
                logger.exception("A call could not be stored. It is kept in %s.", path)
            if capture:
                self.record_gap(capture.exchange.trajectory_id, capture.run, repr(error))
