"""Deciding what to build. The database is the queue, so any number of workers can share it."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from tokentape.capture_store import records
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.model import clock
from tokentape.model.exchange import Exchange
from tokentape.tokenization.templates.catalog import RETRY_SECONDS, Tokenizers
from tokentape.worker.builder import Builder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BATCH = 16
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
        if not records.due(connection, idle_since, limit=1):
            return []
    with builder.database.writing() as write:
        return records.lease(write, idle_since, clock.now() + _LEASE, _BATCH)


class Requeuer:
    def __init__(self, database: Database, tokenizers: Tokenizers) -> None:
        self._database = database
        self._tokenizers = tokenizers
        # Calls without ids that still have no record once their tokenizer is found never will.
        self._done: set[tuple[str | None, str | None]] = set()

    def requeue(self) -> None:
        with suppress(StoreError):  # Whoever builds or reads next reports it.
            with self._database.reading() as connection:
                waiting = records.waiting_calls(connection)
            # A process without the tokenizer may build more unattributed records at any time.
            self._done -= {_key(call) for call in waiting if _has_ids(call)}
            for key in {_key(call) for call in waiting} - self._done:
                if self._tokenizers.has(*key):
                    with self._database.writing() as write:
                        records.requeue(write, key[0])
                    self._done.add(key)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RETRY_SECONDS):
            self.requeue()


def _key(call: Exchange) -> tuple[str | None, str | None]:
    return call.model, call.base_model


def _has_ids(call: Exchange) -> bool:
    return call.evidence_problem is None or call.evidence_problem.spares_ids
