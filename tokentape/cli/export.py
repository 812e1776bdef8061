"""`tokentape export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import Field

from tokentape.app.building import make_reader
from tokentape.app.settings.worker import BuildSettings
from tokentape.app.store import synced_database
from tokentape.cli.filters import FilterOptions
from tokentape.cli.output import counted, out
from tokentape.export import run
from tokentape.export.files import FileType


class ExportOptions(BuildSettings):
    format: Literal["records"] = Field(default="records", description="The shape of a row.")
    file_type: FileType = Field(default=FileType.PARQUET, description="The kind of file.")


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")],
    settings: ExportOptions,
    selection: FilterOptions,
) -> None:
    """Write training records to files."""
    with synced_database(settings) as database:
        reader = make_reader(settings, database)
        result = run.export(reader, folder, settings.file_type, selection.to_filters())
    source = counted(result.trajectories, "trajectory", "trajectories")
    out.print(f"Wrote {counted(result.records, 'record')} from {source} to {result.path}.")
    if result.without_records:
        out.print(f"{result.without_records:,} had no trainable call. /api/v1/stats says why.")


COMMANDS = {"export": export}
