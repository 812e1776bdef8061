"""The order of weight versions, by which staleness is counted."""

from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.schema import trajectories, weight_versions
from tokentape.model import clock

_MAX_DIGITS = 18


def note_version(write: Write, name: str) -> None:
    row = {"revision": write.revision, "name": name, "set_at": clock.now()}
    write.connection.execute(weight_versions.insert(), row)


class VersionOrder:
    """A run's versions, from the one in force when it began. Earlier runs may have had its names.

    A name keeps its first place, so that a return to a checkpoint counts back.
    """

    def __init__(self, connection: Connection, run: str | None, current: str | None) -> None:
        self.current, log = current, weight_versions.c
        began = sa.select(sa.func.min(trajectories.c.created_at)).filter_by(run=run)
        in_force = sa.select(log.revision).where(log.set_at <= (connection.scalar(began) or 0))
        first = connection.scalar(in_force.order_by(log.revision.desc()).limit(1)) or 0
        names = sa.select(log.name).where(log.revision >= first).order_by(log.revision)
        distinct = dict.fromkeys(connection.scalars(names))
        self._places = {name: place for place, name in enumerate(distinct)}

    def staleness(self, names: Iterable[str | None]) -> int | None:
        """Return how far the furthest of these is from the current one, or None if unknown."""
        distances = list(map(self._distance, names))
        return None if None in distances else max(filter(None, distances), default=0)

    def _distance(self, name: str | None) -> int | None:
        if name is None or self.current is None:
            return None
        if name == self.current:
            return 0
        if name in self._places and self.current in self._places:
            return abs(self._places[self.current] - self._places[name])
        # An engine may report versions that we were never told of.
        are_numbers = all(n.isdecimal() and len(n) <= _MAX_DIGITS for n in (name, self.current))
        return abs(int(self.current) - int(name)) if are_numbers else None
