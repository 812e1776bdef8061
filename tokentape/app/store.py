"""Opening the store, for the server and for every command."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tokentape.app.settings.store import StoreSettings
from tokentape.capture_store.cluster import Cluster
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.journal import Journal
from tokentape.capture_store.recorder import Recorder


def open_database(settings: StoreSettings) -> Database:
    return Database(settings.db or settings.sqlite_file)


def open_recorder(
    settings: StoreSettings, database: Database, max_bytes: int | None = None
) -> Recorder:
    return Recorder(Journal(settings.data_dir / "journal", max_bytes), database)


def sync_all(recorder: Recorder, cluster: Cluster) -> None:
    """Bring every call that any replica has answered into SQL, or raise StoreError."""
    recorder.sync()
    cluster.sync_others()


@contextmanager
def synced_database(settings: StoreSettings, *, create: bool = False) -> Iterator[Database]:
    """Open the database with every call answered so far in it."""
    if not (create or settings.db or settings.sqlite_file.exists()):
        raise StoreError(
            f"There is no Tokentape data in {settings.data_dir}. Pass the --data-dir or --db "
            "that `tokentape serve` uses."
        )
    with closing(open_database(settings)) as database:
        recorder = open_recorder(settings, database)
        sync_all(recorder, Cluster(database, recorder.journal, settings.replica_timeout))
        yield database
