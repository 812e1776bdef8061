"""What the pages are made from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tokentape.capture_store.database import Database
from tokentape.capture_store.naming import AmbiguousNameError, find_named, namesakes
from tokentape.capture_store.records import Built, stale_ids
from tokentape.cluster.controls import Controls
from tokentape.model.trajectory import Filters
from tokentape.viewer.query import Query
from tokentape.viewer.tokens import TokenBytes
from tokentape.worker.reader import RecordReader

_CATCH_UP_SECONDS = 1.5
_MOST_CAUGHT_UP = 1000


@dataclass(frozen=True, slots=True)
class PageData:
    database: Database
    records: RecordReader
    sync: Callable[[], None]
    """Brings every call answered so far into the database, or raises StoreError."""
    token_bytes: TokenBytes
    controls: Controls
    has_api_key: bool

    def trajectory(self, name: str, run: str | None) -> Built:
        """Without a run, an id means its own trajectory, since that is how pages link to one."""
        with self.database.reading() as connection:
            own = (row for row in namesakes(connection, name) if run is None and not row.name)
            try:
                row = next(own, None) or find_named(connection, name, run)
            except AmbiguousNameError as error:
                raise HTTPException(409, f"{error}. Add ?run= to the address.") from None
        built = self.records.read(row.id) if row else None
        if built is None:
            raise HTTPException(404, f"There is no trajectory {name!r}.")
        return built

    def catch_up(self, behind: Iterable[str]) -> None:
        """Build records for as long as a person will wait. Pages mark the rest as pending."""
        self.records.catch_up(behind, _CATCH_UP_SECONDS)

    def catch_up_on(self, filters: Filters) -> None:
        with self.database.reading() as connection:
            behind = stale_ids(connection, filters, limit=_MOST_CAUGHT_UP)
        self.catch_up(behind)

    def prepare(self, query: Query) -> None:
        query.pending = self.records.prepare(query.filters, _CATCH_UP_SECONDS, query.sort).pending


def source_of(request: Request) -> PageData:
    source: PageData = request.app.state.source
    source.sync()
    return source
