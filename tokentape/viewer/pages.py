"""The viewer's pages, each from its request to its template."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

from sqlalchemy import Connection
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview, queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.groups import read_groups
from tokentape.capture_store.naming import namesakes, of_run
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.records import Built, newest_split, stale_ids
from tokentape.cluster.controls import Controls
from tokentape.formats.selection import Baseline
from tokentape.model.jsonio import as_object, objects
from tokentape.model.record import TokenFlag
from tokentape.model.trajectory import Sort, TrajectoryInfo
from tokentape.preserve.notes import upstream_request
from tokentape.viewer import problems
from tokentape.viewer.conversations import Step, main_conversation, task_of
from tokentape.viewer.plots import plot
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render
from tokentape.viewer.text import visible
from tokentape.viewer.tokens import Speller, TokenBytes, stretches
from tokentape.worker.reader import RecordReader

_CATCH_UP_SECONDS = 1.5


@dataclass(frozen=True, slots=True)
class PageData:
    database: Database
    records: RecordReader
    sync: Callable[[], None]
    """Brings every call answered so far into the database, or raises StoreError."""
    token_bytes: TokenBytes
    controls: Controls

    def trajectory(self, name: str, run: str | None) -> Built:
        """Without a run, an id means its own trajectory, since that is how pages link to one."""
        with self.database.reading() as connection:
            rows = namesakes(connection, name)
        row = of_run(rows, run) if run else min(rows, key=lambda r: bool(r.name), default=None)
        built = self.records.read(row.id) if row else None
        if built is None:
            raise HTTPException(404, f"There is no trajectory {name!r}.")
        return built

    def catch_up(self, behind: Iterable[str]) -> None:
        """Build records for as long as a person will wait. Pages mark the rest as pending."""
        self.records.catch_up(behind, _CATCH_UP_SECONDS)

    def prepare(self, query: Query) -> None:
        sort = query.get("sort") or Sort.NEWEST
        query.pending = self.records.prepare(query.filters, _CATCH_UP_SECONDS, sort).pending


def source_of(request: Request) -> PageData:
    source: PageData = request.app.state.source
    source.sync()
    return source


PAGE_SIZE = 50
_OPENING_CALLS = 2  # The first may only ask for a title.


def show_overview(request: Request) -> Response:
    query, source = Query(request), source_of(request)
    source.prepare(query)
    with source.database.reading() as connection:
        behind = stale_ids(connection, query.filters, limit=1000)
    source.catch_up(behind)
    with source.database.reading() as connection:
        timeline = overview.timeline(connection, query.filters)
        names = overview.names_in_use(connection)
        stats = collect_stats(connection, query.filters)
        splits = {kind: newest_split(connection, query.filters, kind) for kind in stats["splits"]}
    if timeline is None:
        return render(request, "welcome", query=query, names=names)
    return render(
        request,
        "overview",
        query=query,
        names=names,
        stats=stats,
        splits=splits,
        exact=problems.calls_with_exact_ids(stats),
        findings=problems.findings(stats),
        timeline=timeline,
        calls=plot(timeline, timeline.calls),
        errors=plot(timeline, timeline.errors),
        rewards=plot(timeline, timeline.mean_rewards),
    )


def show_trajectories(request: Request) -> Response:
    query, source = Query(request, "problem", "sort", "older_than", "at"), source_of(request)
    sort, problem = query.get("sort") or Sort.NEWEST, query.get("problem")

    def select(connection: Connection) -> list[TrajectoryInfo]:
        return queries.list_trajectories(
            connection,
            query.filters,
            *([overview.has_problem(problem)] if problem else []),
            sort=sort,
            after=query.get("older_than"),
            value=query.get("at") or 0,
            limit=PAGE_SIZE + 1,
        )

    source.prepare(query)
    with source.database.reading() as connection:
        found = select(connection)
    source.catch_up(behind := [info.id for info in found if info.record_count is None])
    with source.database.reading() as connection:
        found = select(connection) if behind else found
        rows = overview.with_totals(connection, found[:PAGE_SIZE])
        names = overview.names_in_use(connection)
        tasks = {
            info.id: task_of(queries.list_exchanges(connection, info.id, limit=_OPENING_CALLS))
            for info in found[:PAGE_SIZE]
        }
    last = rows[-1].info if len(found) > PAGE_SIZE else None
    older = last and {
        "older_than": f"{last.created_at}:{last.id}",
        "at": None if sort.by is Sort.TIME else sort.value_of(last),
    }
    return render(
        request, "trajectories", query=query, names=names, rows=rows, tasks=tasks, older=older
    )


def show_groups(request: Request) -> Response:
    query, source = Query(request, "start"), source_of(request)
    start = query.get("start") or 0
    source.prepare(query)
    with source.database.reading() as connection:
        found = overview.newest_groups(connection, query.filters, PAGE_SIZE + 1, start)
        names = overview.names_in_use(connection)
    older = start + PAGE_SIZE if len(found) > PAGE_SIZE else None
    return render(request, "groups", query=query, names=names, rows=found[:PAGE_SIZE], older=older)


COLUMNS = 8


def show_group(request: Request) -> Response:
    query, source = Query(request, "start"), source_of(request)
    run, name, start = query.get("run"), query.get("group") or "", query.get("start") or 0
    with source.database.reading() as connection:
        members = read_groups(connection, [(run, name)])[0].members
    source.catch_up(info.id for info in members if info.record_count is None)
    with source.database.reading() as connection:
        members = read_groups(connection, [(run, name)])[0].members
        members.sort(key=lambda info: (info.reward is None, -(info.reward or 0)))
        rows = overview.with_totals(connection, members)
        compared = members[start : start + COLUMNS]
        trees = [
            main_conversation(queries.list_exchanges(connection, info.id)) for info in compared
        ]
    if not members:
        raise HTTPException(404, f"There is no group {name!r}{f' in run {run!r}' if run else ''}.")
    conversations = [tree.steps if tree else [] for tree in trees]
    shared = _shared_opening(conversations)
    rewards = {info.id: info.reward for info in members if info.reward is not None}
    baseline = Baseline.of(list(rewards.values()))
    return render(
        request,
        "group",
        query=query,
        rows=rows,
        advantages={key: baseline.advantage(r) for key, r in rewards.items() if baseline},
        opening=shared,
        columns=[(info, c[len(shared) :]) for info, c in zip(compared, conversations, strict=True)],
        start=start,
        width=COLUMNS,
    )


def show_trajectory(request: Request) -> Response:
    query = Query(request, "branch")
    number = query.get("branch") or 1
    built = source_of(request).trajectory(request.path_params["id"], query.get("run"))
    exchanges, heads = list(built.exchanges.values()), list(built.records.heads())
    tree = main_conversation(exchanges)
    branches = list(tree.walk()) if tree else []
    if number > max(len(branches), 1):
        raise HTTPException(404, f"This trajectory has no branch {number}.")
    branch = branches[number - 1] if branches else None
    if wanted := request.path_params.get("exchange"):
        holding = (
            b for b in branches for s in b.steps if s.node.is_sampled and s.exchange.id == wanted
        )
        branch = next(holding, branch)
    tools = objects(branch.steps[-1].exchange.chat_request.get("tools")) if branch else []
    return render(
        request,
        "trajectory",
        info=built.trajectory,
        records=heads,
        exchanges=exchanges,
        numbers=_numbers(built.exchanges),
        tree=tree,
        branch=branch,
        tools=[as_object(tool.get("function")) or tool for tool in tools],
        # Each reply's tokens, in the first record that holds them.
        places={
            (placed.exchange_id, placed.index): (record, placed)
            for record in reversed(heads)
            for placed in record.generations
        },
    )


def show_record(request: Request) -> Response:
    source, name = source_of(request), request.path_params["record"]
    built = source.trajectory(request.path_params["id"], request.query_params.get("run"))
    heads = list(built.records.heads())
    number = next((n for n, head in enumerate(heads, 1) if head.id == name), None)
    if number is None:
        raise HTTPException(404, f"This trajectory has no record {name!r}.")
    record, speller = built.records[number - 1], Speller(source.token_bytes, built)
    texts = speller.texts(record)
    tokens = {
        "ids": record.token_ids,
        "texts": texts and list(map(visible, texts)),
        "logprobs": record.logprobs,
        "flags": record.flags,
        "flag_bits": {flag.name: flag.value for flag in TokenFlag},
        "loss": record.loss_mask,
        "stretches": [astuple(stretch) for stretch in stretches(record)],
        "images": {
            str(image.start): image.sha256 for image in record.images if image.start is not None
        },
        "calls": _numbers(built.exchanges),
        "split": record.split_reason and record.split_reason.token,
    }
    return render(
        request,
        "record",
        info=built.trajectory,
        records=heads,
        number=number,
        record=record,
        tokens=tokens,
        parting=speller.parting(record),
    )


def show_exchange(request: Request) -> Response:
    name = request.path_params["id"]
    with source_of(request).database.reading() as connection:
        exchange = queries.get_exchange(connection, name)
    if exchange is None:
        raise HTTPException(404, f"There is no exchange {name!r}.")
    return render(
        request, "exchange", exchange=exchange, upstream_request=upstream_request(exchange)
    )


def _numbers(exchange_ids: Iterable[str]) -> dict[str, int]:
    return {key: number for number, key in enumerate(exchange_ids, 1)}


def _shared_opening(conversations: list[list[Step]]) -> list[Step]:
    """Return the task: the messages with which all rollouts begin, before any reply."""
    shared = []
    for steps in zip(*filter(None, conversations), strict=False):
        if any(step.node.is_sampled or step.node.key != steps[0].node.key for step in steps):
            break
        shared.append(steps[0])
    return shared
