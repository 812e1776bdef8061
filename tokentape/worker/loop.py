"""The worker's loop. The database is its queue, so any number of workers can share it."""

import logging
import threading
from collections.abc import Callable

from tokentape.capture_store import records
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.model import clock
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
