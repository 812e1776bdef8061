"""Reading records that are never stale."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import sqlalchemy as sa

from tokentape.capture_store import queries
from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.queries import Position
from tokentape.capture_store.records import Built, StoredRecords, load_records
from tokentape.capture_store.schema import trajectories
from tokentape.formats.advantages import Baseline
from tokentape.formats.registry import Format, FormatOptions
from tokentape.formats.selection import TrajectoryData
from tokentape.model.trajectory import Filters

_REMEMBERED_GROUPS = 4096


class Baselines:
    """Remembers recent groups, so it serves one export or one page and no longer."""

    def __init__(self, database: Database, options: FormatOptions) -> None:
        self._database, self._options = database, options
        self._baseline = lru_cache(_REMEMBERED_GROUPS)(self._read)

    def advantage(self, run: str | None, group: str | None, reward: float | None) -> float | None:
        """Compare with all rewarded members. A filter chooses rows, and does not move the mean."""
        if group is None or reward is None or not self._options.format.is_rl:
            return None
        baseline = self._baseline(run, group)
        scaled = self._options.scale_advantages
        return baseline.advantage(reward, scaled=scaled) if baseline else None

    def _read(self, run: str | None, group: str) -> Baseline | None:
        reward = trajectories.c.reward
        query = sa.select(reward).filter_by(run=run, group_name=group).where(reward.is_not(None))
        with self._database.reading() as connection:
            return Baseline.of(connection.scalars(query).all())


Build = Callable[[str], Built | None]

_PAGE = 200
_READ_TOGETHER = 16


class RecordReader:
    def __init__(self, database: Database, build: Build) -> None:
        self.database = database
        self.build = build

    def read(self, name: str) -> Built | None:
        """Return a trajectory's records, having them built first if they are behind."""
        with self.database.reading() as connection:
            info = queries.get_trajectory(connection, name)
            if info is None:
                return None
            if info.record_count is not None:
                return Built(info, load_records(connection, info.id))
        return self.build(name)

    def catch_up(self, behind: Iterable[str], seconds: float) -> None:
        """Build the records of as many of these trajectories as the time allows."""
        deadline = time.monotonic() + seconds
        for name in behind:
            if time.monotonic() < deadline:
                self.build(name)

    def source(
        self, name: str, options: FormatOptions, baselines: Baselines | None = None
    ) -> TrajectoryData | None:
        """Return what a trajectory's rows in this format are made from."""
        is_dump = options.format is Format.EXCHANGES
        while True:
            built = None if is_dump else self.read(name)
            if built and options.format is Format.RECORDS:
                return TrajectoryData(built.trajectory, built.records)
            with self.database.reading() as connection:
                info = built.trajectory if built else queries.get_trajectory(connection, name)
                if info is None:
                    return None
                exchanges = {e.id: e for e in queries.list_exchanges(connection, info.id)}
            records = built.records if built else []
            # Otherwise a call has just moved to another trajectory.
            if all(g.exchange_id in exchanges for record in records for g in record.generations):
                baselines = baselines or Baselines(self.database, options)
                advantage = baselines.advantage(info.run, info.group, info.reward)
                return TrajectoryData(info, records, exchanges, advantage)

    def sources(
        self, ids: Sequence[str], options: FormatOptions, baselines: Baselines
    ) -> Iterator[TrajectoryData | None]:
        """Give what `source` gives for each, with a few queries for all that are up to date."""
        with self.database.reading() as connection:
            infos = queries.get_trajectories(connection, ids)
            fresh = {info.id: info for info in infos if info.record_count is not None}
            stored = StoredRecords(connection, list(fresh))
        for name in ids:
            if name not in fresh or options.format is Format.EXCHANGES:
                yield self.source(name, options, baselines)
                continue
            info = fresh[name]
            records, exchanges = stored.of(name)
            advantage = baselines.advantage(info.run, info.group, info.reward)
            yield TrajectoryData(info, Built(info, records).records, exchanges, advantage)

    def changes(
        self, filters: Filters, options: FormatOptions, after: Position | None = None
    ) -> Iterator[tuple[Position, TrajectoryData]]:
        """Yield trajectories in the order of their last change, each with its place in that order.

        One that changes meanwhile is met again later, under its new revision.
        """
        baselines = Baselines(self.database, options)
        while True:
            with self.database.reading() as connection:
                page = queries.list_changes(connection, filters, after, _PAGE)
            if not page:
                return
            for batch in batches(page, _READ_TOGETHER):
                sources = self.sources([name for _, name in batch], options, baselines)
                for after, source in zip(batch, sources, strict=True):
                    if source and (source.trajectory.revision, source.trajectory.id) == after:
                        yield after, source
