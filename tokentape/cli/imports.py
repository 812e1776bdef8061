"""`tokentape import` and `tokentape reward`."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, TextIO

import typer
from pydantic import Field

from tokentape.app.building import make_tokenizers
from tokentape.app.settings import BuildSettings, StoreSettings, split_tokenizer
from tokentape.app.store import synced_database
from tokentape.capture_store.ingest.imports import (
    Imported,
    Survey,
    import_trajectories,
    set_rewards,
)
from tokentape.cli.output import CommandError, out
from tokentape.formats.dump import IncomingTrajectory
from tokentape.formats.rewards import read_rewards
from tokentape.formats.textfiles import InputError, decoded
from tokentape.importing.files import read_trajectories
from tokentape.model.images import media_of
from tokentape.model.names import counted, printable
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.records import build_outlines


class ImportOptions(BuildSettings):
    model: str | None = Field(default=None, description="For conversations that name no model.")
    run: str | None = Field(default=None, description="For trajectories that name no run.")
    group: str | None = Field(default=None, description="For trajectories that name no group.")
    skip_invalid: bool = Field(
        default=False, description="Pass over the lines that are refused, and name each."
    )


class RewardOptions(StoreSettings):
    skip_unknown: bool = Field(default=False, description="Pass over ids that the store lacks.")
    finish: bool = Field(default=False, description="Also mark the trajectories as finished.")
    turns: bool = Field(
        default=False,
        description="Give each reward, and metadata, to one call and not its trajectory.",
    )


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="JSONL, JSON or Parquet files.")
    ],
    settings: ImportOptions,
) -> None:
    """Read a data set of chats, ATIF, or what `export --format exchanges` wrote."""
    defaults = settings.model_dump(include={"model", "run", "group"}, exclude_none=True)
    with ExitStack() as stack:
        survey = stack.enter_context(closing(Survey(_rendering_check(settings))))
        read = []
        for path in files:
            copy = path if path.is_file() else stack.enter_context(_copied(path))
            with _naming(path), copy.open("rb") as file:
                lines = read_trajectories(file, defaults, path.name)
                read.append((path, copy, survey.read(lines, skip_invalid=settings.skip_invalid)))
        database = stack.enter_context(synced_database(settings, create=True))
        for path, copy, invalid in read:
            with _naming(path), copy.open("rb") as file:
                lines = read_trajectories(file, defaults, path.name)
                valid = ((place, give()) for place, give in lines if place not in invalid)
                _report(path, import_trajectories(database, valid, survey), invalid)
    if survey.unread:
        found = (f"{name} ({counted(n, 'line')})" for name, n in survey.unread.most_common())
        out.print(printable(f"Not read: {', '.join(found)}."))


def _rendering_check(settings: ImportOptions) -> Callable[[IncomingTrajectory], None] | None:
    if not settings.tokenizer:
        return None
    tokenizers = make_tokenizers(settings)
    try:
        for model, _ in map(split_tokenizer, settings.tokenizer):
            tokenizers.find(model, None)
    except AttributionError as error:
        raise CommandError(error.detail, 2) from error

    def check(incoming: IncomingTrajectory) -> None:
        # Only an engine can render media, but such a line still serves the format `openai`.
        calls = (call for call in incoming.exchanges if not media_of(call.chat_request["messages"]))
        if refusal := build_outlines(calls, tokenizers, wanted=()).refusal:
            raise ValueError(refusal.cause)

    return check


def _report(path: Path, result: Imported, invalid: dict[str, str]) -> None:
    source = counted(result.trajectories, "trajectory")
    known = f" {result.already_stored:,} were there already." if result.already_stored else ""
    out.print(f"Imported {counted(result.exchanges, 'call')} of {source}.{known}")
    for place, cause in invalid.items():
        out.print(printable(f"Passed over {place} of {path}: {cause.removesuffix('.')}."))
    for place, name in result.differing.items():
        out.print(printable(f"{path}: {place} differs from the stored trajectory {name!r}."))
    if result.differing:
        out.print(
            "The stored calls stay, and an imported chat is now trained in both versions. "
            "To replace a trajectory, delete it and import it again."
        )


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
    with _naming(path), path.open("rb") as file:
        yield decoded(file if file.seekable() else io.BytesIO(file.read()))


@contextmanager
def _copied(path: Path) -> Iterator[Path]:
    """A pipe can be read only once."""
    with path.open("rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CommandError(f"{path}: {str(error).removesuffix('.')}.", 2) from error
