"""Storing trajectories and rewards that come from files. Doing so twice changes nothing."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Final
from unicodedata import normalize

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, Write, batches
from tokentape.capture_store.ingest.differences import holds, is_same_call
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.naming import (
    NO_RUN,
    AmbiguousNameError,
    Row,
    for_file,
    for_labels,
    known_runs,
    namesakes,
    of_run,
)
from tokentape.capture_store.queries import StoredExchanges, fetch_exchanges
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
from tokentape.importing.files import Line
from tokentape.model.capture import Capture
from tokentape.model.exchange import ARRAY_TYPES, IMPORT_NOTE, Exchange
from tokentape.model.jsonio import without_nulls
from tokentape.model.names import id_in_run, name_in

_CALLS_AT_ONCE = 200
_BYTES_AT_ONCE = 8 << 20
_FORMS: Final = ("NFC", "NFD")
_FROM_TEXT = "text"
"""The origin of calls that were made up from a conversation, so that SQL can find them."""


@dataclass(slots=True)
class Imported:
    trajectories: int = 0
    exchanges: int = 0
    already_stored: int = 0
    differing: dict[str, str] = field(default_factory=dict)
    """The lines that differ from the stored trajectory of their id, each with that id."""


@dataclass(slots=True)
class Rewarded:
    count: int = 0
    blank: int = 0
    unknown: int = 0


@dataclass(slots=True)
class _Part:
    """Some of a line's calls. All of a long rollout's would be quadratic."""

    place: str
    incoming: IncomingTrajectory
    calls: list[Exchange] = field(default_factory=list)
    key: str = ""
    """The trajectory's id in the store, once it is known."""
    is_last: bool = True
    is_compared: bool = False
    differs: bool = False
    adds_calls: bool = True

    @property
    def is_in_run(self) -> bool:
        """Whether another trajectory has its name as the id."""
        return self.key == id_in_run(self.incoming.id, self.incoming.labels.get("run"))


class Survey:
    """Reads files and stores nothing, so that a bad line leaves none of them in the store."""

    def __init__(self, check: Callable[[IncomingTrajectory], None] | None = None) -> None:
        """`check` may take a line's exchanges, and raise ValueError."""
        self.unread: Counter[str] = Counter()
        """In how many lines each thing stands that no record will hold."""
        self._check = check
        self._calls = sqlite3.connect("")  # On disk, so that memory stays flat.
        self._calls.execute("CREATE TABLE calls (id PRIMARY KEY) WITHOUT ROWID")

    def close(self) -> None:
        self._calls.close()

    def read(self, lines: Iterable[Line], *, skip_invalid: bool = False) -> dict[str, str]:
        """Raise InputError for the first bad line, or else return each with its cause."""
        place, invalid = None, {}
        for place, read in lines:
            try:
                self._read(read())
            except ValueError as error:
                if not skip_invalid:
                    raise InputError(place, str(error)) from None
                invalid[place] = str(error)
        if place is None:
            raise InputError(None, "there is no trajectory in it")
        return invalid

    def has_all(self, ids: Iterable[str]) -> bool:
        """Whether the files make up each of these calls."""
        query = "SELECT 1 FROM calls WHERE id = ?"
        return all(self._calls.execute(query, [name_in(key) or key]).fetchone() for key in ids)

    def _read(self, incoming: IncomingTrajectory) -> None:
        for name in ("metrics", "metadata"):
            checked_json(name, incoming.labels.get(name, {}))
        if self._check and incoming.is_text:
            incoming.exchanges = list(incoming.exchanges)
            self._check(incoming)
        for exchange in incoming.exchanges:
            checked_json("metadata", exchange.metadata)
            if incoming.is_text:
                self._calls.execute("INSERT OR IGNORE INTO calls VALUES (?)", [exchange.id])
        self.unread.update(incoming.unread)


def import_trajectories(
    database: Database, lines: Iterable[tuple[str, IncomingTrajectory]], survey: Survey
) -> Imported:
    """Store lines that the survey has read."""
    result, ingester = Imported(), Ingester(database)
    batch: list[_Part] = []
    counted: set[str] = set()
    load = 0.0

    def store() -> None:
        nonlocal ingester, counted
        _store(database, ingester, survey, batch, result)
        before, counted = counted, {part.key for part in batch if part.is_last}
        result.trajectories += len(counted - before)
        # It remembers each conversation as a base for the next call, which only a long line has.
        if len(batch) > 1 or batch[0].is_last:
            ingester = Ingester(database)

    for place, incoming in lines:
        earlier = {p.incoming.labels.get("run") for p in batch if p.incoming.id == incoming.id}
        if (run := incoming.labels.get("run")) and earlier - {run}:
            store()  # Whether a run may take over a trajectory depends on what that holds.
            batch, load = [], 0
        batch.append(part := _Part(place, incoming))
        load += 1 / _CALLS_AT_ONCE
        for exchange in incoming.exchanges:
            if load >= 1 and part.calls:
                part.is_last = False
                store()
                batch, load = [part := replace(part, calls=[], is_last=True)], 0
            part.calls.append(exchange)
            load += max(1 / _CALLS_AT_ONCE, _size(exchange) / _BYTES_AT_ONCE)
        if load >= 1:
            store()
            batch, load = [], 0
    if batch:
        store()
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


def _store(
    database: Database, ingester: Ingester, survey: Survey, batch: list[_Part], result: Imported
) -> None:
    names = [part.incoming.id for part in batch]
    buried = tombstones.c.trajectory_id
    with database.writing() as write:
        # A tombstone is there to stop a journal's replay, and not a user's wish.
        write.connection.execute(tombstones.delete().where(buried.in_(names)))
        names = [_place(write, part) for part in batch]
        write.connection.execute(tombstones.delete().where(buried.in_(names)))
    with database.reading() as connection:
        _compare_texts(connection, survey, [p for p in batch if p.incoming.is_text])
    alike = [part for part in batch if not (part.incoming.is_text and part.differs)]
    edited = [part for part in batch if part.incoming.is_text and part.differs]
    new = ingester.ingest(captures := _captures(alike), by_id=True)
    result.exchanges += ingester.ingest(_captures(edited), by_id=True)
    dumps = [part for part in batch if not part.incoming.is_text and new < len(captures)]
    with database.reading() as connection:
        changed = _compare_calls(connection, dumps)
    # After the calls, so that no export takes a finished trajectory that still lacks some.
    whole = [part for part in batch if part.is_last]
    with database.writing() as write:
        for part in batch:
            for call in part.calls if part.adds_calls else ():
                if labels := without_nulls(
                    {"reward": call.reward, "metadata": call.metadata or None}
                ):
                    with _refusing_labels(part.place):
                        set_turn_labels(write, call.id, labels)
        for part in whole:
            with _refusing_labels(part.place):
                set_labels(write, part.key, part.incoming.labels)
    result.exchanges += new
    result.already_stored += sum(len(part.calls) for part in alike) - new - changed
    result.differing |= {part.place: part.key for part in batch if part.differs and part.is_last}


def _captures(parts: list[_Part]) -> list[Capture]:
    return [
        Capture(exchange, origin=_FROM_TEXT if IMPORT_NOTE in exchange.notes else "")
        for part in parts
        if part.adds_calls
        for exchange in part.calls
    ]


def _compare_texts(connection: Connection, survey: Survey, parts: list[_Part]) -> None:
    """Find the conversations that differ from a trajectory which is not all from these files.

    Such a one may be an edit or a further conversation, so it is stored too. Beside captured calls
    its text would only repeat them.
    """
    parts = [part for part in parts if not part.is_compared]
    made_up = _made_up(connection, [part.key for part in parts])
    for part in parts:
        part.is_compared = True
        is_text = part.key in made_up
        # A dump has kept its calls' ids, where these may be spelled for their run.
        is_spelled_alike = all(
            bool(name_in(call)) == part.is_in_run for call in made_up.get(part.key, ())
        )
        if not (is_text and is_spelled_alike and survey.has_all(made_up[part.key])):
            calls = fetch_exchanges(connection, [part.key])[part.key]
            part.differs = not all(holds(calls, c, is_text=is_text) for c in part.incoming.chats)
            part.adds_calls = is_text and part.differs


def _made_up(connection: Connection, keys: list[str]) -> dict[str, list[str]]:
    """Return the ids of the calls of those trajectories that have no captured call."""
    column, captured = exchanges.c, set()
    found: dict[str, list[str]] = {key: [] for key in keys}
    query = sa.select(column.trajectory_id, column.id, column.origin)
    for key, call, origin in connection.execute(query.where(column.trajectory_id.in_(keys))):
        found[key].append(call)
        if origin != _FROM_TEXT:
            captured.add(key)
    return {key: calls for key, calls in found.items() if key not in captured}


def _compare_calls(connection: Connection, parts: list[_Part]) -> int:
    """Return how many of a dump's calls have the id of a stored one that says something else."""
    count = 0
    for part in parts:
        query = exchanges.select().where(exchanges.c.id.in_([call.id for call in part.calls]))
        stored = StoredExchanges.fetch(connection, connection.execute(query).all())
        changed = sum(c.id in stored and not is_same_call(c, stored[c.id]) for c in part.calls)
        part.differs, count = part.differs or bool(changed), count + changed
    return count


def _place(write: Write, part: _Part) -> str:
    """Give a line's calls the id of their trajectory, which is one of their own run."""
    name, run = part.incoming.id, part.incoming.labels.get("run")
    if not part.key:
        row = _stored_as(write.connection, part)
        part.key = str(row.id) if row else claim(write, name, run, keeps_id=True)
    key = part.key
    for exchange in part.calls:
        exchange.trajectory_id = key
        if part.incoming.is_text and part.is_in_run:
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
    own, owner = of_run(rows, run or NO_RUN), None
    if rows and part.calls:
        key = connection.scalar(sa.select(exchanges.c.trajectory_id).filter_by(id=part.calls[0].id))
        owner = next((row for row in rows if row.id == key), None)
    if not incoming.is_text:
        # The same calls are the same rollout, whatever run the line gives them. Others are not.
        return owner or own or for_labels(rows, run)
    if owner and not own:
        reward = incoming.labels.get("reward", owner.reward)
        if owner.reward in (None, reward) and for_file([owner], run, reward):
            calls = fetch_exchanges(connection, [owner.id])[owner.id]
            if all(holds(calls, chat, is_text=True) for chat in incoming.chats):
                return owner
    return own or for_file(rows, run, incoming.labels.get("reward"))


@contextmanager
def _refusing_labels(line: int | str) -> Iterator[None]:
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
            only = for_file(rows, run, reward.value) if len(rows) == 1 else None
            if row := of_run(rows, reward.run or NO_RUN) or only:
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
