"""Prometheus metrics."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.leases import backs_off
from tokentape.capture_store.schema import trajectories
from tokentape.capture_store.tallies import Kind, RecordCounter
from tokentape.cluster.controls import Controls
from tokentape.model import clock
from tokentape.proxy.upstreams.pool import Pool

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_STORE_SECONDS = 2.0


def registry_for_calls(registry: CollectorRegistry) -> CollectorRegistry | None:
    if SHARED_FOLDER_VARIABLE not in os.environ:
        return registry
    # Several processes answer on one port, so the counts of all are read from their files.
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return None


class StateCollector(Collector):
    """Measures the journal, the upstreams, the pause and the store when the metrics are read."""

    def __init__(
        self, database: Database, recorder: Recorder, pool: Pool, controls: Controls
    ) -> None:
        self._database = database
        self._recorder = recorder
        self._pool = pool
        self._controls = controls
        self._records = RecordCounter()
        self._asking = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        recorder = self._recorder
        yield _gauge("journal_backlog_bytes", "Not yet in SQL.", recorder.journal.backlog_bytes)
        yield _gauge(
            "journal_writable", "1 while calls can be captured.", not recorder.journal_error
        )
        health = {upstream["url"]: upstream["healthy"] for upstream in self._pool.describe()}
        yield _labelled("upstream_healthy", "1 while it answers.", "upstream", health)
        pause = self._controls.pause
        yield _gauge("paused", "1 while new calls wait.", pause is not None)
        lasted = (clock.now() - pause.since) / clock.SECOND if pause and pause.since else 0
        yield _gauge("pause_seconds", "How long the present pause has lasted.", lasted)
        stored = self._from_store_in_time()
        yield _gauge("database_up", "1 while the database answers.", bool(stored))
        yield from stored

    def _from_store_in_time(self) -> list[Metric]:
        """The other metrics matter most when the database does not answer."""
        found: list[Metric] = []

        def ask() -> None:
            try:
                with suppress(StoreError):
                    found.extend(list(self._from_store()))
            finally:
                self._asking.release()

        deadline = time.monotonic() + _STORE_SECONDS
        if self._asking.acquire(timeout=_STORE_SECONDS):
            (thread := threading.Thread(target=ask, name="metrics", daemon=True)).start()
            thread.join(deadline - time.monotonic())
        return found.copy()

    def _from_store(self) -> Iterator[Metric]:
        column = trajectories.c
        waiting_since = sa.func.min(sa.case((~backs_off(), column.updated_at)))
        behind = sa.select(sa.func.count(), waiting_since).where(column.stale)
        with self._database.reading() as connection:
            pending, oldest = connection.execute(behind).one()
            counts = self._records.read(connection)
        lag = (clock.now() - oldest) / clock.SECOND if oldest else 0
        yield _gauge("worker_pending_trajectories", "Whose records are behind.", pending)
        yield _gauge("worker_lag_seconds", "Since the longest waiting one last changed.", lag)
        yield from _record_gauges(counts)


def _record_gauges(counts: Mapping[Kind, int]) -> Iterator[Metric]:
    total = sum(counts.values())
    attributed = sum(count for kind, count in counts.items() if kind.is_attributed)
    splits: dict[str, float] = {}
    for (split, _), count in counts.items():
        if split:
            splits[split] = splits.get(split, 0) + count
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
