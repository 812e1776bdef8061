"""A shared PostgreSQL that is there, but not as it should be."""

from contextlib import closing

import psycopg
import pytest

from tests.support.draws import A, draw
from tokentape.capture_store import database as module
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database, StoreUnavailableError
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.trajectories import set_labels
from tokentape.model.capture import Capture


@pytest.mark.parametrize(
    ("fault", "repair"),
    [
        (
            "ALTER DATABASE {} SET default_transaction_read_only = on",
            "ALTER DATABASE {} RESET ALL",
        ),
        ("ALTER TABLE exchanges RENAME TO away", "ALTER TABLE away RENAME TO exchanges"),
    ],
)
def test_calls_wait_while_the_database_refuses_every_write(postgres, tmp_path, fault, repair):
    url = postgres.new_database()
    with closing(Database(url)) as database, psycopg.connect(url, autocommit=True) as admin:

        def apply(statement):
            admin.execute(statement.format(admin.info.dbname))
            database.close()  # Settings are read on connecting.

        database.check_schema()
        recorder = Recorder(Journal(tmp_path), database)
        recorder.record(Capture(draw(*A)))
        apply(fault)
        with pytest.raises(StoreUnavailableError):
            recorder.sync()

        apply(repair)
        recorder.sync()

        with database.reading() as connection:
            info = queries.get_trajectory(connection, "t")
    assert (info.exchange_count, info.has_gap) == (1, False)


def test_a_writer_that_freezes_loses_the_lock_and_its_transaction(postgres, monkeypatch):
    monkeypatch.setattr(module, "_SILENCE_SECONDS", 1)
    with closing(Database(postgres.new_database())) as database:
        with pytest.raises(StoreUnavailableError), database.writing() as frozen:
            with database.writing() as other:
                set_labels(other, "other", {})
            set_labels(frozen, "frozen", {})

        with database.reading() as connection:
            assert queries.get_trajectory(connection, "other")
