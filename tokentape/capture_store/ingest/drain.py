"""Moving the journal's calls into SQL. A call that cannot go there leaves a gap in its place."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokentape.capture_store.database import StoreError, StoreUnavailableError
from tokentape.capture_store.encoding import codec
from tokentape.capture_store.encoding.sections import Sections, pack, size_of
from tokentape.capture_store.ingest.entries import Entries, NoBaseError
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.ingest.journal import Journal, Segment, open_segment, writer_of
from tokentape.model.capture import Capture, Links

logger = logging.getLogger(__name__)

_BATCH_BYTES = 32 << 20  # Of whole calls. A segment's deltas can stand for gigabytes.
_PASSING = (StoreError, OSError, MemoryError)
"""Faults that say nothing about the entry at hand."""


class LeftToItsWriterError(StoreUnavailableError):
    """An entry's base is deleted, and the process that wrote it may still have the call whole."""


@dataclass(slots=True)
class _Outcome:
    """What became of one segment's entries."""

    stored: set[str] = field(default_factory=set)
    lost: dict[str, str] = field(default_factory=dict)
    """The cause, by the id of the exchange."""
    refused: list[Capture] = field(default_factory=list)
    has_unread: bool = False


class Drain:
    """One thread at a time may use it. `on_loss` is told of each call that it marks as lost."""

    def __init__(
        self,
        journal: Journal,
        entries: Entries,
        ingester: Ingester,
        on_loss: Callable[[Capture, str], None],
    ) -> None:
        self._journal = journal
        self._entries = entries
        self._ingester = ingester
        self._on_loss = on_loss
        self._done: dict[Path, int] = {}
        """How many entries are in SQL, of each segment that was in use when it was read."""
        self._undeleted: dict[Path, bool] = {}
        """Segments that are drained and could not be removed, and whether each is to be kept."""

    def run(self, *, even_if_in_use: bool) -> None:
        """Drain each process's segments in order, since an entry's base comes before it."""
        paths = self._journal.all_paths()
        self._done = {path: self._done[path] for path in self._done.keys() & paths}
        skipped = set()
        left = None
        for path in paths:
            if writer_of(path) in skipped:
                continue
            try:
                with open_segment(path, even_if_in_use=even_if_in_use) as segment:
                    if segment and path in self._undeleted:
                        self._discard(segment, keep=self._undeleted[path])
                    elif segment:
                        self._drain(segment)
                    elif path.exists():
                        skipped.add(writer_of(path))
            except LeftToItsWriterError as error:
                skipped.add(writer_of(path))
                left = error
        if left and even_if_in_use:
            raise left

    def store_gaps(self, calls: Sequence[Capture]) -> None:
        try:
            self._ingester.mark_gaps(calls)
        except _PASSING:
            raise
        except Exception:
            self._ingester.mark_gaps([replace(call, links=Links()) for call in calls])
            logger.exception("Gaps are marked, but their calls are not matched with others.")

    def _drain(self, segment: Segment) -> None:
        outcome = _Outcome()
        batch: dict[str, tuple[Capture, Sections]] = {}
        size = 0

        def sections_of(key: str) -> Sections | None:
            return batch[key][1] if key in batch else self._ingester.sections_of(key)

        for entry in segment.entries[self._done.get(segment.path, 0) :]:
            try:
                sections = self._entries.read(entry, sections_of)
                capture = codec.capture_of(sections)
            except NoBaseError as error:
                self._note_no_base(error, segment, outcome)
                continue
            except _PASSING:
                raise
            except Exception:
                outcome.lost[""] = "its entry cannot be read"
                self._set_aside(entry, segment)
                continue
            batch[capture.exchange.id] = capture, sections
            if (size := size + size_of(sections)) >= _BATCH_BYTES:
                self._store(batch.values(), segment, outcome)
                batch, size = {}, 0
        self._store(batch.values(), segment, outcome)

        is_short = segment.is_damaged or len(segment.marks) > len(segment.entries)
        if is_short or outcome.lost:
            self._mark_losses(segment, outcome)
        else:
            self._done[segment.path] = len(segment.entries)
        if segment.is_ours:
            if keep := segment.is_damaged or outcome.has_unread:
                logger.error(
                    "%s is damaged, or rests on a lost call. It is kept in rejected/ beside it.",
                    segment.path,
                )
            self._discard(segment, keep=keep)

    def _discard(self, segment: Segment, *, keep: bool) -> None:
        """A disk that has turned read-only must not keep later calls and gaps out of SQL."""
        self._undeleted[segment.path] = keep
        with suppress(OSError):
            self._journal.discard(segment, keep=keep)
            del self._undeleted[segment.path]

    def _note_no_base(self, error: NoBaseError, segment: Segment, outcome: _Outcome) -> None:
        if self._ingester.stored([error.exchange_id]):
            return
        is_foreign = writer_of(segment.path) != self._journal.writer
        if is_foreign and self._journal.is_still_written(segment):
            raise LeftToItsWriterError(
                f"The call {error.exchange_id} waits for the process that served it"
            )
        outcome.lost[error.exchange_id] = str(error)
        outcome.has_unread = True

    def _store(
        self, batch: Collection[tuple[Capture, Sections]], segment: Segment, outcome: _Outcome
    ) -> None:
        try:
            self._ingester.ingest([capture for capture, _ in batch])
        except _PASSING:
            raise
        except Exception:
            # One bad entry must not sink its neighbours.
            for capture, sections in batch:
                try:
                    self._store_even_ungrouped(capture)
                except _PASSING:
                    raise
                except Exception as error:
                    outcome.lost[capture.exchange.id] = repr(error)
                    outcome.refused.append(codec.decode_mark(codec.encode_mark(capture)))
                    self._set_aside(pack(sections), segment)
        ids = {capture.exchange.id for capture, _ in batch}
        outcome.stored |= ids - outcome.lost.keys()
        self._entries.release(ids)

    def _store_even_ungrouped(self, capture: Capture) -> None:
        try:
            self._ingester.ingest([capture])
        except _PASSING:
            raise
        except Exception:
            self._ingester.ingest([replace(capture, links=Links())])
            logger.exception("%s is stored, but not matched with other calls.", capture.exchange.id)

    def _set_aside(self, entry: bytes, segment: Segment) -> None:
        if segment.is_ours:
            try:
                where = f"It is kept in {self._journal.set_aside(entry)}"
            except OSError as error:
                where = f"Nor could it be kept: {error}"
            logger.exception("A call could not be stored. %s.", where)

    def _mark_losses(self, segment: Segment, outcome: _Outcome) -> None:
        # A segment of format 1 has no index, so only what SQL refused is known.
        known = (*map(codec.decode_mark, segment.marks), *outcome.refused)
        calls = {c.exchange.id: c for c in known if c.exchange.id not in outcome.stored}
        for key in self._ingester.stored(list(calls)):
            del calls[key]
        self.store_gaps(list(calls.values()))
        self._entries.forget_bases()
        for key, call in calls.items() if segment.is_ours else ():
            self._on_loss(call, outcome.lost.get(key, "its entry is damaged"))
