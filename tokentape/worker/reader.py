"""Reading records that are never stale."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from tokentape.capture_store import leases, queries
from tokentape.capture_store.database import Database, StoreUnavailableError, revision_of
from tokentape.capture_store.queries import Position
from tokentape.capture_store.records import (
    EVERY_RECORD,
    Built,
    fetch_built,
    has_current_records,
    read_draft,
)
from tokentape.capture_store.schema import trajectories
from tokentape.capture_store.search import IS_UNINDEXED
from tokentape.formats.registry import FormatOptions
from tokentape.formats.selection import Baseline, TrajectoryData
from tokentape.model import clock
from tokentape.model.names import counted
from tokentape.model.trajectory import Filters, Sort
from tokentape.worker.builder import LIMIT_SECONDS, Builder, BuildPendingError
from tokentape.worker.indexer import Indexer

_T = TypeVar("_T")
_REMEMBERED_GROUPS = 4096


class Baselines:
    """Remembers recent groups, so it serves one export or one page and no longer."""

    def __init__(
        self, database: Database, options: FormatOptions, filters: Filters | None = None
    ) -> None:
        self._database, self._options, self._filters = database, options, filters or Filters()
        self._members = lru_cache(_REMEMBERED_GROUPS)(self._read_members)
        self._baseline = lru_cache(_REMEMBERED_GROUPS)(self._read)

    def advantage(self, run: str | None, group: str | None, reward: float | None) -> float | None:
        """Compare with all rewarded members. A filter chooses rows, and does not move the mean."""
        if group is None or reward is None or not self._options.format.is_rl:
            return None
        baseline = self._baseline(run, group)
        scaled = self._options.scale_advantages
        return baseline.advantage(reward, scaled=scaled) if baseline else None

    def standing(self, run: str | None, group: str | None, reward: float | None) -> float | None:
        """Return the advantage, or for pairs a number that changes with any member of the group."""
        if not self._options.format.shape.compares_rollouts or group is None or reward is None:
            return self.advantage(run, group, reward)
        digest = hashlib.sha256(repr(self._members(run, group)).encode()).digest()
        return float(int.from_bytes(digest[:6]))

    def members(self, run: str | None, group: str | None) -> list[str]:
        """Return the rewarded ones that pass the filters, since a pair holds the text of both."""
        return [name for name, _ in self._members(run, group)]

    def _read_members(self, run: str | None, group: str | None) -> list[tuple[str, int]]:
        own = trajectories.c
        query = sa.select(own.id, own.revision).filter_by(run=run, group_name=group)
        query = query.where(own.reward.is_not(None), *queries.conditions(self._filters))
        with self._database.reading() as connection:
            found = connection.execute(query.order_by(own.created_at, own.id))
            return [(row.id, row.revision) for row in found]

    def _read(self, run: str | None, group: str) -> Baseline | None:
        reward = trajectories.c.reward
        query = sa.select(reward).filter_by(run=run, group_name=group).where(reward.is_not(None))
        with self._database.reading() as connection:
            return Baseline.of(connection.scalars(query).all())


_READ_TOGETHER = 16
_RETRY_WAIT_SECONDS = 1.0
_BUILT_TOGETHER = 100


class Readiness(NamedTuple):
    """How far filters that depend on the worker can be trusted."""

    revision: float = math.inf
    """With none pending, they are right for all that last changed up to this revision."""
    pending: int = 0
    example: str | None = None

    def __str__(self) -> str:
        return (
            f"{counted(self.pending, 'trajectory')} could not be indexed or built yet, such as "
            f"{self.example!r}."
        )


def growing_parts(items: Iterable[_T]) -> Iterator[list[_T]]:
    """Split what is to be fetched so that a short page does not fetch what it leaves."""
    rest, size = iter(items), 1
    while part := list(islice(rest, size)):
        yield part
        size = min(size * 2, _READ_TOGETHER)


class RecordReader:
    def __init__(
        self,
        builder: Builder,
        patience: float | None = None,
        waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
        indexer: Indexer | None = None,
    ) -> None:
        """A read waits for a build inside `waiting()`, with `patience` as in `Builder.update`."""
        self.database, self._builder = builder.database, builder
        self._patience, self._waiting = patience, waiting
        self._indexer = indexer or Indexer(self.database)

    def read(self, name: str, part: slice = EVERY_RECORD) -> Built | None:
        """Return a trajectory's records, having them built first if they are behind.

        Raise BuildPendingError if there are none of its present calls yet.
        """
        pending = None
        while True:
            with self.database.reading() as connection:
                if (info := queries.get_trajectory(connection, name)) is None:
                    return None
                is_fresh = info.record_count is not None
                if is_fresh or (pending and has_current_records(connection, info.id)):
                    return fetch_built(connection, [info], part)[0]
            if pending:
                raise pending
            try:
                with self._waiting():
                    draft = self._builder.update(info.id, self._patience)
            except BuildPendingError as error:
                draft, pending = None, error
            if draft:
                with self.database.reading() as connection:
                    if built := read_draft(connection, draft):
                        return built

    def catch_up(self, behind: Iterable[str], seconds: float) -> None:
        """Build the records of as many of these trajectories as the time allows."""
        deadline = time.monotonic() + seconds
        for key in behind:
            if (left := deadline - time.monotonic()) <= 0:
                return
            with self.database.reading() as connection:
                state = leases.state(connection, key)
            if state and not state.is_pausing:
                with suppress(TimeoutError), self._waiting():
                    self._builder.start(key).result(left)

    def prepare(
        self, filters: Filters, seconds: float = math.inf, sort: Sort = Sort.TIME
    ) -> Readiness:
        """Index and build what the filters and the order go by, as far as the time allows."""
        needs_records = filters.needs_records or sort.by is Sort.LENGTH
        if not (filters.needs_index or needs_records):
            return Readiness()
        own, deadline = trajectories.c, time.monotonic() + seconds
        with self.database.reading() as connection:
            revision = revision_of(connection)
        # Not what begins from here on, or on a busy store this would never end.
        is_older = (own.revision <= revision) | (own.created_at <= clock.now())
        where = [is_older, *queries.conditions(filters.known_at_once())]
        owed = []
        if filters.needs_index:
            where_due = [*where, own.indexed_revision < revision]
            owed.append(sa.and_(IS_UNINDEXED, *where_due))
            with self._waiting():
                while (left := deadline - time.monotonic()) > 0 and self._indexer.index_some(
                    *where_due, patience=min(left, LIMIT_SECONDS)
                ):
                    pass
        if needs_records:
            # One that waits for a rebuild passes filters by its old length, but shows none.
            is_behind = own.stale if sort.by is Sort.LENGTH else queries.IS_UNBUILT
            owed.append(sa.and_(is_behind, own.exchanges_revision <= revision, *where))
            self._build(sa.select(own.id).where(is_behind, *where), deadline)
        query = sa.select(sa.func.count(), sa.func.min(own.id)).where(sa.or_(*owed))
        with self.database.reading() as connection:
            return Readiness(revision, *connection.execute(query).one())

    def prepare_fully(self, filters: Filters) -> float:
        """For a read that may miss nothing. Return `Readiness.revision`."""
        if (found := self.prepare(filters, self._patience or math.inf)).pending:
            raise StoreUnavailableError(f"These filters might miss some: {found}")
        return found.revision

    def _build(self, unbuilt: sa.Select[Any], deadline: float) -> None:
        for row in chain.from_iterable(
            self.database.pages(unbuilt, [trajectories.c.id], _BUILT_TOGETHER)
        ):
            if (left := deadline - time.monotonic()) <= 0:
                return
            if left < math.inf:
                self.catch_up([row.id], left)
            else:
                with suppress(BuildPendingError):
                    self._builder.update(row.id)

    def sources(
        self, ids: Iterable[str], options: FormatOptions, baselines: Baselines
    ) -> Iterator[TrajectoryData | None]:
        """Yield what each trajectory's rows in this format are made from, or None if it is gone."""
        for batch in growing_parts(ids):
            is_dump = options.format.shape.is_dump
            for source in self._dumps(batch) if is_dump else self._with_records(batch):
                if source:
                    info = source.trajectory
                    source.advantage = baselines.advantage(info.run, info.group, info.reward)
                    source.standing = baselines.standing(info.run, info.group, info.reward)
                    if options.format.shape.compares_rollouts and info.group is not None:
                        source.members = partial(self._members, baselines, info.run, info.group)
                yield source

    def changes(
        self, filters: Filters, options: FormatOptions, after: Position, *, again: bool = False
    ) -> Iterator[TrajectoryData]:
        """Yield trajectories in the order of their last change, `again` from the one at `after`.

        One that changes meanwhile is met again later, under its new revision.
        """
        # There may be no worker to build those that the feed has gone past.
        with self.database.reading() as connection:
            missed = leases.missed(connection, 1)
        self.catch_up(missed, _RETRY_WAIT_SECONDS)
        judged = self.prepare_fully(filters)
        baselines = Baselines(self.database, options, filters)
        first = [[after]] if again else []
        for page in chain(first, queries.changes(self.database, filters, after)):
            sources = self.sources([name for _, name in page], options, baselines)
            for position, source in zip(page, sources, strict=True):
                # The cursor must not pass one that changed too late to be judged.
                if position[0] > judged:
                    return
                if source and (source.trajectory.revision, source.trajectory.id) == position:
                    yield source

    def _members(
        self, baselines: Baselines, run: str | None, group: str | None
    ) -> Iterator[TrajectoryData]:
        for batch in growing_parts(baselines.members(run, group)):
            yield from filter(None, self._with_records(batch))

    def _dumps(self, ids: list[str]) -> Iterator[TrajectoryData | None]:
        with self.database.reading() as connection:
            infos = {info.id: info for info in queries.get_trajectories(connection, ids)}
            exchanges = queries.fetch_exchanges(connection, ids)
        for name in ids:
            yield TrajectoryData(infos[name], [], exchanges.pop(name)) if name in infos else None

    def _with_records(self, ids: list[str]) -> Iterator[TrajectoryData | None]:
        with self.database.reading() as connection:
            infos = {info.id: info for info in queries.get_trajectories(connection, ids)}
            fresh = [info for info in infos.values() if info.record_count is not None]
            stored = {built.trajectory.id: built for built in fetch_built(connection, fresh)}
        for name in ids:
            try:
                built = stored.pop(name, None) or (self.read(name) if name in infos else None)
            except BuildPendingError:
                # As it was before the wait, so that the records come under a higher revision.
                yield TrajectoryData(infos[name], [], is_pending=True)
            else:
                yield TrajectoryData(*built) if built else None
