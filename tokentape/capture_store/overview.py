"""What people look at: totals over time, groups, and the trajectories that have some problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, func

from tokentape.capture_store.database import batches
from tokentape.capture_store.queries import conditions
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.capture_store.search import IS_UNINDEXED
from tokentape.model import clock
from tokentape.model.exchange import GroupedBy, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text
from tokentape.model.trajectory import Filters, TrajectoryInfo

_STEP_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, 7 * 86400, 365 * 86400)
_MAX_STEPS = 90
_MAX_NAMES = 200
_SINGLE_CALLS = (
    "Many trajectories have a single call and no name. That is right if each task takes one call. "
    "If your agent makes several, they could not be joined, so a reward reaches only one of them "
    "and no splits are counted. Then name each rollout: put /t/NAME before /v1 in the base URL, "
    "or send the header X-Trajectory-Id."
)

_HAS_FAILED = trajectories.c.build_error.is_not(None) & ~trajectories.c.stale


class Topic(StrEnum):
    STATUS = "status"
    EVIDENCE = "evidence"
    ATTRIBUTION = "attribution"
    SPLIT = "split"
    GAP = "gap"
    BUILD = "build"


@dataclass(frozen=True, slots=True)
class Problem:
    topic: Topic
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.topic}:{self.reason}" if self.reason else self.topic

    @classmethod
    def parse(cls, text: str) -> "Problem":
        topic, _, reason = text.partition(":")
        if topic not in list(Topic):
            raise ValueError(f"{text!r} does not begin with one of: {', '.join(Topic)}")
        return cls(Topic(topic), reason)


@dataclass(frozen=True, slots=True)
class Listed:
    info: TrajectoryInfo
    tokens: int
    loss_tokens: int
    failed_calls: int
    calls_without_evidence: int

    def to_json(self) -> JsonObject:
        counts = {"tokens": self.tokens, "loss_tokens": self.loss_tokens}
        return self.info.to_json() | counts | {"failed_calls": self.failed_calls}


@dataclass(frozen=True, slots=True)
class Timeline:
    """Values for each `step` microseconds from `start`."""

    start: int
    step: int
    calls: list[int]
    errors: list[int]
    mean_rewards: list[float | None]
    """Of the trajectories that began in each step."""


def with_totals(connection: Connection, infos: Sequence[TrajectoryInfo]) -> list[Listed]:
    def totals(table: sa.Table, *sums: Any) -> dict[str, Sequence[int]]:
        owner = table.c.trajectory_id
        query = sa.select(owner, *sums).group_by(owner)
        return {
            row[0]: row[1:]
            for ids in batches([info.id for info in infos])
            for row in connection.execute(query.where(owner.in_(ids)))
        }

    tokens = totals(records, func.sum(records.c.token_count), func.sum(records.c.loss_token_count))
    lacks_evidence = ~_has_failed() & exchanges.c.evidence_problem.is_not(None)
    calls = totals(exchanges, _count(_has_failed()), _count(lacks_evidence))
    return [Listed(i, *tokens.get(i.id, (0, 0)), *calls.get(i.id, (0, 0))) for i in infos]


def newest_groups(
    connection: Connection, filters: Filters, limit: int, offset: int
) -> Sequence[sa.Row[*tuple[Any, ...]]]:
    """Return whole groups that have a member passing the filters."""
    column = trajectories.c
    began = func.min(column.created_at).label("began")
    query = (
        sa.select(
            column.run,
            column.group_name,
            began,
            func.count().label("rollouts"),
            func.count(column.reward).label("rewarded"),
            func.min(column.reward).label("lowest"),
            func.max(column.reward).label("highest"),
            _mean_reward().label("mean"),
        )
        .where(column.group_name.is_not(None), *conditions(Filters(run=filters.run)))
        .group_by(column.run, column.group_name)
        .having(_count(sa.and_(sa.true(), *conditions(filters))) > 0)
        .order_by(began.desc(), column.run, column.group_name)
    )
    return connection.execute(query.limit(limit).offset(offset)).all()


def names_in_use(connection: Connection) -> dict[str, list[str]]:
    """Return runs and models to suggest in a filter."""

    def distinct(column: sa.Column[Any]) -> list[str]:
        # Hops along the column's index, where DISTINCT would read every row.
        names = sa.select(func.min(column).label("name")).cte(recursive=True)
        following = sa.select(func.min(column)).where(column > names.c.name).scalar_subquery()
        names = names.union_all(sa.select(following).where(names.c.name.is_not(None)))
        found = sa.select(names.c.name).where(names.c.name.is_not(None)).limit(_MAX_NAMES)
        return list(connection.scalars(found))

    return {"run": distinct(trajectories.c.run), "model": distinct(exchanges.c.model)}


def timeline(connection: Connection, filters: Filters) -> Timeline | None:
    """Return None if no trajectory passes the filters."""
    began, called = trajectories.c.created_at, exchanges.c.started_at

    def select(moment: sa.Column[Any], *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        source = trajectories if moment is began else exchanges.join(trajectories)
        return sa.select(*columns).select_from(source).where(*conditions(filters))

    ends = [
        end
        for moment in (began, called)
        for end in connection.execute(select(moment, func.min(moment), func.max(moment))).one()
        if end is not None
    ]
    if not ends:
        return None
    steps = [seconds * clock.SECOND for seconds in _STEP_SECONDS]
    step = next((s for s in steps if max(ends) - min(ends) < s * _MAX_STEPS), steps[-1])
    places = range(min(ends) // step, max(ends) // step + 1)

    def by_step(moment: sa.Column[Any], *measures: Any) -> dict[int, Sequence[Any]]:
        place = (moment // sa.literal(step, sa.BigInteger)).label("place")
        rows = connection.execute(select(moment, place, *measures).group_by("place"))
        return {row[0]: row[1:] for row in rows}

    calls = by_step(called, func.count(), _count(_has_failed()))
    rewards = by_step(began, _mean_reward())
    return Timeline(
        start=places[0] * step,
        step=step,
        calls=[calls.get(place, (0, 0))[0] for place in places],
        errors=[calls.get(place, (0, 0))[1] for place in places],
        mean_rewards=[rewards.get(place, (None,))[0] for place in places],
    )


def has_problem(problem: Problem) -> sa.ColumnElement[bool]:
    if problem.topic is Topic.GAP:
        return trajectories.c.has_gap
    if problem.topic is Topic.BUILD:
        return _HAS_FAILED
    column = {
        Topic.STATUS: exchanges.c.status,
        Topic.EVIDENCE: exchanges.c.evidence_problem,
        Topic.ATTRIBUTION: records.c.attribution_failure,
        Topic.SPLIT: records.c.split_kind,
    }[problem.topic]
    query = sa.exists().where(column.table.c.trajectory_id == trajectories.c.id)
    if column.table is exchanges:
        query = query.where(_has_failed() if problem.topic is Topic.STATUS else ~_has_failed())
    return query.where(
        column == column_text(problem.reason) if problem.reason else column.is_not(None)
    )


def _has_failed() -> sa.ColumnElement[bool]:
    return exchanges.c.status != Status.COMPLETE.value


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    return func.count(sa.case((condition, 1)))


def _mean_reward() -> sa.ColumnElement[float]:
    # PostgreSQL fails on the mean of doubles whose squares overflow.
    return sa.cast(func.avg(sa.cast(trajectories.c.reward, sa.Numeric)), sa.Double)


def collect_stats(connection: Connection, filters: Filters) -> JsonObject:
    chosen = conditions(filters)

    def select(table: sa.Table, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        source = table if table is trajectories else table.join(trajectories)
        return sa.select(*columns).select_from(source).where(*chosen)

    def total(column: sa.Column[Any]) -> int:
        return int(connection.scalar(select(column.table, func.sum(column))) or 0)

    def count(*where: Any) -> int:
        return connection.scalar(select(trajectories, func.count()).where(*where)) or 0

    def tally(column: sa.Column[Any], *where: Any, amount: Any = None) -> dict[str, int]:
        measure = func.count() if amount is None else func.sum(amount)
        query = select(column.table, column, measure).where(column.is_not(None), *where)
        return {name: int(n) for name, n in connection.execute(query.group_by(column))}

    statuses, trajectory_count = tally(exchanges.c.status), count()
    other = exchanges.alias()
    unindexed = sa.select(func.count()).where(IS_UNINDEXED, *conditions(filters.known_at_once()))
    single_calls = tally(
        exchanges.c.status,
        exchanges.c.grouped_by == GroupedBy.NEW.value,
        ~sa.exists().where(
            other.c.trajectory_id == exchanges.c.trajectory_id, other.c.id != exchanges.c.id
        ),
    ).get(Status.COMPLETE, 0)
    record_count, with_records = (
        total(trajectories.c.record_count),
        count(trajectories.c.record_count > 0),
    )
    return {
        "trajectories": trajectory_count,
        "trajectories_pending": count(trajectories.c.stale),
        "trajectories_unindexed": connection.scalar(unindexed),
        "trajectories_failed": count(_HAS_FAILED),
        "trajectories_with_gap": count(trajectories.c.has_gap),
        "trajectories_single_call": single_calls,
        "grouping_advice": _SINGLE_CALLS if single_calls > max(1, trajectory_count / 4) else None,
        "exchanges": sum(statuses.values()),
        "exchanges_by_status": statuses,
        "evidence_problems": tally(
            exchanges.c.evidence_problem, exchanges.c.status == Status.COMPLETE.value
        ),
        "records": record_count,
        "records_per_trajectory": record_count / with_records if with_records else None,
        "tokens": total(records.c.token_count),
        "loss_tokens": total(records.c.loss_token_count),
        "splits": tally(records.c.split_kind),
        "split_tokens": tally(records.c.split_kind, amount=records.c.repeated_token_count),
        "attribution_failures": tally(records.c.attribution_failure),
    }
