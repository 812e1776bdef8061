"""Bringing one trajectory's stored records up to date."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokentape.capture_store import queries, records
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.records import Built
from tokentape.capture_store.trajectories import find_row
from tokentape.model.exchange import Exchange
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.outlines import Outline

logger = logging.getLogger(__name__)

Tokenize = Callable[[Sequence[Exchange]], list[Outline]]


class Updated(NamedTuple):
    trajectory: TrajectoryInfo
    outlines: list[Outline]
    exchanges: list[Exchange]


class Builder:
    def __init__(self, database: Database, tokenize: Tokenize) -> None:
        self.database = database
        self._tokenize = tokenize

    def build(self, name: str) -> Built | None:
        """Update a trajectory's records, and return them with their tokens."""
        if (updated := self.update(name)) is None:
            return None
        by_id = {exchange.id: exchange for exchange in updated.exchanges}
        return Built(updated.trajectory, [outline.assemble(by_id) for outline in updated.outlines])

    def update(self, name: str) -> Updated | None:
        """Derive and store a trajectory's records. Return None if there is no such trajectory.

        A trajectory that cannot be built gets no records and a `build_error`, and leaves the queue.
        """
        exchanges: list[Exchange] = []
        built: list[Outline] = []
        rows: list[records.RecordRow] = []
        error = None
        source = None
        try:
            with self.database.reading() as connection:
                source = find_row(connection, name)
                if source is None:
                    return None
                info = queries.describe(connection, [source])[0]
                exchanges = queries.list_exchanges(connection, source.id)
            built = self._tokenize(exchanges)
            rows = records.to_rows(built)
        except Exception as fault:
            if source is None or isinstance(fault, StoreError):
                raise
            logger.exception("The records of %r could not be built.", source.id)
            built, error = [], f"{type(fault).__name__}: {fault}"
        with self.database.writing() as write:
            info.revision = records.save_records(write, source, rows, error)
        info.build_error = error
        return Updated(info, built, exchanges)
