"""What people look at: totals over time, groups, runs, and what has some problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, func

from tokentape.capture_store.database import batches
from tokentape.capture_store.naming import Row
from tokentape.capture_store.queries import conditions, get_exchange
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.capture_store.search import IS_UNINDEXED
from tokentape.model import clock
from tokentape.model.exchange import Exchange, GroupedBy, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text
from tokentape.model.trajectory import Filters, Sort, TrajectoryInfo

_STEPS = (
    *(seconds * clock.SECOND for seconds in (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600)),
    *(days * clock.DAY for days in (1, 7, 365)),
)
_MAX_STEPS = 90
_MAX_NAMES = 200
_SINGLE_CALLS = (
    "Many trajectories have a single call and no name. That is right if each task takes one call. "
    "If your agent makes several, they could not be joined, so a reward reaches only one of them "
    "and no splits are counted. Then name each rollout: put /t/NAME before /v1 in the base URL, "
    "or send the header X-Trajectory-Id."
)

_HAS_FAILED = trajectories.c.build_error.is_not(None) & ~trajectories.c.stale
_HAS_ONLY_A_REWARD = trajectories.c.reward.is_not(None) & ~sa.exists().where(
    exchanges.c.trajectory_id == trajectories.c.id
)


class Topic(StrEnum):
    STATUS = "status"
    EVIDENCE = "evidence"
    ATTRIBUTION = "attribution"
    SPLIT = "split"
    GAP = "gap"
    BUILD = "build"
    NO_CALLS = "no_calls"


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


class Summaries(NamedTuple):
    """A page of groups or runs."""

    rows: Sequence[Row]
    total: int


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


def count_trajectories(
    connection: Connection, filters: Filters, *where: sa.ColumnElement[bool]
) -> int:
    query = sa.select(func.count()).select_from(trajectories)
    return connection.scalar(query.where(*conditions(filters), *where)) or 0


def list_groups(connection: Connection, filters: Filters, sort: Sort, part: slice) -> Summaries:
    """Return whole groups that have a member passing the filters."""
    names = (trajectories.c.run, trajectories.c.group_name)
    in_groups = [names[1].is_not(None), *conditions(Filters(run=filters.run))]
    return _summaries(connection, names, in_groups, filters, sort, part)


def list_runs(connection: Connection, filters: Filters, sort: Sort, part: slice) -> Summaries:
    """Return whole runs that have a trajectory passing the filters. One may have no name."""
    where = [trajectories.c.set_aside.is_(None), *conditions(Filters(run=filters.run))]
    return _summaries(connection, [trajectories.c.run], where, filters, sort, part)


def summary_of_run(connection: Connection, run: str | None) -> Row | None:
    where = [trajectories.c.set_aside.is_(None), trajectories.c.run == run]
    found = _summaries(connection, [trajectories.c.run], where, Filters(), Sort.TIME, slice(0, 1))
    return next(iter(found.rows), None)


def _summaries(
    connection: Connection,
    names: Sequence[sa.Column[Any]],
    where: Sequence[sa.ColumnElement[bool]],
    filters: Filters,
    sort: Sort,
    part: slice,
) -> Summaries:
    column = trajectories.c
    began, mean = func.min(column.created_at).label("began"), _mean_reward().label("mean")
    tokens = sa.cast(func.sum(column.token_count), sa.BigInteger).label("tokens")
    query = (
        sa.select(
            *names,
            began,
            mean,
            tokens,
            func.count().label("rollouts"),
            func.count(column.reward).label("rewarded"),
            func.min(column.reward).label("lowest"),
            func.max(column.reward).label("highest"),
            func.count().over().label("total"),
        )
        .where(*where)
        .group_by(*names)
        .having(_count(sa.and_(sa.true(), *conditions(filters))) > 0)
    )
    key = {Sort.TIME: began, Sort.REWARD: mean, Sort.LENGTH: tokens}[sort.by]
    query = query.order_by((key.desc() if sort.descends else key.asc()).nulls_last(), *names)
    rows = connection.execute(query.slice(part.start, part.stop)).all()
    first = rows[0] if rows else connection.execute(query.limit(1)).first()
    return Summaries(rows, first.total if first else 0)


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

    select = partial(_select, conditions(filters))

    ends = [
        end
        for moment in (began, called)
        for end in connection.execute(select(moment, func.min(moment), func.max(moment))).one()
        if end is not None
    ]
    if not ends:
        return None
    step = next((s for s in _STEPS if max(ends) - min(ends) < s * _MAX_STEPS), _STEPS[-1])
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
    if problem.topic is Topic.NO_CALLS:
        return _HAS_ONLY_A_REWARD
    column = _column_of(problem)
    return sa.exists().where(column.table.c.trajectory_id == trajectories.c.id, *_shows(problem))


def newest_calls(
    connection: Connection, problem: Problem, by: str, *where: sa.ColumnElement[bool]
) -> dict[str, Exchange]:
    """Return the newest call that has a problem, for each value of the column `by`."""
    key, began = exchanges.c[by], exchanges.c.started_at
    query = sa.select(key).join_from(exchanges, trajectories).where(*_shows(problem), *where)
    # In two steps, since ranking would sort every call of a store that has no ids at all.
    last = connection.execute(query.add_columns(func.max(began)).group_by(key)).all()
    moments = began.in_([moment for _, moment in last])
    newest = connection.execute(query.add_columns(exchanges.c.id).where(moments).order_by(began))
    names: dict[str, str] = {row[0]: row.id for row in newest}
    return {value: call for value, one in names.items() if (call := get_exchange(connection, one))}


def last_failures(
    connection: Connection, problem: Problem | None, ids: Sequence[str]
) -> dict[str, Exchange]:
    """Return each trajectory's last failed call. A problem that names a status picks that one."""
    wanted = problem if problem and problem.topic is Topic.STATUS else Problem(Topic.STATUS)
    return newest_calls(connection, wanted, "trajectory_id", trajectories.c.id.in_(ids))


def _column_of(problem: Problem) -> sa.Column[Any]:
    return {
        Topic.STATUS: exchanges.c.status,
        Topic.EVIDENCE: exchanges.c.evidence_problem,
        Topic.ATTRIBUTION: records.c.attribution_failure,
        Topic.SPLIT: records.c.split_kind,
    }[problem.topic]


def _shows(problem: Problem) -> list[sa.ColumnElement[bool]]:
    """Return what holds for a call or a record that has the problem."""
    column = _column_of(problem)
    found = [column == column_text(problem.reason) if problem.reason else column.is_not(None)]
    if column.table is exchanges:
        found.append(_has_failed() if problem.topic is Topic.STATUS else ~_has_failed())
    return found


def _select(
    chosen: Sequence[sa.ColumnElement[bool]], home: sa.Column[Any], *columns: Any
) -> sa.Select[*tuple[Any, ...]]:
    """Select from the rows of the chosen trajectories in the table that holds `home`."""
    source = trajectories if home.table is trajectories else home.table.join(trajectories)
    return sa.select(*columns).select_from(source).where(*chosen)


def _has_failed() -> sa.ColumnElement[bool]:
    return exchanges.c.status != Status.COMPLETE.value


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    return func.count(sa.case((condition, 1)))


def _mean_reward() -> sa.ColumnElement[float]:
    # PostgreSQL fails on the mean of doubles whose squares overflow, and on casting it back.
    return func.avg(sa.cast(trajectories.c.reward, sa.Numeric), type_=sa.Double)


def collect_stats(connection: Connection, filters: Filters) -> JsonObject:
    select = partial(_select, conditions(filters))

    def total(column: sa.Column[Any]) -> int:
        return int(connection.scalar(select(column, func.sum(column))) or 0)

    def count(*where: Any) -> int:
        return count_trajectories(connection, filters, *where)

    def tally(column: sa.Column[Any], *where: Any, amount: Any = None) -> dict[str, int]:
        measure = func.count() if amount is None else func.sum(amount)
        query = select(column, column, measure).where(column.is_not(None), *where)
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
        "trajectories_rewarded_without_calls": count(_HAS_ONLY_A_REWARD),
        "grouping_advice": _SINGLE_CALLS if single_calls > max(1, trajectory_count / 4) else None,
        "exchanges": sum(statuses.values()),
        "exchanges_by_status": statuses,
        "evidence_problems": tally(exchanges.c.evidence_problem, ~_has_failed()),
        "records": record_count,
        "records_per_trajectory": record_count / with_records if with_records else None,
        "tokens": total(records.c.token_count),
        "loss_tokens": total(records.c.loss_token_count),
        "splits": tally(records.c.split_kind),
        "split_tokens": tally(records.c.split_kind, amount=records.c.repeated_token_count),
        "attribution_failures": tally(records.c.attribution_failure),
    }
