"""Opening the store, for the server and for every command."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from tokentape.app.settings import ServerSettings, StoreSettings
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.owner import claim, owner_of
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.membership import Cluster

logger = logging.getLogger(__name__)

_SERVERS_WAIT_SECONDS = 5.0  # For a lock. A client can try again after a 503, and a command cannot.


def open_database(settings: StoreSettings) -> Database:
    place = settings.db or settings.sqlite_file
    if isinstance(settings, ServerSettings):
        return Database(place, _SERVERS_WAIT_SECONDS)
    return Database(place)


def claim_journal(settings: StoreSettings, database: Database) -> ExitStack:
    """Keep the data folder's journal for this database until the result is closed."""
    return claim(Journal(settings.data_dir / "journal"), _name_of(database, settings))


def open_recorder(settings: ServerSettings, database: Database) -> Recorder:
    """Open a server's journal, or raise StoreError if it is for another database."""
    max_bytes = settings.max_journal_mb << 20
    journal = Journal(settings.data_dir / "journal", max_bytes, syncs=not settings.no_journal_sync)
    return Recorder(journal, database, claim_journal(settings, database))


@contextmanager
def synced_database(settings: StoreSettings, *, create: bool = False) -> Iterator[Database]:
    """Open the database with every call answered so far in it."""
    if not (create or settings.db or settings.sqlite_file.exists()):
        raise StoreError(
            f"There is no Tokentape data in {settings.data_dir}. Pass the --data-dir or --db "
            "that `tokentape serve` uses."
        )
    with closing(open_database(settings)) as database:
        journal = Journal(settings.data_dir / "journal")
        owner = owner_of(journal)
        if owner and owner != _name_of(database, settings):
            # Draining would take its calls away from the database that they are for.
            if journal.paths():
                logger.warning("The calls in %s are for %s, and stay there.", journal.folder, owner)
            journal = Journal(journal.folder / "none")
        Cluster(database, Recorder(journal, database), settings.replica_timeout).sync()
        yield database


def _name_of(database: Database, settings: StoreSettings) -> str:
    """A data folder can be moved, so a file in it is named from there."""
    if database.file is None:
        return database.name
    file, folder = database.file.resolve(), settings.data_dir.resolve()
    return str(file.relative_to(folder) if file.is_relative_to(folder) else file)
