"""`tokentape import` and `tokentape reward`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

import typer
from pydantic import Field

from tokentape.app.settings import StoreSettings
from tokentape.app.store import synced_database
from tokentape.capture_store.ingest.imports import (
    check_trajectories,
    import_trajectories,
    set_rewards,
)
from tokentape.cli.output import CommandError, out
from tokentape.formats.imports import read_trajectories
from tokentape.formats.rewards import read_rewards
from tokentape.formats.textfiles import InputError, decoded
from tokentape.model.names import counted


class ImportOptions(StoreSettings):
    model: str | None = Field(default=None, description="For conversations that name no model.")
    run: str | None = Field(default=None, description="For trajectories that name no run.")
    group: str | None = Field(default=None, description="For trajectories that name no group.")


class RewardOptions(StoreSettings):
    skip_unknown: bool = Field(default=False, description="Pass over ids that the store lacks.")
    finish: bool = Field(default=False, description="Also mark the trajectories as finished.")
    turns: bool = Field(
        default=False,
        description="Give each reward, and metadata, to one call and not its trajectory.",
    )


def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="JSONL files.")],
    settings: ImportOptions,
) -> None:
    """Read OpenAI chat JSONL, or what `export --format exchanges` wrote."""
    defaults = settings.model_dump(include={"model", "run", "group"}, exclude_none=True)
    for path in files:
        with _reading(path) as text:
            check_trajectories(read_trajectories(text, defaults))
            with synced_database(settings, create=True) as database:
                result = import_trajectories(database, read_trajectories(text, defaults))
        source = counted(result.trajectories, "trajectory")
        known = f" {result.already_stored:,} were there already." if result.already_stored else ""
        out.print(f"Imported {counted(result.exchanges, 'call')} of {source}.{known}")


def reward(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV or JSONL.")],
    settings: RewardOptions,
) -> None:
    """Set rewards from rows of reward with trajectory_id or response_id."""
    if settings.turns and settings.finish:
        raise CommandError("--finish is for the rewards of trajectories, and not for --turns.", 2)
    with _reading(file) as text, synced_database(settings) as database:
        rewards = read_rewards(text, of_turns=settings.turns)
        result = set_rewards(
            database, rewards, skip_unknown=settings.skip_unknown, finish=settings.finish
        )
    out.print(
        f"Set the reward of {counted(result.count, 'turn' if settings.turns else 'trajectory')}."
    )
    for count, why in ((result.blank, "a blank reward"), (result.unknown, "an unknown id")):
        if count:
            out.print(f"Passed over {counted(count, 'row')} with {why}.")


@contextmanager
def _reading(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            yield decoded(file if file.seekable() else io.BytesIO(file.read()))
    except InputError as error:
        raise CommandError(f"{path}: {str(error).removesuffix('.')}.", 2) from error
