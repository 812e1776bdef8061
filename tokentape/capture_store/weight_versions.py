"""The history of weight versions, along which staleness is counted.

It is a tree. A version follows the one before it, unless it is a return to a checkpoint, from
which the next ones branch off. Runs and branches use names again, so a name alone is no version.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.naming import Row
from tokentape.capture_store.schema import trajectories, weight_versions
from tokentape.model import clock, jsonio
from tokentape.model.names import column_text

_REMEMBERED = 10_000
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")


class VersionRewards(NamedTuple):
    name: str | None
    since: int
    rewards: list[float]


def note_version(write: Write, name: str) -> None:
    row = {"revision": write.revision, "name": name, "set_at": clock.now()}
    write.connection.execute(weight_versions.insert(), row)


def _versions_of(member: Row) -> list[tuple[str | None, int]]:
    """Return the versions that sampled a trajectory, each with when it was first in use."""
    if not member.record_count:
        return []
    # The records of schema 0002 and before have not noted theirs.
    return jsonio.loads(member.weight_versions) if member.weight_versions else [(None, 0)]


class VersionHistory:
    def __init__(self, connection: Connection, current: str | None) -> None:
        self.current, log = current, weight_versions.c
        newest = sa.select(log.name, log.set_at).order_by(log.revision.desc()).limit(_REMEMBERED)
        entries = connection.execute(newest).all()[::-1]
        self._times = [entry.set_at for entry in entries]
        self._entries: dict[str, list[int]] = {}
        self._parents: list[tuple[int, int]] = []
        """For each entry, the one that it comes from, and whether it is a step beyond that."""
        path: list[tuple[int, str]] = []
        depths: dict[str, int] = {}
        for number, (name, _) in enumerate(entries):
            self._entries.setdefault(name, []).append(number)
            depth = depths.get(name, len(path))
            if depth < len(path) and path[depth][1] == name and not _follows(path[-1][1], name):
                del path[depth + 1 :]
                self._parents.append((path[-1][0], 0))
            else:
                self._parents.append((path[-1][0] if path else number, 1))
                depths[name] = len(path)
                path.append((number, name))
        # The entries that lead to the current version, each with its distance from it.
        self._path = {number: distance for distance, (number, _) in enumerate(reversed(path))}
        self._distance_of = cache(self._walk)

    def staleness(self, used: Iterable[Sequence[Any]]) -> int | None:
        """Return how far the furthest version is from the current one, or None if unknown.

        Each is given as its name and a time at which it was in use.
        """
        distances = [self._distance(name, at) for name, at, *_ in used]
        return None if None in distances else max(filter(None, distances), default=0)

    def staleness_of(self, members: Iterable[Row]) -> int | None:
        return self.staleness(used for member in members for used in _versions_of(member))

    def origin(self, name: str | None, at: int) -> int | None:
        """Return the entry that brought in the weights which had this name at this time."""
        if name is None or not (own := self._entries.get(name)):
            return None
        told = bisect_right(self._times, at)
        before = own[max(bisect_right(own, told - 1) - 1, 0)]
        # An engine reports a version a little before we are told of it.
        entry = told if before != told - 1 and told in own else before
        parent, is_new = self._parents[entry]
        return entry if is_new else parent

    def _distance(self, name: str | None, at: int) -> int | None:
        if name is None or self.current is None:
            return None
        if (entry := self.origin(name, at)) is not None:
            return self._distance_of(entry)
        if name == self.current:
            return 0
        steps = _counted_up(name, self.current)
        return None if steps is None else abs(steps)

    def _walk(self, entry: int) -> int:
        steps = 0
        while entry not in self._path:
            entry, step = self._parents[entry]
            steps += step
        return steps + self._path[entry]


def rewards_by_version(
    connection: Connection, run: str | None, history: VersionHistory
) -> list[VersionRewards]:
    """Count each rewarded rollout under the version that it began with. The oldest is first."""
    own = trajectories.c
    query = sa.select(own.reward, own.record_count, own.weight_versions).where(
        own.run == column_text(run), own.reward.is_not(None), own.set_aside.is_(None)
    )
    began = [
        (min(used, key=itemgetter(1)), row.reward)
        for row in connection.execute(query)
        if (used := _versions_of(row))
    ]
    found: dict[tuple[str | None, int | None], VersionRewards] = {}
    for (name, at), reward in sorted(began, key=lambda rollout: rollout[0][1]):
        key = name, history.origin(name, at)
        found.setdefault(key, VersionRewards(name, at, [])).rewards.append(reward)
    return list(found.values())


def _follows(earlier: str, later: str) -> bool:
    """A count that goes up is no return, though an earlier run had the name."""
    return (_counted_up(earlier, later) or 0) > 0


def _counted_up(earlier: str, later: str) -> int | None:
    """Return by how much the number has grown, if two names differ only in a final number."""
    old, new = _NUMBERED.fullmatch(earlier), _NUMBERED.fullmatch(later)
    return int(new[2]) - int(old[2]) if old and new and old[1] == new[1] else None
