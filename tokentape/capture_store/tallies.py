"""What writers note down, so that metrics, export cursors and the requeuer need not scan the store.

The notes are rows of `controls` with the revision 0, which no replica takes for a change.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.controls import get_control, set_controls
from tokentape.capture_store.database import Write, batches
from tokentape.capture_store.schema import (
    controls,
    export_cursors,
    export_marks,
    records,
    trajectories,
)
from tokentape.model import jsonio

_RECORDS, _DEPARTURE, _LACKING = "tally/records", "tally/departure", "tally/lacking"
_BUILD_OPTIONS = "tally/build_options"


class Kind(NamedTuple):
    split: str | None
    is_attributed: bool


class RecordCounter:
    """Counts the stored records once, and from then on follows the writers' tally."""

    def __init__(self) -> None:
        self._untallied: Counter[Kind] | None = None

    def read(self, connection: Connection) -> Counter[Kind]:
        tally = _tally(connection)
        if self._untallied is None:
            counted = _count(connection)
            counted.subtract(tally)
            self._untallied = counted
        return self._untallied + tally


def replace_records(
    write: Write, trajectory_ids: Collection[str], rows: Iterable[Mapping[str, Any]] = ()
) -> None:
    """Delete these trajectories' records and insert `rows`. No other way keeps the tally."""
    connection, new = write.connection, list(rows)
    change = Counter(Kind(row["split_kind"], row["attribution_failure"] is None) for row in new)
    for ids in batches(list(trajectory_ids)):
        if old := _count(connection, is_theirs := records.c.trajectory_id.in_(ids)):
            change.subtract(old)
            connection.execute(records.delete().where(is_theirs))
    if new:
        connection.execute(records.insert(), new)
    if any(change.values()):
        change.update(_tally(connection))
        _note(write, _RECORDS, [[*kind, count] for kind, count in change.items()])


def note_departures(write: Write, trajectory_ids: Collection[str]) -> None:
    """Call this before trajectories are deleted, or leave their run or group.

    Afterwards nothing shows where they were, so a cursor has to look at everything once.
    """
    own, mark = trajectories.c, export_marks.c
    is_marked = sa.exists().where(
        mark.cursor_name.in_(sa.select(export_cursors.c.name)),
        mark.pending.in_([False, True]),
        mark.trajectory_id == own.id,
    )
    moves_a_baseline = own.group_name.is_not(None) & own.reward.is_not(None)
    for ids in batches(list(trajectory_ids)):
        query = sa.select(own.id).where(own.id.in_(ids), moves_a_baseline | is_marked)
        if write.connection.scalar(query.limit(1)):
            _note(write, _DEPARTURE, write.revision)
            return


def last_departure(connection: Connection) -> int:
    """Return its revision."""
    return get_control(connection, _DEPARTURE) or 0


class Lacking(NamedTuple):
    """A model whose tokenizer some builds went without."""

    model: str | None
    base_model: str | None
    has_ids: bool
    """If not, its calls gave no record at all."""
    since: int
    """No trajectory of those builds has a lower revision."""

    @property
    def name(self) -> str:
        digest = hashlib.blake2b(jsonio.dumps(self[:3]), digest_size=12)
        return f"{_LACKING}/{digest.hexdigest()}"


def note_lacking(write: Write, models: Iterable[Lacking], *, is_all: bool = False) -> None:
    """`is_all` says that these were found by looking at the whole store."""
    for model in models:
        noted = get_control(write.connection, model.name)
        if noted is None or model.since < Lacking(*noted).since:
            _note(write, model.name, list(model))
    if is_all:
        _note(write, _LACKING, True)


def lacking(connection: Connection) -> list[Lacking] | None:
    """Return None for a store that has never been looked through."""
    if not get_control(connection, _LACKING):
        return None
    query = sa.select(controls.c.value).filter_by(revision=0)
    noted = connection.scalars(query.where(controls.c.name.startswith(f"{_LACKING}/")))
    return [Lacking(*jsonio.loads(value)) for value in noted]


def take_lacking(write: Write, model: Lacking) -> Lacking | None:
    """Remove a note, and return it as it last stood."""
    noted = get_control(write.connection, model.name)
    write.connection.execute(controls.delete().filter_by(name=model.name))
    return Lacking(*noted) if noted else None


def note_build_options(write: Write, options: Mapping[str, Any]) -> None:
    """Keep what the server builds records with, for a command that builds some in its stead."""
    _note(write, _BUILD_OPTIONS, options)


def build_options(connection: Connection) -> dict[str, Any]:
    return get_control(connection, _BUILD_OPTIONS) or {}


def _count(connection: Connection, *where: sa.ColumnElement[bool]) -> Counter[Kind]:
    kinds = (records.c.split_kind, records.c.attribution_failure)
    query = sa.select(*kinds, sa.func.count()).where(*where).group_by(*kinds)
    counts = Counter[Kind]()
    for split, failure, count in connection.execute(query):
        counts[Kind(split, failure is None)] += count
    return counts


def _tally(connection: Connection) -> Counter[Kind]:
    noted = get_control(connection, _RECORDS) or ()
    return Counter({Kind(split, is_attributed): count for split, is_attributed, count in noted})


def _note(write: Write, name: str, value: Any) -> None:
    set_controls(Write(write.connection, 0), {name: value})
