"""`tokentape worker`, `rebuild`, `prune` and `migrate`."""

import re
import signal
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from pydantic import Field, field_validator
from rich.progress import track

from tokentape.app import logs
from tokentape.app.building import make_builder, make_reader, note_build_options
from tokentape.app.settings import BuildSettings, StoreSettings, WorkerSettings
from tokentape.app.store import open_database, synced_database
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store import pruning
from tokentape.capture_store.database import Database, DiskFullError, StoreUnavailableError
from tokentape.capture_store.queries import conditions, get_trajectory
from tokentape.capture_store.records import mark_stale, stale_ids
from tokentape.capture_store.schema import trajectories
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import CommandError, err, out
from tokentape.model import clock
from tokentape.model.names import counted
from tokentape.model.trajectory import Filters
from tokentape.worker.builder import Builder, BuildPendingError
from tokentape.worker.indexer import Indexer

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


class WorkerOptions(WorkerSettings):
    once: bool = Field(default=False, description="Build and index all that is behind, then exit.")
    heartbeat_file: Path | None = Field(
        default=None, description="A file to touch while all is well, for a health check."
    )


class PruneOptions(StoreSettings):
    older_than: str = Field(description="The time since the last call or label: 12h, 30d, 2w.")
    dry_run: bool = Field(default=False, description="Only count what would be deleted.")
    split_groups: bool = Field(
        default=False, description="Also delete rewarded ones whose group stays in part."
    )

    @field_validator("older_than")
    @classmethod
    def _check_age(cls, text: str) -> str:
        if not re.fullmatch(r"[0-9]{1,6}[smhdw]", text):
            raise ValueError(f"expected a number and s, m, h, d or w, such as 30d, got {text!r}")
        return text

    @property
    def age(self) -> int:
        return int(self.older_than[:-1]) * _UNIT_SECONDS[self.older_than[-1]] * clock.SECOND


def worker(settings: WorkerOptions) -> None:
    """Build records from captured exchanges."""
    logs.use_format(settings.log_format)
    if settings.once:
        with synced_database(settings) as database:
            _index(database)
            _catch_up(settings, database, Filters())
        return
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with closing(open_database(settings)) as database:
        beat = settings.heartbeat_file.touch if settings.heartbeat_file else lambda: None
        with suppress(StoreUnavailableError):  # It waits for a database that is only away.
            database.check_schema()
            note_build_options(settings, database)
        process = WorkerProcess(settings, background=True, niceness=0)
        indexer = Indexer(database, process.make_entries)
        process.start(Builder(database, process.derive), indexer, beat)
        stop.wait()
        process.stop()


def rebuild(settings: BuildSettings, selection: FilterOptions) -> None:
    """Derive records again from the exchanges. Their ids stay the same."""
    filters = selection.to_filters()
    with synced_database(settings) as database:
        if filters.needs_index or filters.needs_records:
            make_reader(settings, database).prepare_fully(filters)
        with database.writing() as write:
            mark_stale(write, *conditions(filters))
        # A running worker may get to some first, with other settings.
        _catch_up(settings, database, filters, force=True)


def prune(settings: PruneOptions, selection: FilterOptions) -> None:
    """Delete old trajectories with their exchanges and records, and free their space."""
    action = pruning.count_old if settings.dry_run else pruning.prune
    with ExitStack() as stack:
        try:
            database = stack.enter_context(synced_database(settings))
        except DiskFullError:
            err.print("The disk is full, so calls that wait in a journal do not count as changes.")
            database = stack.enter_context(closing(open_database(settings)))
            if not settings.dry_run:
                stack.enter_context(database.reserve.released())
        database.check_schema()  # It also sets the clock.
        before = clock.now() - settings.age
        if (filters := selection.to_filters()).needs_index:
            _index(database)
        found = action(database, before, filters, split_groups=settings.split_groups)
    verb = "Would delete" if settings.dry_run else "Deleted"
    what = counted(found.deleted, "trajectory")
    out.print(f"{verb} {what} last changed before {clock.to_iso(before)}.")
    if found.kept:
        out.print(
            f"Kept {found.kept:,} that the advantages of other members of their group rest on. "
            "--split-groups deletes them too."
        )


def migrate(settings: StoreSettings) -> None:
    """Bring the database's schema up to date."""
    with closing(open_database(settings)) as database:
        database.migrate()
        out.print(f"{database.name} is up to date.")


def _index(database: Database) -> None:
    indexer, began = Indexer(database), clock.now()
    while indexer.index_some(trajectories.c.updated_at <= began):
        pass


def _catch_up(
    settings: BuildSettings, database: Database, filters: Filters, *, force: bool = False
) -> None:
    builder = make_builder(settings, database)
    with database.reading() as connection:
        behind = stale_ids(connection, filters)
    records, failed = 0, []
    for name in track(behind, "Building", console=err, transient=True, disable=not err.is_terminal):
        try:
            draft = builder.start(name, force=True).result() if force else None
            draft = draft or builder.update(name)
        except BuildPendingError:
            failed.append(name)
            continue
        with database.reading() as connection:
            info = get_trajectory(connection, name)
        if info and info.build_error:
            failed.append(name)
        elif info:
            records += len(draft.rows) if draft else info.record_count or 0
    built_from = counted(len(behind) - len(failed), "trajectory")
    out.print(f"Built {counted(records, 'record')} from {built_from}.")
    if failed:
        raise CommandError(f"{len(failed):,} could not be built, among them {failed[0]!r}.")
