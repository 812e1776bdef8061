"""Putting captured calls into SQL. A call that is already there is skipped.

A batch is linked and compressed from a snapshot, without the write lock. If anyone has written
since, what the batch depends on is read again, and only a difference makes it be linked again.
That is done once before taking the lock, and under it only if someone has written once more.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store import bulk
from tokentape.capture_store.bulk import Insert, Update, among
from tokentape.capture_store.database import Database, Write, batches, revision_of
from tokentape.capture_store.encoding.bodies import Body, BodyWriter, lack_a_base
from tokentape.capture_store.encoding.sections import Sections
from tokentape.capture_store.images import add_uses
from tokentape.capture_store.ingest.linking import Linker, Neighbours, read_neighbours
from tokentape.capture_store.naming import (
    Row,
    for_call,
    namesakes_of,
    resolve_aliases,
    surely_for_call,
)
from tokentape.capture_store.schema import (
    exchange_bodies,
    exchanges,
    offered_keys,
    tombstones,
    trajectories,
)
from tokentape.capture_store.tallies import note_departures, replace_records
from tokentape.capture_store.trajectories import (
    claim,
    find_row,
    merge_labels,
    set_aside_of,
    touched,
)
from tokentape.model import clock
from tokentape.model.capture import Capture, Links, stand_in
from tokentape.model.exchange import Exchange
from tokentape.model.names import column_text, id_in_run, name_in

_CALLS_AT_ONCE = 500
_FROM_CALLS = ("run", "named_run", "group_name", "created_at")
"""The columns of a trajectory that its calls decide."""

_STORED = sa.select(exchanges.c.id).where(among(exchanges.c.id))
_GRAVES = tombstones.select().where(among(tombstones.c.trajectory_id))
_TRAJECTORIES = trajectories.select().where(among(trajectories.c.id))
_DELETE = trajectories.delete().where(among(trajectories.c.id))
_NEWEST = sa.select(
    trajectories.c.id,
    sa.select(exchanges.c.id)
    .where(exchanges.c.trajectory_id == trajectories.c.id)
    .where(exchanges.c.thread.is_not_distinct_from(sa.bindparam("thread")))
    .order_by(exchanges.c.started_at.desc())
    .limit(1)
    .scalar_subquery(),
).where(among(trajectories.c.id))


class Ingester:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._bodies = BodyWriter()

    def ingest(self, captures: Sequence[Capture], *, by_id: bool = False) -> int:
        """Store the calls, a batch to a transaction, and return how many were new.

        With `by_id`, each gives its trajectory's id, and not a name that runs may share.
        """
        return sum(self._ingest(batch, by_id) for batch in batches(captures, _CALLS_AT_ONCE))

    def mark_gaps(self, lost: Sequence[Capture]) -> None:
        """Note that the trajectory of each of these calls lacks it.

        One that has links is stored as a stand-in, which is linked like any call. So it finds the
        turn before it, the turn after it finds it, and the gap goes wherever it does.
        """
        self.ingest([stand_in(call) for call in lost if call.links != Links()])
        for batch in batches([call for call in lost if call.links == Links()], _CALLS_AT_ONCE):
            with self._database.writing() as write:
                alive, buried = _not_deleted(write.connection, list(batch))
                for name, run in dict.fromkeys((c.exchange.trajectory_id, c.run) for c in alive):
                    claim(write, name, run)
                _set_gaps(write, set(_owners(write.connection, alive, buried, write)[0].values()))

    def stored(self, exchange_ids: Collection[str]) -> set[str]:
        with self._database.reading() as connection:
            return set(connection.scalars(_STORED, {"keys": exchange_ids}))

    def sections_of(self, exchange_id: str) -> Sections | None:
        """Return what a later call may repeat of a stored one."""
        return self._bodies.resent(self._database, exchange_id)

    def _ingest(self, batch: Sequence[Capture], by_id: bool) -> int:
        by_age = sorted(batch, key=lambda capture: capture.exchange.started_at)
        captures = {capture.exchange.id: capture for capture in by_age}
        with self._database.reading() as connection:
            revision = revision_of(connection)
            bulk.use_indexes(connection)
            facts = _read(connection, captures, by_id, write=None)
            if not facts.owners:
                return 0
            plan = _Plan(captures, facts)
            bodies = self._bodies.encode(connection, plan.based(connection))

        def catch_up(connection: Connection, write: Write | None) -> None:
            nonlocal facts, plan, bodies
            # A call that was found stored or deleted needs no second look.
            left = {key: captures[key] for key in facts.owners}
            if (now := _read(connection, left, by_id, write)) != facts:
                facts, plan = now, _Plan(left, now)
            # What someone else has stored under an id may differ, as in two imports.
            self._bodies.forget(lost := left.keys() - facts.owners)
            bodies = [body for body in bodies if body.row["exchange_id"] in facts.owners]
            if any(b.row["base_id"] in lost for b in bodies) or lack_a_base(connection, bodies):
                bodies = self._bodies.encode(connection, plan.based(connection))

        # Compressing takes long, so most of what others write falls into that time.
        with self._database.reading() as connection:
            planned_at, revision = revision, revision_of(connection)
            if revision != planned_at:
                bulk.use_indexes(connection)
                catch_up(connection, None)
        if not facts.owners:
            return 0
        with self._database.writing(before_locking=bulk.use_indexes) as write:
            if write.revision != revision + 1 or not facts.is_settled:
                catch_up(write.connection, write)
            plan.save(write, bodies)
        return len(facts.owners)


@dataclass(slots=True)
class _Facts:
    """All that storing a batch depends on."""

    owners: dict[str, str]
    """The id of each new call's trajectory, which may not exist yet. The oldest call is first."""
    is_settled: bool
    """Whether those are final. Some are known only after a write, which claims a trajectory."""
    neighbours: Neighbours
    trajectories: dict[str, Row]


def _read(
    connection: Connection, captures: dict[str, Capture], by_id: bool, write: Write | None
) -> _Facts:
    stored = set(connection.scalars(_STORED, {"keys": captures}).all())
    new = [capture for key, capture in captures.items() if key not in stored]
    if not new:
        return _Facts({}, True, Neighbours(), {})
    new, buried = _not_deleted(connection, new)
    if by_id:
        ids = resolve_aliases(connection, {c.exchange.trajectory_id for c in new})
        owners, is_settled = {c.exchange.id: ids[c.exchange.trajectory_id] for c in new}, True
    else:
        owners, is_settled = _owners(connection, new, buried, write)
    neighbours = read_neighbours(connection, new)
    keys = {owners.get(key) or call.trajectory_id for key, call in neighbours.calls.items()}
    rows = connection.execute(_TRAJECTORIES, {"keys": keys}).all()
    return _Facts(owners, is_settled, neighbours, {row[0]: row for row in rows})


def _not_deleted(
    connection: Connection, captures: list[Capture]
) -> tuple[list[Capture], Collection[str]]:
    """Return the calls that did not go with their trajectory, and the ids that have tombstones."""
    names = {(c.exchange.trajectory_id, c.run) for c in captures}
    ids = {(name, run): (name, id_in_run(name, run)) for name, run in names}
    found = connection.execute(_GRAVES, {"keys": [key for pair in ids.values() for key in pair]})
    if not (graves := {row.trajectory_id: row for row in found}):
        return captures, ()
    alive = [
        c
        for c in captures
        if not any(
            c.exchange.ended_at <= grave.deleted_at
            and (c.run == grave.run or None in (c.run, grave.run))
            for grave in filter(None, map(graves.get, ids[c.exchange.trajectory_id, c.run]))
        )
    ]
    return alive, graves


def _owners(
    connection: Connection, captures: list[Capture], buried: Collection[str], write: Write | None
) -> tuple[dict[str, str], bool]:
    """Return the id of each call's trajectory, and whether none had to be guessed."""
    wanted = dict.fromkeys((c.exchange.trajectory_id, c.run) for c in captures)
    runs = Counter(name for name, _ in wanted)
    stored = namesakes_of(connection, runs)
    is_settled = True
    ids = {}
    rows: dict[tuple[str, str | None], Row | None] = {}
    for key in wanted:
        name, run = key
        # Another run of the name in this batch may yet make a second trajectory.
        row = surely_for_call(stored[name], run) if run or runs[name] == 1 else None
        # The usual two cases take no query of their own.
        if row:
            ids[key], rows[key] = row.id, row
        elif runs[name] == 1 and not (stored[name] or name in buried or name_in(name)):
            ids[key] = name
        elif write:
            ids[key] = claim(write, name, run)
            rows[key] = find_row(connection, ids[key])
        else:
            row = for_call(stored[name], run)
            ids[key], is_settled = row.id if row else id_in_run(name, run), False
    restarted = {key: row for key, row in rows.items() if row and row.restarted_at}
    owners = {}
    for capture in captures:
        exchange = capture.exchange
        owners[exchange.id] = ids[key := (exchange.trajectory_id, capture.run)]
        # It was still running at the restart, or waited in a dead replica's journal.
        if (row := restarted.get(key)) and exchange.started_at < row.restarted_at:
            if write:
                owners[exchange.id] = set_aside_of(write, row)
            else:
                is_settled = False
    return owners, is_settled


class _Plan:
    """The rows that store a batch, but for its bodies."""

    def __init__(self, captures: dict[str, Capture], facts: _Facts) -> None:
        self._captures = [captures[key] for key in facts.owners]
        self._owners, self._stored = facts.owners, facts.trajectories
        self._linker = linker = Linker(facts.neighbours, facts.owners)
        self._exchanges = [
            _exchange_row(capture) | linker.columns_of(capture.exchange.id)
            for capture in self._captures
        ]
        self._keys = [
            {"key": key, "exchange_id": capture.exchange.id}
            for capture in self._captures
            for key in set(capture.links.reply_keys)
        ]
        self._links = linker.new_rows()
        self._trajectories = self._trajectory_rows()

    def based(self, connection: Connection) -> list[tuple[Exchange, str | None]]:
        """Pair each exchange with the one that it is most like."""
        calls = [capture.exchange for capture in self._captures]
        bases = {call.id: self._linker.parent_of(call.id) or call.parent_id for call in calls}
        asking: dict[str | None, set[str]] = defaultdict(set)
        for call in calls:
            if bases[call.id] is None and self._owners[call.id] in self._stored:
                asking[call.thread].add(self._owners[call.id])
        newest = {
            (owner, thread): key
            for thread, keys in asking.items()
            for owner, key in connection.execute(
                _NEWEST, {"keys": keys, "thread": column_text(thread)}
            )
        }
        based = []
        for call in calls:
            conversation = self._owners[call.id], call.thread
            based.append((call, bases[call.id] or newest.get(conversation)))
            newest[conversation] = call.id
        return based

    def save(self, write: Write, bodies: Sequence[Body]) -> None:
        connection, stored = write.connection, self._stored
        changed, rows = touched(write, exchanges_changed=True), self._trajectories.items()
        new = [{"id": key, **row, **changed} for key, row in rows if key not in stored]
        old = [{"old_id": key, **row, **changed} for key, row in rows if key in stored]
        note_departures(
            write, [k for k, row in rows if k in stored and row["run"] != stored[k].run]
        )
        self._linker.stop_waiting(connection)
        bulk.apply(
            connection,
            Insert(trajectories, new),
            Update(trajectories, ["id"], old),
            Insert(exchanges, self._exchanges),
            Insert(exchange_bodies, [body.row for body in bodies]),
            Insert(offered_keys, self._keys),
            *self._links,
        )
        add_uses(connection, (use for body in bodies for use in body.uses))
        self._linker.move_stored(connection, stored)
        merged = self._linker.merged
        gone = sorted(merged.keys() & stored, key=lambda key: stored[key].created_at)
        for row in map(stored.__getitem__, gone):
            merge_labels(write, row, merged[row.id])
        if gone:
            note_departures(write, gone)
            replace_records(write, gone)
            connection.execute(_DELETE, {"keys": gone})
        _set_gaps(write, self._linker.with_gaps())

    def _trajectory_rows(self) -> dict[str, dict[str, Any]]:
        blank: dict[str, Any] = dict.fromkeys(_FROM_CALLS) | {"created_at": clock.now()}
        rows = {key: dict(blank) for key in self._linker.touched}
        set_aside = set()
        for key in rows.keys() & self._stored:
            rows[key] = {name: getattr(self._stored[key], name) for name in _FROM_CALLS}
            if self._stored[key].set_aside:
                set_aside.add(key)

        def add(key: str, run: str | None, group: str | None, created_at: int) -> None:
            row = rows[key]
            row["run"] = row["run"] or run
            row["created_at"] = min(row["created_at"], created_at)
            if key not in set_aside:
                row["group_name"] = row["group_name"] or group

        for capture in self._captures:
            key = self._owners[capture.exchange.id]
            add(key, capture.run, capture.group, capture.exchange.started_at)
            rows[key]["named_run"] = rows[key]["named_run"] or capture.run
        for source, target in self._linker.merged.items():
            row = rows.pop(source)
            add(target, row["run"], row["group_name"], row["created_at"])
        return rows


def _set_gaps(write: Write, ids: Collection[str]) -> None:
    if ids:
        change = trajectories.update().where(trajectories.c.id.in_(ids))
        write.connection.execute(change.values(has_gap=True, **touched(write)))


def _exchange_row(capture: Capture) -> dict[str, Any]:
    exchange = capture.exchange
    return {
        "id": exchange.id,
        "thread": column_text(exchange.thread),
        "origin": capture.origin,
        "caller": capture.caller,
        "protocol": exchange.protocol.value,
        "model": column_text(exchange.model),
        "status": exchange.status.value,
        "evidence_problem": column_text(exchange.evidence_problem),
        "response_id": column_text(exchange.response_id),
        "started_at": exchange.started_at,
        "ended_at": exchange.ended_at,
    }
