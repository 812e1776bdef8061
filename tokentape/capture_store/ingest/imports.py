"""Storing trajectories and rewards that come from files. Doing so twice changes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final
from unicodedata import normalize

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, Write, batches
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.naming import (
    NO_RUN,
    AmbiguousNameError,
    Row,
    known_runs,
    namesakes,
    of_run,
)
from tokentape.capture_store.schema import exchanges, tombstones
from tokentape.capture_store.trajectories import (
    LabelError,
    checked_json,
    claim,
    exchanges_named,
    set_labels,
    set_turn_labels,
)
from tokentape.formats.dump import IncomingTrajectory
from tokentape.formats.rewards import IdKind, Reward
from tokentape.formats.textfiles import InputError
from tokentape.model.capture import Capture
from tokentape.model.exchange import ARRAY_TYPES, Exchange
from tokentape.model.jsonio import without_nulls
from tokentape.model.names import id_in_run, name_in

_CALLS_AT_ONCE = 200
_BYTES_AT_ONCE = 8 << 20
_FORMS: Final = ("NFC", "NFD")
_FROM_TEXT = "text"
"""The origin of calls that were made up from a conversation."""


@dataclass(slots=True)
class Imported:
    trajectories: int = 0
    exchanges: int = 0
    already_stored: int = 0


@dataclass(slots=True)
class Rewarded:
    count: int = 0
    blank: int = 0
    unknown: int = 0


@dataclass(slots=True)
class _Part:
    """Some of a line's calls. All of a long rollout's would be quadratic."""

    line: int
    incoming: IncomingTrajectory
    calls: list[Exchange] = field(default_factory=list)
    key: str = ""
    """The trajectory's id in the store, once it is known."""
    is_last: bool = True


def check_trajectories(lines: Iterable[tuple[int, IncomingTrajectory]]) -> None:
    """Read all and store nothing, so that a bad line leaves none of its file in the store."""
    line = None
    for line, incoming in lines:
        with _refusing_labels(line):
            for name in ("metrics", "metadata"):
                checked_json(name, incoming.labels.get(name, {}))
            for exchange in incoming.exchanges:
                checked_json("metadata", exchange.metadata)
    if line is None:
        raise InputError(None, "there is no trajectory in it")


def import_trajectories(
    database: Database, lines: Iterable[tuple[int, IncomingTrajectory]]
) -> Imported:
    result, ingester = Imported(), Ingester(database)
    batch: list[_Part] = []
    load = 0.0
    for line, incoming in lines:
        batch.append(part := _Part(line, incoming))
        load += 1 / _CALLS_AT_ONCE
        for exchange in incoming.exchanges:
            if load >= 1 and part.calls:
                part.is_last = False
                _store(database, ingester, batch, result)
                batch, load = [part := _Part(line, incoming, key=part.key)], 0
            part.calls.append(exchange)
            load += max(1 / _CALLS_AT_ONCE, _size(exchange) / _BYTES_AT_ONCE)
        if load >= 1:
            _store(database, ingester, batch, result)
            batch, load = [], 0
    if batch:
        _store(database, ingester, batch, result)
    return result


def set_rewards(
    database: Database, rewards: Sequence[Reward], *, skip_unknown: bool, finish: bool
) -> Rewarded:
    """Check every row before setting any, and raise InputError for the first that is wrong."""
    result = Rewarded()
    chosen: dict[str, Reward] = {}
    with database.reading() as connection:
        runs = known_runs(connection) if any(reward.run for reward in rewards) else set()
        for reward in rewards:
            with _refusing_labels(reward.line):
                checked_json("metadata", reward.metadata or {})
            is_turn = reward.kind is IdKind.TURN
            if reward.value is None and not reward.metadata:
                result.blank += 1
            elif key := (
                _turn_of(connection, reward)
                if is_turn
                else _trajectory_of(connection, reward, runs)
            ):
                earlier = chosen.setdefault(key, reward)
                if (earlier.value, earlier.metadata) != (reward.value, reward.metadata):
                    what = f"the {'turn' if is_turn else 'trajectory'} {key!r} another reward"
                    what += " or other metadata" if is_turn else ""
                    raise InputError(reward.line, f"line {earlier.line} gives {what}")
            elif skip_unknown:
                result.unknown += 1
            else:
                cause = f"there is no {reward.kind} {reward.id!r}"
                cause += f" in the run {reward.run!r}" if reward.run and not is_turn else ""
                raise InputError(reward.line, f"{cause}. --skip-unknown passes over such")
    for batch in batches(list(chosen.items()), _CALLS_AT_ONCE):
        with database.writing() as write:
            for key, reward in batch:
                labels = without_nulls({"reward": reward.value, "metadata": reward.metadata})
                with _refusing_labels(reward.line):
                    if reward.kind is IdKind.TURN:
                        set_turn_labels(write, key, labels)
                    else:
                        set_labels(write, key, labels | ({"finished": True} if finish else {}))
    result.count = len(chosen)
    return result


def _size(exchange: Exchange) -> int:
    arrays = (getattr(g, name) for g in exchange.generations for name in ARRAY_TYPES)
    bodies = len(exchange.request_body.raw) + len(exchange.response_body.raw)
    return bodies + sum(array.nbytes for array in arrays if array is not None)


def _store(database: Database, ingester: Ingester, batch: list[_Part], result: Imported) -> None:
    names = [part.incoming.id for part in batch]
    buried = tombstones.c.trajectory_id
    with database.writing() as write:
        # A tombstone is there to stop a journal's replay, and not a user's wish.
        write.connection.execute(tombstones.delete().where(buried.in_(names)))
        names = [_place(write, part) for part in batch]
        write.connection.execute(tombstones.delete().where(buried.in_(names)))
        owner = exchanges.c.trajectory_id
        query = sa.select(owner).where(owner.in_(names), exchanges.c.origin != _FROM_TEXT)
        captured = set(write.connection.scalars(query.distinct()))
    # The text of a trajectory that is here with its ids would only repeat its calls.
    new = ingester.ingest(
        [
            Capture(exchange, origin=_FROM_TEXT if part.incoming.is_text else "")
            for part in batch
            if not (part.incoming.is_text and part.key in captured)
            for exchange in part.calls
        ],
        by_id=True,
    )
    # After the calls, so that no export takes a finished trajectory that still lacks some.
    whole = [part for part in batch if part.is_last]
    with database.writing() as write:
        for part in batch:
            for call in part.calls:
                if labels := without_nulls(
                    {"reward": call.reward, "metadata": call.metadata or None}
                ):
                    with _refusing_labels(part.line):
                        set_turn_labels(write, call.id, labels)
        for part in whole:
            with _refusing_labels(part.line):
                set_labels(write, part.key, part.incoming.labels)
    result.trajectories += len({part.key for part in whole})
    result.exchanges += new
    result.already_stored += sum(len(part.calls) for part in batch) - new


def _place(write: Write, part: _Part) -> str:
    """Give a line's calls the id of their trajectory, which is one of their own run."""
    name, run = part.incoming.id, part.incoming.labels.get("run")
    if not part.key:
        row = _stored_as(write.connection, part)
        part.key = str(row.id) if row else claim(write, name, run, keeps_id=True)
    key = part.key
    for exchange in part.calls:
        exchange.trajectory_id = key
        if part.incoming.is_text and key == id_in_run(name, run):
            # Such ids are made of the name and the text, which another run may have too.
            exchange.id = id_in_run(exchange.id, key)
            exchange.parent_id = exchange.parent_id and id_in_run(exchange.parent_id, key)
    return key


def _stored_as(connection: Connection, part: _Part) -> Row | None:
    incoming = part.incoming
    run = incoming.labels.get("run")
    rows = namesakes(connection, incoming.id)
    if not rows and (name := name_in(incoming.id)):
        rows = [row for row in namesakes(connection, name) if row.run == run]
    if rows and part.calls and not incoming.is_text:
        # The same calls are the same rollout, whatever run the line gives them.
        query = sa.select(exchanges.c.trajectory_id).filter_by(id=part.calls[0].id)
        owner = connection.scalar(query)
        rows = [row for row in rows if row.id == owner] or rows
        if rows[0].id == owner:
            return rows[0]
    return _only_one(rows, run) or of_run(rows, run or NO_RUN)


def _only_one(rows: Sequence[Row], run: str | None) -> Row | None:
    """Return a name's only trajectory, unless it is of another run."""
    return rows[0] if len(rows) == 1 and None in (run, rows[0].run) else None


@contextmanager
def _refusing_labels(line: int) -> Iterator[None]:
    try:
        yield
    except LabelError as error:
        raise InputError(line, str(error)) from None


def _trajectory_of(connection: Connection, reward: Reward, runs: set[str]) -> str | None:
    run = reward.run if reward.run in runs else None  # The column may mean something else.
    if reward.kind is not IdKind.RESPONSE:
        # macOS spells an accented letter as two characters, which look like the one.
        for spelling in dict.fromkeys([reward.id, *(normalize(f, reward.id) for f in _FORMS)]):
            rows = namesakes(connection, spelling)
            if len(rows) > 1 and reward.run is None:
                cause = f"{AmbiguousNameError(spelling, rows)}. Add the column run"
                raise InputError(reward.line, cause)
            if row := _only_one(rows, run) or of_run(rows, reward.run or NO_RUN):
                return str(row.id)
    if reward.kind is IdKind.TRAJECTORY:
        return None
    owners = list({call.trajectory_id for call in exchanges_named(connection, reward.id)})
    if len(owners) > 1:
        cause = f"several trajectories have a response {reward.id!r}. Give the trajectory's id"
        raise InputError(reward.line, cause)
    return str(owners[0]) if owners else None


def _turn_of(connection: Connection, reward: Reward) -> str | None:
    if len(calls := exchanges_named(connection, reward.id)) > 1:
        cause = f"several calls have the response id {reward.id!r}. Give the exchange's id"
        raise InputError(reward.line, cause)
    return str(calls[0].id) if calls else None
