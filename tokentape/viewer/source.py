"""Where the pages get their data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.records import Built
from tokentape.model.exchange import Exchange
from tokentape.viewer.tokens import TokenBytes
from tokentape.worker.reader import RecordReader

_CATCH_UP_SECONDS = 1.5


@dataclass(frozen=True, slots=True)
class PageData:
    database: Database
    records: RecordReader
    sync: Callable[[], None]
    """Brings every call answered so far into the database, or raises StoreError."""
    token_bytes: TokenBytes

    def trajectory(self, name: str) -> tuple[Built, list[Exchange]]:
        built = self.records.read(name)
        if built is None:
            raise HTTPException(404, f"There is no trajectory {name!r}.")
        with self.database.reading() as connection:
            return built, queries.list_exchanges(connection, built.trajectory.id)

    def catch_up(self, behind: Iterable[str]) -> None:
        """Build records for as long as a person will wait. Pages mark the rest as pending."""
        self.records.catch_up(behind, _CATCH_UP_SECONDS)


def source_of(request: Request) -> PageData:
    source: PageData = request.app.state.source
    source.sync()
    return source
