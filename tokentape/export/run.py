"""One run of an export, and what it is asked to write.

With a cursor, the order is: note the run in the cursor, write, publish, move the cursor. Publishing
is the one step that decides. If the process dies, the next run looks whether that step was taken,
and then either moves the cursor or removes what was written.
"""

import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from json import dumps
from secrets import token_hex
from typing import Any

from tokentape.capture_store.database import StoreError
from tokentape.capture_store.export_cursors import Cursor, ExportMark, scan
from tokentape.capture_store.locks import Mode
from tokentape.capture_store.pruning import PRUNING_LOCK
from tokentape.capture_store.records import NO_RECORD
from tokentape.export import files
from tokentape.export.card import CARD, card_of
from tokentape.export.files import MANIFEST, CheckedFile, ExportError, FileType, open_folder
from tokentape.export.notes import Notes
from tokentape.export.preparing import Preparation, Preparer
from tokentape.export.splitting import Split, Splitter
from tokentape.export.tokens import Findings
from tokentape.formats.registry import Format, FormatOptions, Shaped, Shaper
from tokentape.formats.selection import LeftOut, TrajectoryData
from tokentape.model import clock
from tokentape.model.fields import Fields
from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.trajectory import KEYED_FILTERS, Filters
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.worker.builder import BuildPendingError
from tokentape.worker.reader import Baselines, RecordReader

DEFAULT_IDLE_SECONDS = 900
DEFAULT_SHARD_MB = 256

_FILTERS = Fields(
    "model run group since until min_reward max_reward finished metadata q tool user "
    "request_metadata min_length max_length min_metric max_metric"
)


@dataclass(frozen=True, slots=True)
class ExportRequest:
    destination: str
    """A folder or an s3:// address, in which the run makes a folder of its own."""
    file_type: FileType = FileType.PARQUET
    options: FormatOptions = field(default_factory=FormatOptions)
    filters: Filters = field(default_factory=Filters)
    cursor: str | None = None
    idle_seconds: float = 0
    """How long an unfinished trajectory must have been left alone."""
    shard_bytes: int = DEFAULT_SHARD_MB << 20
    preparation: Preparation = field(default_factory=Preparation)

    def __post_init__(self) -> None:
        self.preparation.check(self.options.format)
        if self.file_type is FileType.PARQUET and not self.options.format.shape.columns:
            raise ExportError(f"The format {self.options.format} has no fixed columns. Use jsonl.")

    def settings(self) -> JsonObject:
        """Return all that decides which rows there are and how they are read, as plain JSON."""
        filters = _FILTERS.dump(self.filters)
        for kind in KEYED_FILTERS:
            filters[kind] = sorted(f"{key}={value}" for key, value in filters[kind]) or None
        filters = without_nulls(filters)
        filters |= {name: clock.to_iso(filters[name]) for name in {"since", "until"} & {*filters}}
        return {
            "format": self.options.format.value,
            "file_type": self.file_type.value,
            "filters": filters,
            "max_tokens": self.options.max_tokens,
            "include": sorted(kind.value for kind in self.options.include),
            "exclude": sorted(caveat.value for caveat in self.options.exclude),
            "scale_advantages": self.options.scale_advantages,
            **self.preparation.settings(),
        }

    def cursor_settings(self) -> JsonObject:
        return self.settings() | self.preparation.private_settings()


SCHEMA_VERSION = 1
INDEX = "trajectories.ndjson"

_MARKS_AT_ONCE = 500
_ERRORS_SHOWN = 10
_GROUPS_TOGETHER = """SELECT id, written_revision FROM due WHERE split = ?
    ORDER BY min(rowid) OVER (PARTITION BY run, coalesce(group_name, rowid)), rowid"""
_RUN_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")

Progress = Callable[[int, int], None]
"""Is told how many trajectories are done, and of how many."""


@dataclass(slots=True)
class Exported:
    location: str | None = None
    """None if a cursor found nothing new."""
    rows: int = 0
    trajectories: int = 0
    waiting: int = 0
    """Trajectories that are neither finished nor idle yet."""
    unrelated: int = 0
    """Earlier exports in the destination that this one does not continue, and so may repeat."""
    left_out: Counter[str] = field(default_factory=Counter)
    caveats: Counter[str] = field(default_factory=Counter)
    withdrawn: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)
    build_errors: dict[str, str] = field(default_factory=dict)
    """Why the first few trajectories could not be built. The index has all."""
    splits: Counter[str] = field(default_factory=Counter)
    finds: Counter[str] = field(default_factory=Counter)
    redacted: int = 0
    """Trajectories whose rows have placeholders."""
    tokens: Findings = field(default_factory=Findings)


def export(
    reader: RecordReader,
    request: ExportRequest,
    progress: Progress | None = None,
    tokenizers: Tokenizers | None = None,
    *,
    is_own: bool = False,
) -> Exported:
    """`is_own` says that the stored records may have been built with other tokenizers."""
    cursor = None if request.cursor is None else Cursor(reader.database, request.cursor)
    with (
        cursor.held() if cursor else nullcontext(),
        reader.database.lock(PRUNING_LOCK, Mode.SHARED),
        closing(sqlite3.connect("")) as scratch,  # All that grows with the store waits on disk.
    ):
        if cursor:
            if pending := cursor.state.pending:
                folder = open_folder(pending["location"])
                folder.clean_up()
                cursor.end_run(published=folder.is_published())
            _check_settings(cursor, request.cursor_settings())
        notes, asked = Notes(scratch, cursor), request.preparation
        preparer = Preparer(
            asked, request.options, tokenizers, is_own=is_own, scratch=scratch, notes=notes
        )
        return _Run(reader, request, cursor, progress, preparer, scratch, notes).execute()


def _check_settings(cursor: Cursor, settings: JsonObject) -> None:
    """Under other settings, what the cursor has marked as written would be missing."""
    stored = cursor.state.settings or {}
    # Older cursors lack these.
    unstated: JsonObject = {"exclude": [], **Preparation().settings()} if stored else {}
    for name, before in (unstated | stored).items():
        if settings.get(name) != before:
            raise ExportError(
                f"The cursor {cursor.name!r} was made with {name} {dumps(before)}, not "
                f"{dumps(settings.get(name))}. Use its settings, or another cursor."
            )


class _Run:
    def __init__(
        self,
        reader: RecordReader,
        request: ExportRequest,
        cursor: Cursor | None,
        tell: Progress | None,
        preparer: Preparer,
        scratch: sqlite3.Connection,
        notes: Notes,
    ) -> None:
        self._preparer, self._scratch, self._notes = preparer, scratch, notes
        self._reader, self._request, self._cursor, self._tell = reader, request, cursor, tell
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{token_hex(4)}"
        self._folder = open_folder(f"{request.destination.removesuffix('/')}/{name}")
        self._baselines = Baselines(reader.database, request.options, request.filters)
        self._shaper = Shaper(request.options, cursor.state.model if cursor else None)
        self._result = Exported(finds=preparer.finds, tokens=preparer.tokens.findings)
        self._marks: list[ExportMark] = []
        self._emptied: list[str] = []
        """Of the marked trajectories, those whose earlier rows are replaced by none."""
        self._checked = self._done = self._total = 0

    def execute(self) -> Exported:
        self._folder.is_published()  # A place that cannot be reached must not get into the cursor.
        is_continuing = bool(self._cursor and self._cursor.state.settings)
        try:
            self._write()
        except BaseException:
            # The cause matters more, and the cursor's next run clears up what this one cannot.
            with suppress(OSError, StoreError):
                self._end()
            raise
        self._end()
        if self._result.location and not is_continuing:
            with suppress(OSError):  # The export is made, even if its place cannot be listed.
                runs = list(filter(_RUN_NAME.fullmatch, self._folder.names_in_parent()))
                self._result.unrelated = len(runs[1:])
        return self._result

    def _end(self) -> None:
        self._folder.clean_up()
        if self._cursor:
            self._cursor.end_run(published=self._folder.is_published())

    def _write(self) -> None:
        request, fresh_revision = self._request, self._save()
        self._checked = fresh_revision
        # Only now: what changes too late to be judged is then due in the cursor's next run.
        self._reader.prepare_fully(request.filters)
        self._list_due()
        shards, has_splits = [], bool(self._preparer.splitter)
        with files.create(self._folder, INDEX) as index:
            for split in Split if has_splits else [Split.TRAIN]:
                rows = self._rows(self._due(split), split, index, fresh_revision)
                kind = request.options.columns, request.file_type
                stem = split.value if has_splits else "part"
                written = files.write_shards(self._folder, rows, *kind, request.shard_bytes, stem)
                shards += [shard | {"split": split} if has_splits else shard for shard in written]
            self._withdraw(index)
        if self._cursor and not index.rows:
            if self._cursor.state.settings:  # Until then, the next run may have other filters.
                self._cursor.state.checked = self._checked
            return
        manifest = self._manifest(shards, index)
        with files.create(self._folder, CARD) as file:
            file.write(card_of(manifest).encode())
        with files.create(self._folder, MANIFEST) as file:
            file.write(dumps(manifest, indent=2).encode() + b"\n")
        self._save()
        self._notes.save()
        self._folder.publish([*(shard["name"] for shard in shards), INDEX, CARD, MANIFEST])
        self._result.location = self._folder.location

    def _list_due(self) -> None:
        """List what to write, with the revision it had before, and its split."""
        request, due, among = self._request, self._scratch, self._changed()
        idle_since = clock.now() - request.idle_seconds * clock.SECOND
        again = self._released(among)
        among = among if among is None else [*among, *sorted(again - {*among})]
        due.execute("CREATE TABLE due (id, written_revision, run, group_name, split)")
        for row in scan(self._reader.database, request.filters, request.cursor, among):
            if row.id not in again and self._is_written(row):
                continue
            if request.idle_seconds and not row.finished and row.updated_at > idle_since:
                self._wait_for(row.revision)
                continue
            values = (row.id, row.written_revision or 0, row.run, row.group_name, Split.TRAIN)
            due.execute("INSERT INTO due VALUES (?, ?, ?, ?, ?)", values)
            self._total += 1
        if splitter := self._preparer.splitter:
            self._split(splitter)

    def _released(self, among: list[str] | None) -> set[str]:
        """Return the repeats of trajectories that have lost their rows, which now stand alone."""
        if not (self._cursor and (repeats := self._preparer.repeats)):
            return set()
        departed = self._cursor.departed(self._request.filters, among, pending=False)
        repeats.release([row.trajectory_id for row in departed])
        return repeats.take_released()

    def _split(self, splitter: Splitter) -> None:
        """A later trajectory can tie two earlier ones together, so all are seen before any row."""
        due, calls = self._scratch, FormatOptions(Format.EXCHANGES)
        due.execute("CREATE TABLE tied (place, ties)")
        for place, name in due.execute("SELECT rowid, id FROM due"):
            (source,) = self._reader.sources([name], calls, Baselines(self._reader.database, calls))
            splitter.tie(ties := self._preparer.ties(source) if source else [])
            due.execute("INSERT INTO tied VALUES (?, ?)", [place, " ".join(ties)])
        for place, ties in due.execute("SELECT place, ties FROM tied"):
            split = splitter.split_of(ties.split()) or Split.TRAIN
            due.execute("UPDATE due SET split = ? WHERE rowid = ?", [split, place])

    def _wait_for(self, revision: int) -> None:
        self._result.waiting += 1
        self._checked = min(self._checked, revision - 1)

    def _due(self, split: Split) -> Iterator[tuple[TrajectoryData, int]]:
        for name, written_revision in self._scratch.execute(_GROUPS_TOGETHER, [split]):
            # One at a time, since a trajectory with images can be large.
            (source,) = self._reader.sources([name], self._request.options, self._baselines)
            if source and source.trajectory.id == name:
                yield source, written_revision
            self._done += 1
            if self._tell:
                self._tell(self._done, self._total)

    def _changed(self) -> list[str] | None:
        format = self._request.options.format
        with_groups = format.is_rl or format.shape.compares_rollouts
        return self._cursor.changed(with_groups=with_groups) if self._cursor else None

    def _is_written(self, row: Any) -> bool:
        """Whether the cursor's mark still describes a trajectory that `scan` gave."""
        if row.seen_revision != row.revision:
            return False
        if row.advantage != self._baselines.standing(row.run, row.group_name, row.reward):
            return False
        if not row.stale or self._request.options.format.shape.is_dump:
            return True
        # Its tokenizer may have turned up. Only building tells whether that changes its records.
        try:
            built = self._reader.read(row.id, NO_RECORD)
        except BuildPendingError:
            return False
        return built is None or bool(built.trajectory.revision == row.revision)

    def _rows(
        self,
        due: Iterable[tuple[TrajectoryData, int]],
        split: Split,
        index: CheckedFile,
        fresh_revision: int,
    ) -> Iterator[JsonObject]:
        result, preparer = self._result, self._preparer
        for source, written_revision in due:
            name, seen = source.trajectory.id, source.trajectory.revision
            own_split = preparer.split_of(source) if source.exchanges else split
            if own_split not in (split, None):  # It has changed since it was listed.
                self._wait_for(seen)
                continue
            # If only its group has changed, the new advantage still needs a higher revision.
            revision = seen if seen > written_revision else fresh_revision
            source.trajectory = replace(source.trajectory, revision=revision)
            prepared = preparer.prepare(source, is_placed=own_split is not None)
            shaped = self._shaper.shape(prepared.source) if prepared.source else Shaped()
            count, models = 0, Counter[str]()
            for row in shaped.rows:
                count += 1
                models[row.get("model") or ""] += 1
                yield row
            left_out = shaped.left_out + prepared.left_out
            entry = {"trajectory_id": preparer.name(name), "revision": revision, "rows": count}
            entry |= {"split": own_split} if preparer.splitter else {}
            if prepared.source and left_out[LeftOut.BUILD_ERROR]:
                entry["build_error"] = cause = prepared.source.trajectory.build_error
                if len(result.build_errors) < _ERRORS_SHOWN:
                    result.build_errors[name] = cause or ""
            index.write_line(entry | {"left_out": dict(left_out), "withdrawn": None})
            mark = ExportMark(name, seen, revision, source.standing)
            self._mark(mark, is_emptied=bool(written_revision) and not count)
            if count:
                preparer.note_rows(name, prepared, set(models))
            result.trajectories += 1
            result.rows += count
            result.splits[split] += count
            result.redacted += bool(count) and prepared.is_redacted
            result.models.update({model: rows for model, rows in models.items() if model})
            result.left_out.update(left_out)
            result.caveats.update(shaped.caveats)

    def _withdraw(self, index: CheckedFile) -> None:
        """Tell of trajectories whose rows no longer hold, even if this very run wrote them."""
        if self._cursor is None:
            return
        revision = self._save()
        for pending, among in ((True, None), (False, self._changed())):
            for row in self._cursor.departed(self._request.filters, among, pending=pending):
                name, why = row.trajectory_id, row.why
                entry = {
                    "trajectory_id": self._preparer.name(name),
                    "revision": revision,
                    "rows": 0,
                }
                index.write_line(entry | {"left_out": {}, "withdrawn": why})
                self._mark(ExportMark(name), is_emptied=True)
                self._result.withdrawn[why] += 1

    def _mark(self, mark: ExportMark, *, is_emptied: bool) -> None:
        if self._cursor:
            self._marks.append(mark)
            self._emptied += [mark.trajectory_id] if is_emptied else []
            if len(self._marks) == _MARKS_AT_ONCE:
                self._save()

    def _save(self) -> int:
        """Bring the cursor's pending part up to date, and return a revision above all so far."""
        if self._cursor is None:
            return 0
        self._cursor.state.pending = {
            "location": self._folder.location,
            "settings": self._request.cursor_settings(),
            "model": self._shaper.model,
            "checked": self._checked,
        }
        marks, emptied, self._marks, self._emptied = self._marks, self._emptied, [], []
        if repeats := self._preparer.repeats:
            repeats.release(emptied)
        return self._cursor.save(marks)

    def _manifest(self, shards: list[JsonObject], index: CheckedFile) -> JsonObject:
        result, cleaner = self._result, self._preparer.cleaner
        manifest = {
            "schema_version": SCHEMA_VERSION,
            "tokentape_version": version("tokentape"),
            "created_at": clock.to_iso(clock.now()),
            "cursor": self._request.cursor,
            **self._request.settings(),
            "counts": {name: getattr(result, name) for name in ("rows", "trajectories", "waiting")},
            "models": result.models,
            "tokenizers": result.tokens.names,
            "splits": {split: result.splits[split] for split in Split}
            if self._preparer.splitter
            else None,
            "finds": result.finds,
            "redacted": result.redacted,
            "left_out": result.left_out,
            "caveats": result.caveats,
            "withdrawn": result.withdrawn,
            "shards": shards,
            "index": index.describe(),
        }
        return cleaner.public(manifest) if cleaner else manifest
