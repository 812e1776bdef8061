"""One run: its rewards by weight version, its batches, and the groups that wait for one."""

import statistics
from collections import Counter
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokentape.capture_store import batches, groups, overview
from tokentape.capture_store.controls import WEIGHT_VERSION, get_control
from tokentape.capture_store.naming import Row
from tokentape.capture_store.weight_versions import VersionHistory, rewards_by_version
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text
from tokentape.model.trajectory import Filters
from tokentape.viewer.pages.source import source_of
from tokentape.viewer.plots import plot
from tokentape.viewer.query import Query
from tokentape.viewer.rendering import render


def show_run(request: Request) -> Response:
    query, source = Query(request, "start"), source_of(request)
    run = column_text(query.get("run"))
    source.catch_up_on(Filters(run=run))
    groups.expire_groups(source.database)
    with source.database.reading() as connection:
        summary = overview.summary_of_run(connection, run)
        history = VersionHistory(connection, get_control(connection, WEIGHT_VERSION))
        versions = rewards_by_version(connection, run, history)
        taken, batch_count = batches.newest_batches(connection, run, query.page)
        free = groups.free_groups(connection, run)
        unusable = groups.count_unusable(connection, run)
    if summary is None and not batch_count and not any(unusable.values()):
        raise HTTPException(
            404, f"There is no run {run!r}." if run else "Every trajectory has a run."
        )
    means = [statistics.mean(version.rewards) for version in versions]
    return render(
        request,
        "run",
        query=query,
        run=run,
        summary=summary,
        left_out=(summary.rewarded if summary else 0) - sum(len(v.rewards) for v in versions),
        current=history.current,
        versions=[
            (version, mean, history.staleness([version]))
            for version, mean in zip(versions, means, strict=True)
        ],
        rewards=plot([version.name or "unnamed" for version in versions], means),
        batches=list(map(_with_totals, taken)),
        batch_count=batch_count,
        waiting=Counter(_staleness(history, members) for members in free.values()),
        unusable={why: count for why, count in unusable.items() if count},
    )


def _staleness(history: VersionHistory, members: Sequence[Row]) -> int | None:
    """Only records tell which versions were used."""
    is_told = any(m.record_count for m in members) and not any(m.stale for m in members)
    return history.staleness_of(members) if is_told else None


def _with_totals(batch: JsonObject) -> JsonObject:
    rewards = [reward for group in batch["groups"] for reward in group["rewards"]]
    staleness = [group["staleness"] for group in batch["groups"]]
    return batch | {
        "rollouts": len(rewards),
        "mean": statistics.mean(rewards),
        "staleness": None if None in staleness else max(staleness),
    }
