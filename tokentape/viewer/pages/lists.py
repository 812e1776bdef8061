"""The lists of trajectories, groups and runs."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview, queries
from tokentape.capture_store.overview import Summaries
from tokentape.model.trajectory import Filters, Sort, TrajectoryInfo
from tokentape.viewer import problems
from tokentape.viewer.conversations import failure_of, task_of
from tokentape.viewer.pages.source import source_of
from tokentape.viewer.query import PAGE_SIZE, Query
from tokentape.viewer.rendering import render

_OPENING_CALLS = 2  # The first may only ask for a title.


def show_trajectories(request: Request) -> Response:
    query, source = Query(request, "problem", "sort", "older_than", "at"), source_of(request)
    sort, problem = query.sort, query.get("problem")
    where = [overview.has_problem(problem)] if problem else []

    def select(connection: Connection) -> list[TrajectoryInfo]:
        return queries.list_trajectories(
            connection,
            query.filters,
            *where,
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
        failing = [row.info.id for row in rows if row.failed_calls]
        failures = overview.last_failures(connection, problem, failing)
        values: dict[str, Any] = {
            "names": overview.names_in_use(connection),
            "total": overview.count_trajectories(connection, query.filters, *where),
            "advice": problem and problems.advice_among(connection, query.filters, problem),
            "failures": {key: failure_of(call) for key, call in failures.items()},
            "tasks": {
                info.id: task_of(queries.list_exchanges(connection, info.id, limit=_OPENING_CALLS))
                for info in found[:PAGE_SIZE]
            },
        }
    last = rows[-1].info if len(found) > PAGE_SIZE else None
    older = last and {
        "older_than": f"{last.created_at}:{last.id}",
        "at": None if sort.by is Sort.TIME else sort.value_of(last),
    }
    return render(request, "trajectories", query=query, rows=rows, older=older, **values)


def show_groups(request: Request) -> Response:
    return _show_summaries(request, "groups", overview.list_groups)


def show_runs(request: Request) -> Response:
    return _show_summaries(request, "runs", overview.list_runs)


def _show_summaries(
    request: Request, name: str, select: Callable[[Connection, Filters, Sort, slice], Summaries]
) -> Response:
    query, source = Query(request, "start", "sort"), source_of(request)
    source.prepare(query)
    with source.database.reading() as connection:
        rows, total = select(connection, query.filters, query.sort, query.page)
        names = overview.names_in_use(connection)
    return render(request, name, query=query, names=names, rows=rows, total=total)
