"""Deciding what to build. The database is the queue, so any number of workers can share it."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store import leases
from tokentape.capture_store.database import Database, StoreError, Write
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.records import mark_stale
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.model.exchange import NO_IDS, Exchange
from tokentape.model.names import column_text
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.templates.catalog import RETRY_SECONDS, Tokenizers
from tokentape.worker.builder import AT_ONCE, Builder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BATCH = 16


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
            with builder.database.reading() as connection:
                due = leases.due(connection, idle_seconds, _BATCH)
            for key in due:
                # One slot stays free for reads.
                while len(jobs := builder.jobs()) >= AT_ONCE - 1 and not stop.is_set():
                    wait(jobs, _POLL_SECONDS, FIRST_COMPLETED)
                if not stop.is_set():
                    # A slow build goes on beside the next ones.
                    with suppress(TimeoutError):
                        builder.start(key).result(_POLL_SECONDS)
            beat()
            failure = None
        except Exception as error:  # Nobody would start this thread again.
            if str(error) != failure and not stop.is_set():
                is_fault = not isinstance(error, StoreError)
                logger.error("The worker waits: %s", error, exc_info=is_fault)
            due, failure = [], str(error)
        if not due:
            stop.wait(_POLL_SECONDS)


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

    def run(self) -> None:
        while True:
            self.requeue()
            time.sleep(RETRY_SECONDS)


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
    # One that has used up its tries would otherwise get new ones each minute.
    mark_stale(write, trajectories.c.id.in_(waiting), trajectories.c.build_error.is_(None))
