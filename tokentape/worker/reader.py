"""Reading records that are never stale."""

from collections.abc import Callable, Iterator

from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.queries import Order, Position
from tokentape.capture_store.records import Built, load_records
from tokentape.model.trajectory import Filters

Build = Callable[[str], Built | None]

_PAGE = 200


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

    def changes(
        self, filters: Filters, after: Position | None = None
    ) -> Iterator[tuple[Position, Built]]:
        """Yield trajectories in the order of their last change, each with its place in that order.

        One that changes meanwhile is met again later, under its new revision.
        """
        while True:
            with self.database.reading() as connection:
                page = queries.list_trajectories(
                    connection, filters, order=Order.CHANGED, after=after, limit=_PAGE
                )
            for info in page:
                after = (info.revision, info.id)
                built = self.read(info.id)
                if built and (built.trajectory.revision, built.trajectory.id) == after:
                    yield after, built
            if not page:
                return

    def snapshot(self, filters: Filters) -> Iterator[Built]:
        """Yield each trajectory that passes the filters once, oldest first."""
        after = None
        while True:
            with self.database.reading() as connection:
                page = queries.list_trajectories(connection, filters, after=after, limit=_PAGE)
            for info in page:
                after = (info.created_at, info.id)
                built = self.read(info.id)
                if built and built.trajectory.id == info.id:
                    yield built
            if len(page) < _PAGE:
                return
