"""The pages about many trajectories."""

from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview, queries
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.records import newest_split, stale_ids
from tokentape.viewer import problems
from tokentape.viewer.conversations import task_of
from tokentape.viewer.plots import plot
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render
from tokentape.viewer.source import source_of

PAGE_SIZE = 50
_OPENING_CALLS = 2  # The first may only ask for a title.


def show_overview(request: Request) -> Response:
    query, source = Query(request), source_of(request)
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
    query, source = Query(request, "problem", "older_than"), source_of(request)
    selection = (query.filters, PAGE_SIZE + 1, query.get("problem"), query.get("older_than"))
    with source.database.reading() as connection:
        found = overview.newest_trajectories(connection, *selection)
    source.catch_up(info.id for info in found if info.record_count is None)
    with source.database.reading() as connection:
        found = overview.newest_trajectories(connection, *selection)
        rows = overview.with_totals(connection, found[:PAGE_SIZE])
        names = overview.names_in_use(connection)
        tasks = {
            info.id: task_of(queries.list_exchanges(connection, info.id, limit=_OPENING_CALLS))
            for info in found[:PAGE_SIZE]
        }
    last = rows[-1].info if len(found) > PAGE_SIZE else None
    older = last and f"{last.created_at}:{last.id}"
    return render(
        request, "trajectories", query=query, names=names, rows=rows, tasks=tasks, older=older
    )


def show_groups(request: Request) -> Response:
    query, source = Query(request, "start"), source_of(request)
    start = query.get("start") or 0
    with source.database.reading() as connection:
        found = overview.newest_groups(connection, query.filters, PAGE_SIZE + 1, start)
        names = overview.names_in_use(connection)
    older = start + PAGE_SIZE if len(found) > PAGE_SIZE else None
    return render(request, "groups", query=query, names=names, rows=found[:PAGE_SIZE], older=older)
