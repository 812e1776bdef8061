"""Keeping the search index up to date. It takes no lease, since doing it twice does no harm."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import sqlalchemy as sa

from tokentape.capture_store import bulk
from tokentape.capture_store.database import Database
from tokentape.capture_store.schema import trajectories
from tokentape.capture_store.search import IS_UNINDEXED, Entry, save_entries
from tokentape.worker.builder import BuildError
from tokentape.worker.indexing import make_entries

logger = logging.getLogger(__name__)

_BATCH = 128
_LONGEST_PAUSE_SECONDS = 3600.0


class Indexer:
    def __init__(
        self, database: Database, make: Callable[[list[str]], list[Entry]] | None = None
    ) -> None:
        """`make` is `make_entries`, where it is to run in another process."""
        self._database, self._make = database, make or partial(make_entries, database)
        self._turn = threading.Lock()
        self._pauses: dict[str, tuple[float, float]] = {}
        """For each trajectory that failed: how long it is left alone, and until when."""

    def index_built(self) -> bool:
        """Index some whose records are built. So a long rollout is not read after each turn."""
        return self.index_some(~trajectories.c.stale)

    def index_some(self, *where: sa.ColumnElement[bool], patience: float = -1) -> bool:
        """Return False if there was none to index, or another thread took all our `patience`."""
        if not self._turn.acquire(timeout=patience):
            return False
        try:
            paused = [key for key, (_, until) in self._pauses.items() if until > time.monotonic()]
            query = sa.select(trajectories.c.id).where(IS_UNINDEXED, *where)
            query = query.order_by(trajectories.c.updated_at).limit(_BATCH + len(paused))
            with self._database.reading() as connection:
                keys = [key for key in connection.scalars(query) if key not in paused]
            # One that has failed before goes alone, since it may well fail again.
            if keys := [key for key in keys if key in self._pauses][:1] or keys:
                self._index(keys)
            return bool(keys)
        finally:
            self._turn.release()

    def _index(self, keys: Sequence[str]) -> None:
        try:
            entries = self._make(list(keys))
        except BuildError as error:
            for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]) if keys[1:] else ():
                self._index(half)
            if not keys[1:]:
                self._pause(keys[0], error)
            return
        with self._database.writing(before_locking=bulk.use_indexes) as write:
            save_entries(write, entries)
        for entry in entries:
            self._pauses.pop(entry.trajectory_id, None)

    def _pause(self, key: str, error: BuildError) -> None:
        seconds = min(self._pauses.get(key, (0.5, 0))[0] * 4, _LONGEST_PAUSE_SECONDS)
        self._pauses[key] = seconds, time.monotonic() + seconds
        logger.error("%r could not be indexed for search: %s", key, error)
