"""Prometheus metrics."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.schema import records, trajectories
from tokentape.model import clock
from tokentape.proxy.upstreams.pool import Pool

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_RECOUNT_SECONDS = 10


def registry_for_calls(registry: CollectorRegistry) -> CollectorRegistry | None:
    if SHARED_FOLDER_VARIABLE not in os.environ:
        return registry
    # Several processes answer on one port, so the counts of all are read from their files.
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return None


class StateCollector(Collector):
    """Measures the journal, the upstreams and the store when the metrics are read."""

    def __init__(self, database: Database, recorder: Recorder, pool: Pool) -> None:
        self._database = database
        self._recorder = recorder
        self._pool = pool
        self._record_gauges: list[Metric] = []
        self._counted_at = -float("inf")

    def collect(self) -> Iterator[Metric]:
        recorder = self._recorder
        yield _gauge("journal_backlog_bytes", "Not yet in SQL.", recorder.journal.backlog_bytes)
        yield _gauge(
            "journal_writable", "1 while calls can be captured.", not recorder.journal_error
        )
        health = {upstream["url"]: upstream["healthy"] for upstream in self._pool.describe()}
        yield _labelled("upstream_healthy", "1 while it answers.", "upstream", health)
        try:
            stored = list(self._from_store())
        except StoreError:
            stored = []
        yield _gauge("database_up", "1 while the database answers.", bool(stored))
        yield from stored

    def _from_store(self) -> Iterator[Metric]:
        column = trajectories.c
        behind = sa.select(sa.func.count(), sa.func.min(column.updated_at)).where(column.stale)
        kinds = (records.c.split_kind, records.c.attribution_failure)
        with self._database.reading() as connection:
            pending, oldest = connection.execute(behind).one()
            # This reads every record's row, so it is not done on every scrape.
            if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
                rows = connection.execute(sa.select(*kinds, sa.func.count()).group_by(*kinds))
                self._record_gauges = list(_record_gauges(rows.all()))
                self._counted_at = time.monotonic()
        lag = (clock.now() - oldest) / clock.SECOND if oldest else 0
        yield _gauge("worker_pending_trajectories", "Whose records are behind.", pending)
        yield _gauge("worker_lag_seconds", "Since the longest waiting one last changed.", lag)
        yield from self._record_gauges


def _record_gauges(rows: Sequence[Any]) -> Iterator[Metric]:
    total = sum(count for _, _, count in rows)
    attributed = sum(count for _, failure, count in rows if failure is None)
    splits: dict[str, float] = {}
    for kind, _, count in rows:
        if kind:
            splits[kind] = splits.get(kind, 0) + count
    yield _gauge("records", "Stored records.", total)
    yield _gauge("attribution_rate", "Share of records that is proved.", attributed / (total or 1))
    yield _labelled("splits", "Records that parted from an earlier one.", "kind", splits)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tokentape_{name}", meaning, value=float(value))


def _labelled(name: str, meaning: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"tokentape_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
