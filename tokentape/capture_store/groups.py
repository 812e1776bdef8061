"""When a group is complete, and which of its members count.

A member counts if it was finished and rewarded by the deadline, and among the first `size` that
were. That is worked out on each read, so a restart, a deletion or a later deadline takes effect.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, Write, batches
from tokentape.capture_store.naming import NO_RUN, Row
from tokentape.capture_store.queries import Position, conditions, describe, page_of
from tokentape.capture_store.readiness import where_ready
from tokentape.capture_store.schema import batch_members, group_settings, trajectories
from tokentape.model import clock
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text, id_in_run
from tokentape.model.trajectory import Filters, TrajectoryInfo

GroupKey = tuple[str | None, str]
"""A run and a group's name."""

_Condition = sa.ColumnElement[bool]
_own = group_settings.c


@dataclass(slots=True)
class Group:
    run: str | None
    name: str
    members: list[TrajectoryInfo] = field(default_factory=list)
    settings: Row | None = None
    counted: list[str] = field(default_factory=list)

    def to_json(self) -> JsonObject:
        own = self.settings._asdict() if self.settings else {}
        deadline = own.get("deadline")
        return {
            "id": self.name,
            "run": self.run,
            "revision": max([own.get("revision", 0), *(m.revision for m in self.members)]),
            "finished": bool(self.members) and all(member.finished for member in self.members),
            "size": own.get("size"),
            "deadline": None if deadline is None else clock.to_iso(deadline),
            "complete": own.get("is_complete", False),
            "counted": self.counted,
            "batch": own.get("batch"),
            "trajectories": [member.to_json() for member in self.members],
        }


def set_group(write: Write, run: str | None, name: str, changes: Mapping[str, Any]) -> None:
    """Set `size` or `deadline`. None removes it."""
    key, values = id_in_run(name, run), dict(changes)
    if "deadline" in values:
        values["has_expired"] = values["deadline"] is not None and values["deadline"] <= clock.now()
    stored = write.connection.execute(group_settings.select().filter_by(id=key)).first()
    if stored is None:
        row = {"id": key, "run": run or NO_RUN, "name": name, "revision": write.revision}
        write.connection.execute(group_settings.insert(), row | values)
    elif any(getattr(stored, column) != value for column, value in values.items()):
        change = group_settings.update().filter_by(id=key)
        write.connection.execute(change.values(revision=write.revision, **values))


def expire_groups(database: Database) -> None:
    """Act on the deadlines that have passed. The new revision brings each group into the feed."""
    with database.reading() as connection:
        is_due = (_own.has_expired == sa.false()) & (_own.deadline <= clock.now())
        if not connection.scalar(sa.select(sa.exists().where(is_due))):
            return
    with database.writing() as write:
        change = group_settings.update().where(is_due)
        write.connection.execute(change.values(has_expired=True, revision=write.revision))


def forget_pruned_groups(write: Write, pruned: Iterable[Row]) -> None:
    """Forget the groups of these trajectories that are empty now, or free and short of a reward."""
    for run, name, had_reward in {(r.run, r.group_name, r.reward is not None) for r in pruned}:
        is_empty = ~sa.exists().where(*_is_in(trajectories, run, name))
        is_over = is_empty | _own.batch.is_(None) if had_reward else is_empty
        write.connection.execute(
            group_settings.delete().where(_own.id == id_in_run(name, run), is_over)
        )


def read_groups(connection: Connection, keys: Sequence[GroupKey]) -> list[Group]:
    keys = [(column_text(run), column_text(name) or "") for run, name in keys]
    found = {key: Group(*key) for key in keys}
    column = trajectories.c
    for batch in batches(list(found), 200):
        is_member = sa.or_(*(sa.and_(*_is_in(trajectories, *key)) for key in batch))
        query = trajectories.select().where(is_member).order_by(column.created_at, column.id)
        for info in describe(connection, connection.execute(query).all()):
            found[info.run, info.group or ""].members.append(info)
        is_asked = _own.id.in_([id_in_run(name, run) for run, name in batch])
        for has_run in {bool(run) for run, _ in batch}:
            where = (is_asked, _has_run(has_run))
            settings = sa.select(group_settings, _is_complete(has_run).label("is_complete"))
            for row in connection.execute(settings.where(*where)):
                found[row.run or None, row.name].settings = row
            for key, counted in _counted(connection, has_run, *where).items():
                found[key].counted = [member.id for member in counted]
    return [found[key] for key in keys]


def free_groups(connection: Connection, run: str | None) -> dict[str, list[Row]]:
    """Return the members that count of each complete group in no batch, in order of completion."""
    has_run = bool(run)
    where = (_own.batch.is_(None), _own.run == (run or NO_RUN), _is_complete(has_run))
    counted = _counted(connection, has_run, *where).items()
    return {name: rows for (_, name), rows in sorted(counted, key=lambda g: _completed_at(g[1]))}


def _completed_at(counted: Sequence[Row]) -> int:
    last = counted[-1]
    return int(last.ready_since if len(counted) == last.size else last.deadline)


def count_unusable(connection: Connection, run: str | None) -> dict[str, int]:
    """Count the groups of a run that no batch can take yet, by why."""
    has_run, mine = bool(run), _own.run == (run or NO_RUN)
    can_end = _own.size.is_not(None) | _own.deadline.is_not(None)
    is_set = sa.exists().where(mine, _own.name == trajectories.c.group_name, can_end)
    unset = sa.select(sa.func.count(trajectories.c.group_name.distinct()))
    free = sa.select(sa.func.count()).where(mine, _own.batch.is_(None), can_end)
    has_members = sa.exists().where(*_counts(trajectories, has_run))
    is_taken = sa.exists().where(batch_members.c.trajectory_id == trajectories.c.id)
    has_more = sa.exists().where(*_is_in(trajectories, run, _own.name), ~is_taken)
    queries = {
        "incomplete": free.where(~_is_complete(has_run)),
        "empty": free.where(_own.has_expired, ~has_members),
        "already_taken": sa.select(sa.func.count()).where(mine, _own.batch.is_not(None), has_more),
        "without_size": unset.where(trajectories.c.run == run, ~is_set),
    }
    return {why: connection.scalar(query) or 0 for why, query in queries.items()}


def runs_of_group(connection: Connection, name: str) -> list[str | None]:
    of_members = sa.select(trajectories.c.run).filter_by(group_name=column_text(name))
    of_settings = sa.select(sa.func.nullif(_own.run, NO_RUN)).where(_own.name == column_text(name))
    return list(connection.scalars(sa.union(of_members, of_settings).limit(20)))


def changed_groups(
    connection: Connection, filters: Filters, complete: bool | None, after: Position, limit: int
) -> list[tuple[Position, GroupKey]]:
    """List the groups that have a member passing the filters, each at its last change.

    That is the change of a member, called its head, or of its settings.
    """
    head = trajectories.alias("head")
    heads = sa.select(head.c.revision, head.c.id, head.c.run, head.c.group_name)
    settings = sa.select(_own.revision, _own.id, _own.run, _own.name)
    found: list[Row] = []
    # Apart, since IS NOT DISTINCT FROM can use no index and would visit every run.
    for has_run in (True, False):
        run = head.c.run if has_run else None
        is_its = (_own.name == head.c.group_name) & (_own.run == (NO_RUN if run is None else run))
        newer = trajectories.alias("newer")
        is_newer = sa.tuple_(newer.c.revision, newer.c.id) > sa.tuple_(head.c.revision, head.c.id)
        by_head = heads.where(
            head.c.group_name.is_not(None),
            head.c.run.is_not(None) if has_run else head.c.run.is_(None),
            ~sa.exists().where(*_is_in(newer, run, head.c.group_name), is_newer),
            ~sa.exists().where(is_its, _own.revision > head.c.revision),
            *_passes(filters, run, head.c.group_name, needs_member=False),
        )
        own_run = _own.run if has_run else None
        by_settings = settings.where(
            _has_run(has_run),
            ~sa.exists().where(
                *_is_in(newer, own_run, _own.name), newer.c.revision >= _own.revision
            ),
            *_passes(filters, own_run, _own.name, needs_member=True),
        )
        if complete is not None:
            is_complete = sa.exists().where(is_its, _is_complete(has_run))
            by_head = by_head.where(is_complete if complete else ~is_complete)
            by_settings = by_settings.where(_is_complete(has_run) == complete)
        for query, table in ((by_head, head), (by_settings, group_settings)):
            key = (table.c.revision, table.c.id)
            found += connection.execute(page_of(query, key, after, limit))
    # Ids tie-break by the database's collation, so the database does the merging.
    ids = [row.id for row in found]
    merged = sa.union_all(heads.where(head.c.id.in_(ids)), settings.where(_own.id.in_(ids)))
    wanted = {tuple(row) for row in found}
    rows = [r for r in connection.execute(merged.order_by("revision", "id")) if tuple(r) in wanted]
    return [((revision, key), (run or None, name)) for revision, key, run, name in rows[:limit]]


def _passes(filters: Filters, run: Any, name: Any, *, needs_member: bool) -> list[_Condition]:
    named = ((sa.null() if run is None else run, filters.run), (name, filters.group))
    found = [column == column_text(value) for column, value in named if value is not None]
    if (chosen := conditions(filters)) or needs_member:
        found.append(sa.exists().where(*_is_in(trajectories, run, name), *chosen))
    return found


def _counted(
    connection: Connection, has_run: bool, *where: _Condition
) -> dict[GroupKey, list[Row]]:
    member = trajectories.c
    since = sa.func.coalesce(member.ready_at, 0).label("ready_since")
    query: sa.Select[Any]
    query = sa.select(member.id, member.run, member.group_name, member.reward, member.stale)
    query = query.add_columns(member.record_count, member.weight_versions, since)
    query = query.add_columns(_own.size, _own.deadline)
    query = query.join_from(group_settings, trajectories, sa.and_(*_counts(trajectories, has_run)))
    found: dict[GroupKey, list[Row]] = {}
    for row in connection.execute(query.where(*where).order_by(since, member.id)):
        if len(rows := found.setdefault((row.run, row.group_name), [])) != row.size:
            rows.append(row)
    return found


def _is_complete(has_run: bool) -> _Condition:
    member = trajectories.alias()
    count = sa.select(sa.func.count()).select_from(member).where(*_counts(member, has_run))
    is_full = count.correlate_except(member).scalar_subquery() >= _own.size
    return _own.has_expired | (_own.size.is_not(None) & is_full)


def _counts(member: sa.FromClause, has_run: bool) -> list[_Condition]:
    in_time = _own.deadline.is_(None) | (sa.func.coalesce(member.c.ready_at, 0) <= _own.deadline)
    taken = batch_members.c
    # It may have been moved here from a group that a batch has taken.
    elsewhere = sa.exists().where(
        taken.trajectory_id == member.c.id, taken.batch.is_distinct_from(_own.batch)
    )
    own = _is_in(member, _own.run if has_run else None, _own.name)
    return [*own, where_ready(member), in_time, ~elsewhere.correlate_except(batch_members)]


def _is_in(member: sa.FromClause, run: Any, name: Any) -> list[_Condition]:
    return [member.c.group_name == name, member.c.run == run]


def _has_run(has_run: bool) -> _Condition:
    return _own.run != NO_RUN if has_run else _own.run == NO_RUN
