"""The first page: totals, plots over time, and what is wrong."""

from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import overview
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.records import newest_split
from tokentape.viewer import problems
from tokentape.viewer.pages.source import source_of
from tokentape.viewer.plots import plot_over_time
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render


def show_overview(request: Request) -> Response:
    query, source = Query(request), source_of(request)
    source.prepare(query)
    source.catch_up_on(query.filters)
    with source.database.reading() as connection:
        timeline = overview.timeline(connection, query.filters)
        names = overview.names_in_use(connection)
        stats = collect_stats(connection, query.filters)
        splits = {kind: newest_split(connection, query.filters, kind) for kind in stats["splits"]}
        findings = problems.findings(stats)
        advice = {
            f.problem: problems.advice_among(connection, query.filters, f.problem) for f in findings
        }
    if timeline is None:
        return render(request, "welcome", query=query, names=names, has_api_key=source.has_api_key)
    return render(
        request,
        "overview",
        query=query,
        names=names,
        stats=stats,
        splits=splits,
        exact=problems.calls_with_exact_ids(stats),
        findings=findings,
        advice=advice,
        timeline=timeline,
        calls=plot_over_time(timeline, timeline.calls),
        errors=plot_over_time(timeline, timeline.errors),
        rewards=plot_over_time(timeline, timeline.mean_rewards),
    )
