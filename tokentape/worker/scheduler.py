"""Deciding what to build. The database is the queue, so any number of workers can share it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from tokentape.capture_store import leases
from tokentape.capture_store.database import StoreError
from tokentape.capture_store.records import Draft
from tokentape.worker.builder import AT_ONCE, Builder

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BATCH = 16


def run(
    builder: Builder,
    idle_seconds: float,
    stop: threading.Event,
    beat: Callable[[], None] = lambda: None,
    index: Callable[[], bool] = lambda: False,
) -> None:
    """Build each trajectory once it is finished or has been idle, until `stop` is set.

    `beat` is called after each round in which the database answered. `index` is called while
    nothing is being built, and says whether it found work.
    """
    failure = None
    started: set[Future[Draft | None]] = set()
    while not stop.is_set():
        try:
            with builder.database.reading() as connection:
                due = leases.due(connection, idle_seconds, _BATCH)
            for key in due:
                # One slot stays free for reads.
                while len(jobs := builder.jobs()) >= AT_ONCE - 1 and not stop.is_set():
                    wait(jobs, _POLL_SECONDS, FIRST_COMPLETED)
                if not stop.is_set():
                    started.add(builder.start(key))
            # A slow build goes on beside the next ones.
            done, started = wait(started, _POLL_SECONDS if due else 0, FIRST_COMPLETED)
            for job in done:
                job.result()
            is_busy = bool(due) or (not builder.jobs() and index())
            beat()
            failure = None
        except Exception as error:  # Nobody would start this thread again.
            if str(error) != failure and not stop.is_set():
                is_fault = not isinstance(error, StoreError)
                logger.error("The worker waits: %s", error, exc_info=is_fault)
            is_busy, failure = False, str(error)
        if not is_busy:
            stop.wait(_POLL_SECONDS)
