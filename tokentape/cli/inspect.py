"""`tokentape list` and `tokentape show`."""

import json
from functools import partial
from typing import Annotated, Any

import typer
from pydantic import Field

from tokentape.app.building import make_reader, make_tokenizers, token_bytes
from tokentape.app.settings import ENV_PREFIX, BuildSettings
from tokentape.app.store import synced_database
from tokentape.capture_store import overview, queries
from tokentape.capture_store.database import batches
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import CommandError, err, out
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import Record
from tokentape.model.trajectory import Sort
from tokentape.viewer import terminal
from tokentape.viewer.conversations import Branch, main_conversation
from tokentape.viewer.tokens import Speller
from tokentape.worker.builder import LIMIT_SECONDS

# Not a settings field, since pydantic keeps the name `json` for itself.
_AsJson = Annotated[
    bool, typer.Option("--json", help="Print JSON, for scripts.", envvar=f"{ENV_PREFIX}JSON")
]


class ListOptions(BuildSettings):
    limit: int = Field(default=20, ge=1, le=1_000_000, description="The most to list.")
    sort: Sort = Field(default=Sort.NEWEST, description="A minus puts the highest first.")


class ShowOptions(BuildSettings):
    tokens: bool = Field(default=False, description="Show each record's tokens, not the messages.")
    full: bool = Field(default=False, description="Do not shorten long text.")


def list_(settings: ListOptions, selection: FilterOptions, as_json: _AsJson = False) -> None:
    """List trajectories, by default newest first."""
    filters, sort = selection.to_filters(), settings.sort
    with synced_database(settings) as database:
        reader = make_reader(settings, database)
        if (readiness := reader.prepare(filters, sort=sort)).pending:
            err.print(f"The list may lack some: {readiness}", style="yellow")
        with database.reading() as connection:
            limit = settings.limit + 1
            found = queries.list_trajectories(connection, filters, sort=sort, limit=limit)
        infos = found[: settings.limit]
        reader.catch_up([info.id for info in infos if info.record_count is None], LIMIT_SECONDS)
        with database.reading() as connection:
            ids = [info.id for info in infos]
            now = {
                i.id: i for part in batches(ids) for i in queries.get_trajectories(connection, part)
            }
            rows = overview.with_totals(connection, [now[key] for key in ids if key in now])
    if as_json:
        _print_json([row.to_json() for row in rows])
    elif rows:
        out.print(terminal.listing(rows))
    else:
        out.print("No trajectories.")
    if len(found) > settings.limit:
        others = "older ones" if sort is Sort.NEWEST else "more"
        err.print(f"There are {others}. Raise --limit, or filter.", style="dim")


def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="A trajectory's id.")],
    settings: ShowOptions,
    as_json: _AsJson = False,
) -> None:
    """Show a trajectory: its conversations, or its tokens."""
    with synced_database(settings) as database:
        built = make_reader(settings, database).read(name)
        if built is None:
            raise CommandError(f"There is no trajectory {name!r}. See: tokentape list")
    tree = main_conversation(list(built.exchanges.values()))
    speller = Speller(partial(token_bytes, make_tokenizers(settings)), built)
    if as_json:
        branches = [_branch_json(branch) for branch in (tree.walk() if tree else ())]
        records = [_record_json(r, speller if settings.tokens else None) for r in built.records]
        _print_json(built.trajectory.to_json() | {"branches": branches, "records": records})
        return
    lines = terminal.summary(built)
    if settings.tokens:
        lines += terminal.tokens(built.records, speller, full=settings.full)
    elif tree:
        lines += terminal.conversations(tree, full=settings.full)
    for line in lines:
        out.print(line)


def _branch_json(branch: Branch) -> JsonObject:
    return {
        "number": branch.number,
        "label": branch.label,
        "parent": branch.parent and branch.parent.number,
        "shared_messages": branch.shared,
        "messages": [step.message for step in branch.steps],
        "exchange_ids": [step.exchange.id for step in branch.steps if step.node.is_sampled],
    }


def _record_json(record: Record, speller: Speller | None) -> JsonObject:
    whole = record.to_json()
    counts = {"tokens": len(record.token_ids), "loss_tokens": int(record.loss_mask.sum())}
    if speller:
        return whole | counts | {"token_texts": speller.texts(record)}
    brief = ("id", "model", "purpose", "split_reason", "attribution_failure")
    return {name: whole[name] for name in brief} | counts


def _print_json(value: Any) -> None:
    # Written again as ASCII, since some characters beyond it are commands to a terminal.
    print(json.dumps(json.loads(jsonio.dumps_strict(value))))
