"""`tokentape export`."""

import os
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import sleep
from typing import Annotated

import typer
from pydantic import Field, field_validator

from tokentape.app.building import (
    as_the_server,
    build_options,
    make_reader,
    make_stand_in,
    make_tokenizers,
    with_build_options,
)
from tokentape.app.settings import BuildSettings
from tokentape.app.store import synced_database
from tokentape.capture_store.database import StoreError, StoreUnavailableError
from tokentape.capture_store.export_cursors import CursorBusyError
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import CommandError, err, listed, out
from tokentape.export import run
from tokentape.export.files import ExportError, FileType
from tokentape.export.preparing import Preparation
from tokentape.export.run import DEFAULT_IDLE_SECONDS, DEFAULT_SHARD_MB, ExportRequest
from tokentape.export.sensitive.cleaning import Sensitive
from tokentape.export.sensitive.patterns import Patterns, check_pattern, read_patterns
from tokentape.export.splitting import Split
from tokentape.formats.registry import Format, FormatOptions
from tokentape.formats.selection import Caveat, FormatError, Include, LeftOut
from tokentape.model.names import check_name, counted, printable
from tokentape.model.trajectory import Filters

_RETRY = timedelta(minutes=5)


class ExportOptions(BuildSettings):
    format: Format = Field(default=Format.RECORDS, description="The shape of a row.")
    file_type: FileType | None = Field(
        default=None, description="The kind of file. By default Parquet, if the format allows."
    )
    cursor: str | None = Field(
        default=None, description="Write only what has changed since the last run with this name."
    )
    idle: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Seconds without a change after which an unfinished trajectory is taken. "
        f"By default {DEFAULT_IDLE_SECONDS} with --cursor, and otherwise 0.",
    )
    daily: str | None = Field(
        default=None, description="Keep running, and export now and every day at HH:MM UTC."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="Leave out longer records.")
    include: list[Include] | None = Field(
        default=None, description="What a trainer's format should keep too. May be repeated."
    )
    exclude: list[Caveat] | None = Field(
        default=None, description="Leave out the rows with this caveat. May be repeated."
    )
    scale_advantages: bool = Field(
        default=False, description="Divide advantages by their group's standard deviation."
    )
    shard_mb: float = Field(
        default=DEFAULT_SHARD_MB, gt=0, le=4096, description="The size at which a new file begins."
    )
    sensitive: Sensitive = Field(
        default=Sensitive.KEEP,
        description="What to do with credentials, e-mail addresses, phone and card numbers.",
    )
    sensitive_pattern: list[str] | None = Field(
        default=None, description="A regular expression for more such values. May be repeated."
    )
    sensitive_patterns_file: Path | None = Field(
        default=None, description="A file with one such regular expression on each line."
    )
    harmless_pattern: list[str] | None = Field(
        default=None,
        description="A regular expression for whole values that may stay. May be repeated.",
    )
    phone_region: list[str] | None = Field(
        default=None,
        description="A country, such as GB, whose numbers are found without their country code. "
        "May be repeated. By default US.",
    )
    dedupe: bool = Field(default=False, description="Leave out repeats of a conversation.")
    eval_fraction: float | None = Field(
        default=None, gt=0, lt=1, description="Put about this share into the split eval."
    )
    retokenize: bool = Field(
        default=False, description="Render the conversations anew, with --tokenizer."
    )

    @field_validator("sensitive_pattern", "harmless_pattern")
    @classmethod
    def _check_patterns(cls, patterns: list[str] | None) -> list[str] | None:
        return patterns and list(map(check_pattern, patterns))

    @field_validator("cursor")
    @classmethod
    def _check_cursor(cls, name: str | None) -> str | None:
        return None if name is None else check_name("cursor", name)

    @field_validator("daily")
    @classmethod
    def _check_daily(cls, text: str | None) -> str | None:
        if text is not None:
            next_time(text, datetime.now(UTC))
        return text

    def to_request(self, destination: str, filters: Filters) -> ExportRequest:
        wanted, unwanted = frozenset(self.include or ()), frozenset(self.exclude or ())
        idle = DEFAULT_IDLE_SECONDS if self.cursor else 0
        return ExportRequest(
            destination,
            self.file_type or FileType.default_for(self.format),
            FormatOptions(
                self.format, filters.model, self.max_tokens, wanted, self.scale_advantages, unwanted
            ),
            filters,
            self.cursor,
            idle if self.idle is None else self.idle,
            int(self.shard_mb * (1 << 20)),
            self._preparation(),
        )

    def _preparation(self) -> Preparation:
        in_file = read_patterns(path) if (path := self.sensitive_patterns_file) else []
        patterns = Patterns(
            (*(self.sensitive_pattern or ()), *in_file),
            tuple(self.harmless_pattern or ()),
            tuple(self.phone_region or ()),
        )
        rendering = build_options(self) if self.retokenize else None
        return Preparation(self.sensitive, patterns, self.dedupe, self.eval_fraction, rendering)


def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder or s3://BUCKET/PREFIX.")],
    settings: ExportOptions,
    selection: FilterOptions,
) -> None:
    """Write training records to files."""
    if not folder:
        raise CommandError("DIR is empty. Name a folder.", 2)
    if settings.daily and not settings.cursor:
        raise CommandError("--daily needs --cursor, or each day would repeat all before it.", 2)
    # Stopping a container then clears up as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        request = settings.to_request(folder, selection.to_filters())
        if settings.daily:
            _export_daily(settings, request, settings.daily)
        else:
            _export_once(settings, request)
    except (ExportError, FormatError) as error:
        raise CommandError(str(error), 2) from error
    except (CursorBusyError, StoreUnavailableError) as error:
        raise CommandError(str(error), os.EX_TEMPFAIL) from error
    finally:
        signal.signal(signal.SIGTERM, before)


def next_time(time_of_day: str, now: datetime) -> datetime:
    try:
        parsed = datetime.strptime(time_of_day, "%H:%M")
    except ValueError:
        raise ValueError(f"expected a time such as 02:30, got {time_of_day!r}") from None
    today = now.replace(hour=parsed.hour, minute=parsed.minute, second=0, microsecond=0)
    return today if today > now else today + timedelta(days=1)


def _export_daily(settings: ExportOptions, request: ExportRequest, time_of_day: str) -> None:
    """The first run is at once: it shows a mistake now, and makes up for a missed night."""
    try:
        while True:
            due = next_time(time_of_day, datetime.now(UTC))
            try:
                _export_once(settings, request)
            except (StoreError, OSError) as error:
                err.print(f"Error: {printable(str(error))}", style="red")
                due = min(due, datetime.now(UTC) + _RETRY)
            out.print(f"The next export is at {due:%Y-%m-%d %H:%M} UTC.")
            # In steps, since the clock may be set or the machine suspended.
            while (left := (due - datetime.now(UTC)).total_seconds()) > 0:
                sleep(min(left, 60))
    except KeyboardInterrupt:
        return


def _export_once(settings: ExportOptions, request: ExportRequest) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    with synced_database(settings) as database, bar:
        task = bar.add_task("Trajectories", total=None)
        # What is stored must be what the server would build, whichever of the two gets there first.
        served, own = as_the_server(settings, database), build_options(settings)
        storing = served or (with_build_options(settings, {}) if settings.retokenize else settings)
        make = make_stand_in if own and storing is settings else make_reader
        result = run.export(
            make(storing, database),
            request,
            lambda done, total: bar.update(task, completed=done, total=total),
            make_tokenizers(settings if own else storing),
            is_own=bool(own) and (served is None or own != build_options(served)),
        )
    _report(result, request)
    _report_preparation(result, request)


def _report_preparation(result: run.Exported, request: ExportRequest) -> None:
    asked, tokens = request.preparation, result.tokens
    if asked.sensitive is not Sensitive.KEEP and result.trajectories:
        out.print(f"Sensitive values found: {listed(result.finds) or 'none'}.")
    if result.redacted:
        out.print(f"Redacted: {counted(result.redacted, 'trajectory')}.")
    if tokens.not_rendered:
        out.print(printable(f"The first that was not rendered: {tokens.not_rendered}"))
    if asked.eval_fraction and result.rows:
        out.print(f"Rows by split: {listed(result.splits)}.")
        if not all(result.splits[split] for split in Split):
            out.print("One split is empty. All that shares a group or a prompt stays together.")
    for model in sorted(tokens.mismatched):
        err.print(
            f"The rows of {model!r} keep the ids that were served, which this --tokenizer and its "
            "template do not give. To render them for another model, pass --retokenize.",
            style="yellow",
        )


def _report(result: run.Exported, request: ExportRequest) -> None:
    format = request.options.format
    if result.location is None:
        out.print(f"Nothing is new for the cursor {request.cursor!r}.")
    else:
        rows = counted(result.rows, "record" if format is Format.RECORDS else "row")
        out.print(
            f"Wrote {rows} from {counted(result.trajectories, 'trajectory')} to {result.location}."
        )
    if result.unrelated:
        err.print(
            f"{request.destination} also holds {counted(result.unrelated, 'earlier export')}. "
            "Read only the new folder, or rows may come twice.",
            style="yellow",
        )
    for title, counts in (("Left out", result.left_out), ("Withdrawn", result.withdrawn)):
        if counts:
            out.print(f"{title}: {listed(counts)}.")
    for name, cause in result.build_errors.items():
        out.print(printable(f"Not built, {name!r}: {cause}"))
    if result.left_out[LeftOut.BUILD_ERROR] > len(result.build_errors):
        out.print(f"The other causes are in {run.INDEX}.")
    if result.caveats:
        out.print(f"Kept, unless named with --exclude: {listed(result.caveats)}.")
    if result.left_out[LeftOut.NO_RECORDS] and format in (Format.RECORDS, Format.TRL_SFT):
        out.print("Calls without ids, such as imported chats, need a tokenizer: see --tokenizer.")
    if result.waiting:
        out.print(f"Neither finished nor idle yet: {counted(result.waiting, 'trajectory')}.")
    if format is Format.TRL_SFT and len(result.models) > 1 and not request.preparation.retokenize:
        models = listed(result.models)
        out.print(
            f"The ids are of several models: {models}. If their vocabularies differ, pass --model."
        )
