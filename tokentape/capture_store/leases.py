"""The queue of stale trajectories: who builds which, and when a build is tried again.

Three columns of a stale trajectory hold its state. `leases` counts the tries. Until
`leased_until`, by the database's clock, nobody else may build it. `build_error` is why the last
try failed, or `UNDER_WAY`. Either means that a reader may have gone on without its records.
"""

from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.schema import trajectories
from tokentape.model import clock
from tokentape.model.names import column_text

LEASE_SECONDS = 10.0
PAUSE_SECONDS = (0.2, 5.0, 30.0)
"""After each try but the last."""
TRIES = len(PAUSE_SECONDS) + 1
UNDER_WAY = "The build is still under way."

_LONGEST_HOLD = 60 * clock.SECOND
_LONGEST_BACK_OFF = 3600 * clock.SECOND
_column = trajectories.c
_WAS_MISSED = _column.build_error.is_not(None)
_UNIX_SECONDS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "extract(epoch FROM clock_timestamp())",
}


class State(NamedTuple):
    revision: int
    held_seconds: float
    """For how much longer it is leased, or pauses between tries."""
    note: str | None

    @property
    def is_pausing(self) -> bool:
        return self.held_seconds > 0 and self.note not in (None, UNDER_WAY)


def state(connection: Connection, key: str) -> State | None:
    """Return None unless the trajectory is stale."""
    held = sa.case((_is_free(connection), 0), else_=_column.leased_until - _now(connection))
    query = sa.select(_column.revision, held, _column.build_error).filter_by(id=key, stale=True)
    row = connection.execute(query).first()
    return State(row[0], row[1] / clock.SECOND, row[2]) if row else None


def due(connection: Connection, idle_seconds: float, limit: int) -> list[str]:
    """Return the trajectories that are worth building before anyone asks, and that nobody has."""
    is_idle = _column.updated_at <= clock.now() - int(idle_seconds * clock.SECOND)
    query = sa.select(_column.id).where(
        _column.stale, _is_free(connection), sa.or_(_column.finished, is_idle), ~backs_off()
    )
    return list(connection.scalars(query.order_by(_column.updated_at).limit(limit)))


def missed(connection: Connection, limit: int) -> list[str]:
    """Return trajectories that a reader may have gone past, and that can be tried again."""
    query = sa.select(_column.id).where(_column.stale, _WAS_MISSED, _is_free(connection))
    return list(connection.scalars(query.limit(limit)))


def backs_off() -> sa.ColumnElement[bool]:
    """Whether a trajectory went on after a build, and may just be in another slow turn.

    It must then be quiet for a quarter of its age. So each build is of a rollout that is a quarter
    older than at the one before, and all of them together cost a few times the last.
    """
    quiet = clock.now() - _column.updated_at
    return sa.and_(
        ~_column.finished,
        ~_WAS_MISSED,
        _column.built_revision != 0,
        _column.built_revision != _column.exchanges_revision,
        quiet * 4 < _column.updated_at - _column.created_at,
        quiet < _LONGEST_BACK_OFF,
    )


def take(write: Write, key: str, *, force: bool = False) -> int | None:
    """Lease a trajectory. Return which try this is, or None if it needs none or is held.

    With `force` it counts as stale, and its tries begin anew.
    """
    is_open = () if force else (_column.stale, _is_free(write.connection))
    change = trajectories.update().where(_column.id == key, *is_open)
    change = change.values(
        stale=True,
        leases=1 if force else _column.leases + 1,
        leased_until=_in(write, LEASE_SECONDS),
        build_error=sa.case((_column.build_error.is_not(None), UNDER_WAY)),
    )
    tries: int | None = write.connection.scalar(change.returning(_column.leases))
    return tries


def renew(write: Write, key: str, tries: int) -> None:
    _change(write, key, tries, leased_until=_in(write, LEASE_SECONDS))


def give_back(write: Write, key: str, tries: int) -> None:
    """End a try that does not count, since the trajectory was not at fault."""
    _change(write, key, tries, leased_until=0, leases=tries - 1)


def pause(write: Write, key: str, tries: int, error: str) -> None:
    until = _in(write, PAUSE_SECONDS[tries - 1])
    _change(write, key, tries, leased_until=until, build_error=column_text(error))


def pass_over(write: Write, key: str) -> bool:
    """Note that a reader goes on without the records. Return False if they are there by now."""
    change = trajectories.update().filter_by(id=key, stale=True)
    noted = change.values(build_error=sa.func.coalesce(_column.build_error, UNDER_WAY))
    return bool(write.connection.execute(noted).rowcount)


def _change(write: Write, key: str, tries: int, **values: Any) -> None:
    """The count of tries tells whether the lease is still ours."""
    write.connection.execute(trajectories.update().filter_by(id=key, leases=tries).values(values))


def _is_free(connection: Connection) -> sa.ColumnElement[bool]:
    """A hold that is longer than any we give means that the clock was set back."""
    return ~(_column.leased_until - _now(connection)).between(1, _LONGEST_HOLD)


def _in(write: Write, seconds: float) -> sa.ColumnElement[int]:
    return _now(write.connection) + int(seconds * clock.SECOND)


def _now(connection: Connection) -> sa.ColumnElement[int]:
    seconds = _UNIX_SECONDS[connection.dialect.name]
    return sa.literal_column(f"CAST({seconds} * {clock.SECOND} AS BIGINT)", sa.BigInteger)
