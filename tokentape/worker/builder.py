"""Bringing a trajectory's stored records up to date: once, however many wait for them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial

from tokentape.capture_store import leases, queries, records
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.capture_store.images import Use, used_by
from tokentape.capture_store.records import Draft
from tokentape.capture_store.trajectories import find_row
from tokentape.engines.base import version_names
from tokentape.engines.samples import Sample
from tokentape.model.exchange import Exchange
from tokentape.model.images import bytes_in
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.images import sent_urls
from tokentape.tokenization.outlines import Outline
from tokentape.tokenization.records import Outlines, as_built
from tokentape.worker.requeuer import lacking_tokenizers

logger = logging.getLogger(__name__)

Tokenize = Callable[[Sequence[Exchange]], Outlines]

LIMIT_SECONDS = 600.0
"""A build that takes longer counts as hung."""
AT_ONCE = 4

_SHORT_PAUSE_SECONDS = 1.0
_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 0.5


class BuildError(Exception):
    """One try has failed, and the trajectory may be why."""


class BuildPendingError(StoreUnavailableError):
    """The records are not there yet. Their trajectory's revision rises when they are."""


def derive(database: Database, tokenize: Tokenize, key: str) -> Draft | None:
    """Make a trajectory's records, and write nothing. Return None if it is gone."""
    try:
        with database.reading() as connection:
            if (source := find_row(connection, key)) is None or source.id != key:
                return None
            (info,) = queries.describe(connection, [source])
            exchanges = queries.list_exchanges(connection, key)
            stored_images = used_by(connection, [key])
        info = as_built(info, outlines := tokenize(exchanges), exchanges)
        lacking = lacking_tokenizers(exchanges, outlines, source.revision)
        rows, versions = records.to_rows(outlines), _weight_versions(outlines, exchanges)
        images = _images_to_store(outlines, exchanges, stored_images)
        made = (rows, lacking, versions, images)
        return Draft(info, source.exchanges_revision, *made, refusal=info.build_error)
    except StoreError:
        raise
    except Exception as fault:
        logger.exception("The records of %r could not be built.", key)
        raise BuildError(f"{type(fault).__name__}: {fault}") from fault


def _images_to_store(
    outlines: list[Outline], exchanges: list[Exchange], stored: set[bytes]
) -> list[Use]:
    calls, uses = {exchange.id: exchange for exchange in exchanges}, {}
    for outline in (outline for outline in outlines if outline.images):
        last = outline.generations[-1]
        urls = sent_urls(Sample.of(calls[last.exchange_id], last.index))
        for image, url in zip(outline.images, urls, strict=True):
            if image.sha256 and (key := bytes.fromhex(image.sha256)) not in stored:
                uses[key] = Use(last.exchange_id, key, partial(bytes_in, url))
    return list(uses.values())


def _weight_versions(
    outlines: list[Outline], exchanges: list[Exchange]
) -> list[tuple[str | None, int]]:
    """Side calls are left out: they are not trained, and may be another model's."""
    calls = {exchange.id: exchange for exchange in exchanges if not exchange.purpose}
    found: dict[str | None, int] = {}
    for generation in (g for one in outlines if not one.purpose for g in one.generations):
        if call := calls.get(generation.exchange_id):
            first, *later = version_names(generation.weight_versions)
            # Unnamed weights that come in mid-reply are no older than those that it began under.
            for name, at in ((first, call.started_at), *((n, call.ended_at) for n in later if n)):
                found[name] = min(found.get(name, at), at)
    return list(found.items())


class Builder:
    """Leases trajectories, has their records derived here or in a child, and stores them."""

    def __init__(self, database: Database, derive: Callable[[str], Draft | None]) -> None:
        self.database = database
        self._derive = derive
        self._jobs: dict[str, Future[Draft | None]] = {}
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(AT_ONCE)

    def update(self, key: str, patience: float | None = None) -> Draft | None:
        """Wait until a trajectory is not stale, or raise BuildPendingError.

        If calls came during the build, return what was built: it has all those from before.
        With `patience`, wait only that many seconds, and not at all for a build that a reader has
        already given up on.
        """
        deadline, asked_at = time.monotonic() + (patience or LIMIT_SECONDS), None
        pause = _POLL_SECONDS
        while True:
            with self.database.reading() as connection:
                if (state := leases.state(connection, key)) is None:
                    return None
            asked_at = asked_at or state.revision
            left = deadline - time.monotonic()
            is_slow = state.held_seconds > 0 and state.note == leases.UNDER_WAY
            if state.is_pausing and state.held_seconds > _SHORT_PAUSE_SECONDS:
                raise _pending(key, f"It will be tried again, after: {state.note}")
            if is_slow and (left <= 0 or patience):
                raise _pending(key, leases.UNDER_WAY)
            if left <= 0:
                with self.database.writing() as write:
                    is_behind = leases.pass_over(write, key)
                if is_behind:
                    raise _pending(key, leases.UNDER_WAY)
            elif job := (self._jobs.get(key) if state.held_seconds else self.start(key)):
                draft = job.result() if wait([job], left).done else None
                if draft and draft.trajectory.revision >= asked_at:
                    return draft
            else:
                time.sleep(pause)  # Another process is building it.
                pause = min(pause * 1.25, _LONGEST_POLL_SECONDS)

    def start(self, key: str, *, force: bool = False) -> Future[Draft | None]:
        """Begin one try, or join this process's. It gives a draft only if that came too late."""
        with self._lock:
            if key not in self._jobs:
                job = Future[Draft | None]()
                # Not a pool's thread: a build that hangs must not keep the process from ending.
                arguments = (job, key, force)
                threading.Thread(None, self._run, "build", arguments, daemon=True).start()
                self._jobs[key] = job
            return self._jobs[key]

    def jobs(self) -> list[Future[Draft | None]]:
        with self._lock:
            return list(self._jobs.values())

    def _run(self, job: Future[Draft | None], key: str, force: bool) -> None:
        try:
            try:
                with self._slots:
                    draft = self._try(key, force)
            finally:
                with self._lock:
                    del self._jobs[key]
        except BaseException as error:
            job.set_exception(error)
        else:
            job.set_result(draft)

    def _try(self, key: str, force: bool) -> Draft | None:
        with self.database.writing() as write:
            if (tries := leases.take(write, key, force=force)) is None:
                return None
            if tries > leases.TRIES:
                error = f"{leases.TRIES} tries have failed, and the last one's process died."
                records.save_failure(write, key, error)
                return None
        try:
            with self._renewing(key, tries):
                draft = self._derive(key)
            return self._save(draft, tries) if draft else None
        except StoreError:
            with suppress(StoreError), self.database.writing() as write:
                leases.give_back(write, key, tries)
            raise
        except Exception as fault:
            error = str(fault) if isinstance(fault, BuildError) else repr(fault)
            with self.database.writing() as write:
                if tries < leases.TRIES:
                    leases.pause(write, key, tries, error)
                else:
                    records.save_failure(write, key, error)
            return None

    def _save(self, draft: Draft, tries: int) -> Draft | None:
        fault = AttributionFailure.INTERNAL_ERROR
        is_final = tries == leases.TRIES or all(
            row["attribution_failure"] != fault for row in draft.rows
        )
        with self.database.writing() as write:
            if not records.save_records(write, draft, is_final=is_final):
                return draft
            if not is_final:
                leases.pause(write, draft.trajectory.id, tries, "Labelling failed.")
        return None

    @contextmanager
    def _renewing(self, key: str, tries: int) -> Iterator[None]:
        done, deadline = threading.Event(), time.monotonic() + LIMIT_SECONDS

        def renew() -> None:
            while not done.wait(leases.LEASE_SECONDS / 4) and time.monotonic() < deadline:
                with suppress(StoreError), self.database.writing() as write:
                    leases.renew(write, key, tries)

        (thread := threading.Thread(target=renew, name="lease", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _pending(key: str, why: str) -> BuildPendingError:
    return BuildPendingError(f"The records of {key!r} are not built yet. {why}")
