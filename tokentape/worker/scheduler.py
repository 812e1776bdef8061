"""Deciding what to build. The database is the queue, so any number of workers can share it."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError, Write
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.records import mark_stale, save_records
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.model import clock
from tokentape.model.exchange import NO_IDS, Exchange
from tokentape.model.names import column_text
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.templates.catalog import RETRY_SECONDS, Tokenizers
from tokentape.worker.builder import Builder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BATCH = 16
_MAX_LEASES = 4
_LEASE = 60 * clock.SECOND


def run(
    builder: Builder,
    idle_seconds: float,
    stop: threading.Event,
    beat: Callable[[], None] = lambda: None,
) -> None:
    """Build each trajectory once it is finished or has been idle, until `stop` is set.

    `beat` is called after each round in which the database answered.
    """
    failure = None
    while not stop.is_set():
        try:
            taken = _take(builder, clock.now() - int(idle_seconds * clock.SECOND))
            for trajectory_id in taken:
                builder.update(trajectory_id)
            beat()
            failure = None
        except StoreUnavailableError as error:
            if str(error) != failure:
                logger.error("The worker waits: %s", error)
            taken, failure = [], str(error)
        if not taken:
            stop.wait(_POLL_SECONDS)


def _take(builder: Builder, idle_since: int) -> list[str]:
    # Looking first keeps an idle worker from writing.
    with builder.database.reading() as connection:
        if not due(connection, idle_since, limit=1):
            return []
    with builder.database.writing() as write:
        return lease(write, idle_since, clock.now() + _LEASE, _BATCH)


def due(connection: Connection, idle_since: int, limit: int) -> list[str]:
    """Return trajectories that are behind, finished or idle, and that no worker has taken."""
    column = trajectories.c
    query = sa.select(column.id).where(
        column.stale,
        column.leased_until < clock.now(),
        sa.or_(column.finished, column.updated_at <= idle_since),
    )
    return list(connection.scalars(query.order_by(column.updated_at).limit(limit)))


def lease(write: Write, idle_since: int, until: int, limit: int) -> list[str]:
    """Take due trajectories. If this worker dies, another takes them once the lease is over."""
    connection, column = write.connection, trajectories.c
    ids = due(connection, idle_since, limit)
    abandoned = trajectories.select().where(column.id.in_(ids), column.leases > 0)
    # It may be what killed its last worker, so it must not take others with it again.
    if suspect := connection.execute(abandoned).first():
        if suspect.leases >= _MAX_LEASES:
            error = f"{suspect.leases} workers died while building it, perhaps for lack of memory."
            save_records(write, suspect, [], error)
            return []
        ids = [suspect.id]
    taken = trajectories.update().where(column.id.in_(ids))
    connection.execute(taken.values(leased_until=until, leases=column.leases + 1))
    return ids


class Requeuer:
    """Has records built again once their tokenizer is there."""

    def __init__(self, database: Database, tokenizers: Tokenizers) -> None:
        self._database = database
        self._tokenizers = tokenizers
        # Calls without ids that still have no record once their tokenizer is found never will.
        self._done: set[tuple[str | None, str | None]] = set()

    def requeue(self) -> None:
        with suppress(StoreError):  # Whoever builds or reads next reports it.
            with self._database.reading() as connection:
                waiting = waiting_calls(connection)
            # A process without the tokenizer may build more unattributed records at any time.
            self._done -= {_key(call) for call in waiting if _has_ids(call)}
            for key in {_key(call) for call in waiting} - self._done:
                if self._tokenizers.has(*key):
                    with self._database.writing() as write:
                        requeue(write, key[0])
                    self._done.add(key)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RETRY_SECONDS):
            self.requeue()


def _key(call: Exchange) -> tuple[str | None, str | None]:
    return call.model, call.base_model


def _has_ids(call: Exchange) -> bool:
    return call.evidence_problem is None or call.evidence_problem.spares_ids


def _has_record(*failures: AttributionFailure) -> sa.Exists:
    return sa.exists().where(
        records.c.trajectory_id == exchanges.c.trajectory_id,
        records.c.model.is_not_distinct_from(exchanges.c.model),
        records.c.attribution_failure.in_([failure.value for failure in failures]),
    )


# Without a tokenizer, a call that has no ids gave no record at all.
_HAS_NO_RECORD = exchanges.c.evidence_problem.in_([p.value for p in NO_IDS]) & ~_has_record(
    AttributionFailure.TOKEN_IDS_MISSING, AttributionFailure.RAW_COMPLETIONS
)


_IS_UNATTRIBUTED = records.c.attribution_failure == AttributionFailure.NO_TOKENIZER.value


def waiting_calls(connection: Connection) -> list[Exchange]:
    """Return a call or two for each model, from which to tell its tokenizer."""
    newest = sa.select(sa.func.max(exchanges.c.id)).group_by(exchanges.c.model)
    # One trajectory for each model first: every worker asks this each minute, of the whole store.
    samples = sa.select(sa.func.max(records.c.trajectory_id)).where(_IS_UNATTRIBUTED)
    is_sample = exchanges.c.trajectory_id.in_(samples.group_by(records.c.model))
    query = sa.union(
        newest.where(is_sample, _has_record(AttributionFailure.NO_TOKENIZER)),
        newest.where(_HAS_NO_RECORD),
    )
    found = (get_exchange(connection, name) for name in connection.scalars(query).all())
    return [exchange for exchange in found if exchange is not None]


def requeue(write: Write, model: str | None) -> None:
    name = column_text(model)
    waiting = sa.union_all(
        sa.select(records.c.trajectory_id).where(records.c.model == name, _IS_UNATTRIBUTED),
        sa.select(exchanges.c.trajectory_id).where(exchanges.c.model == name, _HAS_NO_RECORD),
    )
    mark_stale(write, trajectories.c.id.in_(waiting))
