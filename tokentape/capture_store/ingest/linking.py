"""Joining calls that name no trajectory, in whatever order they reach SQL.

The relay could only guess from its own memory. Here each call looks for its parent among all
replicas' calls. One that finds no parent, or none that is free, waits for a later arrival.

`read_neighbours` fetches all that a batch can depend on, and `Linker` then decides in memory. So
its result holds for as long as the neighbours are the same, and needs no lock.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store import bulk
from tokentape.capture_store.bulk import Insert, Update, among
from tokentape.capture_store.schema import exchanges, offered_keys, sought_keys, trajectory_aliases
from tokentape.model import jsonio
from tokentape.model.capture import Capture, Lookup, choose_parent, is_stand_in
from tokentape.model.exchange import GroupedBy, Status

_MAX_CANDIDATES = 256
_MAX_WAITING = 4096
# A batch's calls share the replies that are read for a key, and each may have only some of them.
_MAX_OFFERS = 4 * _MAX_CANDIDATES


class _Call(NamedTuple):
    """What linking needs of an exchange. All but the last are its columns."""

    id: str
    trajectory_id: str
    parent_id: str | None
    succeeds_parent: bool
    grouped_by: str
    grouping_tie: bool
    origin: str
    status: str
    started_at: int
    ended_at: int
    successors: int

    def may_continue(self, parent: "_Call") -> bool:
        # Across machines, the parent's own duration is the allowance for clocks that differ.
        return parent.started_at < self.started_at and (
            parent.origin != self.origin or parent.ended_at <= self.started_at
        )


_child = exchanges.alias("child")
_CALLS = sa.select(
    *(exchanges.c[name] for name in _Call._fields[:-1]),
    sa.select(sa.func.count())
    .where(_child.c.parent_id == exchanges.c.id, _child.c.succeeds_parent)
    .scalar_subquery(),
)
_BY_ID = _CALLS.where(among(exchanges.c.id))
_BY_PARENT = _CALLS.where(among(exchanges.c.parent_id))
_SEEKER_STARTED_AT = (
    sa.select(exchanges.c.started_at)
    .where(exchanges.c.id == sought_keys.c.exchange_id)
    .scalar_subquery()
)
_WAITING = (
    sa.select(sought_keys.c.exchange_id)
    .where(
        among(sought_keys.c.key), sa.bindparam("after", type_=sa.BigInteger) < _SEEKER_STARTED_AT
    )
    .order_by(_SEEKER_STARTED_AT.desc())
    .limit(_MAX_WAITING)
)
_SOUGHT = sought_keys.select().where(among(sought_keys.c.exchange_id)).order_by("rank")
_STOP_WAITING = sought_keys.delete().where(among(sought_keys.c.exchange_id))
_OFFERED_BY = offered_keys.select().where(among(offered_keys.c.exchange_id))
# `wanted` maps each key to the time before which its replies must have begun.
_NEWEST = f"""
    SELECT exchange_id FROM offered_keys
    WHERE offered_keys.key = CAST(wanted.key AS BIGINT) AND CAST(wanted.value AS BIGINT) >
        (SELECT started_at FROM exchanges WHERE id = exchange_id)
    ORDER BY exchange_id DESC LIMIT {_MAX_OFFERS}"""
_OFFERS = {
    "postgresql": f"""SELECT CAST(wanted.key AS BIGINT), exchange_id
        FROM json_each_text(%s::json) AS wanted, LATERAL ({_NEWEST}) AS newest""",
    "sqlite": f"""SELECT CAST(wanted.key AS BIGINT), exchanges.id
        FROM json_each(?) AS wanted CROSS JOIN exchanges WHERE exchanges.id IN ({_NEWEST})""",
}


@dataclass(slots=True)
class Neighbours:
    """A batch's calls, and the stored ones that they may continue, be continued by, or move."""

    calls: dict[str, _Call] = field(default_factory=dict)
    offers: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The calls whose replies have each key."""
    new: dict[str, list[Lookup]] = field(default_factory=dict)
    """What each of the batch's calls seeks, if its trajectory is only inferred."""
    waiting: dict[str, list[Lookup]] = field(default_factory=dict)
    hints: dict[str, str | None] = field(default_factory=dict)
    """The parent that each seeking call prefers: the relay's guess, or the one that it has."""


def read_neighbours(connection: Connection, captures: Sequence[Capture]) -> Neighbours:
    """Take the new calls, oldest first."""
    found = Neighbours()
    for capture in captures:
        found.calls[key := capture.exchange.id] = _call_of(capture)
        for offered in capture.links.reply_keys:
            found.offers[offered].add(key)
        if _is_inferred(capture):
            found.new[key], found.hints[key] = capture.links.lookups, capture.exchange.parent_id
    if found.offers:
        # A call cannot continue a later one. Without this, a common reply would wake all who ever
        # asked for it, each time that it is given.
        _read_waiting(connection, found, after=captures[0].exchange.started_at)
    seekers = found.new | found.waiting
    if not seekers:
        return found
    parents: Collection[str] = list(found.calls)
    while parents:
        parents = _read_calls(connection, found, _BY_PARENT, parents)
    # Most calls are settled by their first key, and have a dozen more.
    _read_offers(connection, found, {key: lookups[:1] for key, lookups in seekers.items()})
    unsure = {
        key: rest
        for key, s in seekers.items()
        if not _settles(found, key, s[0]) and (rest := s[1:])
    }
    _read_offers(connection, found, unsure)
    return found


def _is_inferred(capture: Capture) -> bool:
    return capture.exchange.grouped_by.is_inferred and bool(capture.links.lookups)


def _call_of(capture: Capture) -> _Call:
    exchange = capture.exchange
    # The relay's guess at an inferred parent counts only once it is confirmed here.
    parent_id = None if _is_inferred(capture) else exchange.parent_id
    return _Call(
        exchange.id,
        exchange.trajectory_id,
        parent_id,
        parent_id is not None and exchange.status is Status.COMPLETE,
        exchange.grouped_by.value,
        exchange.grouping_tie,
        capture.origin,
        exchange.status.value,
        exchange.started_at,
        exchange.ended_at,
        0,
    )


def _read_waiting(connection: Connection, found: Neighbours, after: int) -> None:
    ids = set(connection.scalars(_WAITING, {"keys": found.offers, "after": after}).all())
    if ids:
        _read_calls(connection, found, _BY_ID, ids)
        for key, _, *lookup in connection.execute(_SOUGHT, {"keys": ids}).all():
            found.waiting.setdefault(key, []).append(Lookup(*lookup))
            found.hints[key] = found.calls[key].parent_id


def _read_calls(
    connection: Connection, found: Neighbours, query: sa.Select[Any], keys: Collection[str]
) -> list[str]:
    """Return the ids of those that were not known yet."""
    rows = connection.execute(query, {"keys": keys}).all() if keys else []
    calls = {row[0]: _Call._make(row) for row in rows if row[0] not in found.calls}
    found.calls |= calls
    return list(calls)


def _read_offers(
    connection: Connection, found: Neighbours, seekers: Mapping[str, Sequence[Lookup]]
) -> None:
    before: dict[str, int] = {}
    for seeker, lookups in seekers.items():
        for key in (str(lookup.key) for lookup in lookups):
            before[key] = max(before.get(key, 0), found.calls[seeker].started_at)
    if not before:
        return
    query, wanted = _OFFERS[connection.dialect.name], jsonio.dumps(before).decode()
    rows = list(connection.exec_driver_sql(query, (wanted,)).all())
    if len(rows) >= _MAX_OFFERS:
        hints = set(filter(None, map(found.hints.get, seekers)))
        rows += connection.execute(_OFFERED_BY, {"keys": hints})
    for offered, exchange_id in rows:
        found.offers[offered].add(exchange_id)
    _read_calls(connection, found, _BY_ID, {row[1] for row in rows} - found.calls.keys())


def _settles(found: Neighbours, seeker: str, lookup: Lookup) -> bool:
    """Whether `choose_parent` is sure to look no further than this key."""
    replies = map(found.calls.__getitem__, found.offers.get(lookup.key, ()))
    return lookup.decides(tie=True) and any(map(found.calls[seeker].may_continue, replies))


class _Candidate(NamedTuple):
    id: str
    trajectory_id: str
    has_successor: bool


class Linker:
    """Links a batch's calls, and then those that waited for them.

    `owners` has the id of each new call's trajectory, as far as its name tells.
    """

    def __init__(self, found: Neighbours, owners: Mapping[str, str]) -> None:
        self.merged: dict[str, str] = {}
        """Where each trajectory went that turned out to continue another."""
        self.touched = set(owners.values())
        """The trajectories that gain or lose calls."""
        self._found, self._owners = found, owners
        self._calls = dict(found.calls)
        self._moved = dict(owners)
        self._aliases: dict[str, str] = {}
        self._pending: dict[str, Sequence[Lookup]] = {}
        self._newest_first: dict[int, list[_Call]] = {}
        self._children: dict[str | None, set[str]] = defaultdict(set)
        self._successors = Counter({key: call.successors for key, call in found.calls.items()})
        for key, call in found.calls.items():
            self._children[call.parent_id].add(key)
            # A stored call's count has the stored successors only.
            if call.parent_id and (key in owners or call.parent_id in owners):
                self._successors[call.parent_id] += call.succeeds_parent
        for key, lookups in found.new.items():
            self._pending[key] = self._link(key, lookups)
        for key in sorted(found.waiting, key=lambda key: (found.calls[key].started_at, key)):
            if (pending := self._link(key, found.waiting[key])) != found.waiting[key]:
                self._pending[key] = pending
        self.merged = {source: self._follow(source) for source in self.merged}
        self._changed = [
            key
            for key, call in self._calls.items()
            if key not in owners and (key in self._moved or call != found.calls[key])
        ]

    def parent_of(self, exchange_id: str) -> str | None:
        return self._calls[exchange_id].parent_id

    def with_gaps(self) -> set[str]:
        """Return the trajectories that gain a lost call's stand-in."""
        return set(map(self._trajectory_of, filter(is_stand_in, self._moved)))

    def columns_of(self, exchange_id: str) -> dict[str, Any]:
        """Return the values of a call's row that linking decides."""
        call = self._calls[exchange_id]
        return {
            "trajectory_id": self._trajectory_of(exchange_id),
            "parent_id": call.parent_id,
            "succeeds_parent": call.succeeds_parent,
            "grouped_by": call.grouped_by,
            "grouping_tie": call.grouping_tie,
        }

    def move_stored(self, connection: Connection, stored: Collection[str]) -> None:
        """Change the rows of earlier batches. `stored` trajectories were there before this one."""
        calls = [self.columns_of(key) | {"old_id": key} for key in self._changed]
        aliases = [
            {"old_trajectory_id": was, "old_exchange_id": key, "trajectory_id": now}
            for key in self._changed
            if (was := self._calls[key].trajectory_id) != (now := self._trajectory_of(key))
        ]
        bulk.apply(
            connection,
            Update(exchanges, ["id"], calls),
            Update(trajectory_aliases, ["trajectory_id", "exchange_id"], aliases),
        )
        merges = [
            {"old_trajectory_id": source, "trajectory_id": target}
            for source, target in self.merged.items()
            if source in stored
        ]
        tables = (exchanges, trajectory_aliases)
        bulk.apply(connection, *(Update(table, ["trajectory_id"], merges) for table in tables))

    def stop_waiting(self, connection: Connection) -> None:
        """Delete the sought keys that `new_rows` replaces."""
        if woken := self._pending.keys() - self._owners.keys():
            connection.execute(_STOP_WAITING, {"keys": woken})

    def new_rows(self) -> tuple[Insert, Insert]:
        aliases = [
            {"alias": alias, "trajectory_id": self._trajectory_of(key), "exchange_id": key}
            for alias, key in self._aliases.items()
        ]
        sought = [
            {
                "exchange_id": key,
                "rank": rank,
                "key": lookup.key,
                "conclusive": lookup.conclusive,
                "must_be_unique": lookup.must_be_unique,
            }
            for key, lookups in self._pending.items()
            for rank, lookup in enumerate(lookups)
        ]
        return Insert(trajectory_aliases, aliases), Insert(sought_keys, sought)

    def _link(self, key: str, lookups: Sequence[Lookup]) -> Sequence[Lookup]:
        """Return the keys by which a better parent may come."""
        child = self._calls[key]
        match = choose_parent(lookups, lambda offered: self._candidates(child, offered))
        if match is None:
            return lookups
        parent = match.parent
        if parent.trajectory_id != self._trajectory_of(key):
            self._move(child, parent.trajectory_id)
        if child.parent_id:
            self._successors[child.parent_id] -= child.succeeds_parent
        self._calls[key] = linked = child._replace(
            parent_id=parent.id,
            succeeds_parent=match.firm and (child.status == Status.COMPLETE or is_stand_in(key)),
            grouped_by=GroupedBy.REPLY.value,
            grouping_tie=match.tie or child.grouping_tie,
        )
        self._successors[parent.id] += linked.succeeds_parent
        self._children[child.parent_id].discard(key)
        self._children[parent.id].add(key)
        return match.pending

    def _candidates(self, child: _Call, offered: int) -> list[_Candidate]:
        calls, hint = self._found.calls, self._found.hints[child.id]
        ids: Collection[str] = self._found.offers.get(offered, ())
        if offered not in self._newest_first:
            self._newest_first[offered] = [calls[key] for key in sorted(ids, reverse=True)]
        replies: Iterable[_Call] = self._newest_first[offered]
        if hint and hint in ids:
            replies = [calls[hint], *(reply for reply in replies if reply.id != hint)]
        # The child does not stand in its own way.
        own = child.parent_id if child.succeeds_parent else None
        return [
            _Candidate(r.id, self._trajectory_of(r.id), self._successors[r.id] > (r.id == own))
            for r in islice(filter(child.may_continue, replies), _MAX_CANDIDATES)
        ]

    def _move(self, child: _Call, target: str) -> None:
        """Move a call and all that continues it. A trajectory that it began becomes an alias."""
        source = self._trajectory_of(child.id)
        self.touched |= {source, target}
        if child.grouped_by == GroupedBy.NEW:
            self.merged[source], self._aliases[source] = target, child.id
            return
        going = [child.id]
        for key in going:
            self._moved[key] = target
            going += (one for one in self._children[key] if self._trajectory_of(one) == source)

    def _trajectory_of(self, key: str) -> str:
        return self._follow(self._moved.get(key) or self._calls[key].trajectory_id)

    def _follow(self, trajectory_id: str) -> str:
        while trajectory_id in self.merged:
            trajectory_id = self.merged[trajectory_id]
        return trajectory_id
