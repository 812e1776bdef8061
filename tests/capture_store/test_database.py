"""A shared PostgreSQL that is there, but not as it should be."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from tests.support.draws import A, draw
from tests.support.toy import user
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


def test_writers_do_not_each_wait_out_a_lock_that_another_has_waited_for(db_url):
    with closing(Database(db_url)) as holder, closing(Database(db_url, 0.5)) as database:

        def allowed_ms(connection):
            if database.is_sqlite:
                return connection.exec_driver_sql("PRAGMA busy_timeout").scalar()
            return int(connection.exec_driver_sql("SHOW lock_timeout").scalar().removesuffix("ms"))

        database.check_schema()
        with holder.writing(), pytest.raises(StoreUnavailableError, match="lock"):
            database.writing().__enter__()
        database._locked_out_until += 600  # However slow this machine is.
        waits = []
        for _ in range(2):
            with database.writing() as write:
                waits.append(allowed_ms(write.connection))

    assert waits == [250, 500]


def test_a_read_gives_up_on_a_locked_table(postgres, migrated_template):
    url = postgres.new_database(migrated_template)
    with closing(Database(url, 0.05)) as database, psycopg.connect(url) as admin:
        database.check_schema()
        admin.execute("LOCK TABLE trajectories")

        with pytest.raises(StoreUnavailableError, match="lock"), database.reading() as connection:
            queries.get_trajectory(connection, "t")


def test_a_locked_store_gives_503s_while_calls_and_metrics_go_on(
    db_url, upstream, start_tape, monkeypatch
):
    monkeypatch.setattr("tokentape.app.store._SERVERS_WAIT_SECONDS", 0.2)
    tape = start_tape(upstream=upstream.url, db=db_url)

    with closing(Database(db_url)) as holder, holder.writing(), ThreadPoolExecutor(45) as threads:
        tape.chat([user("Go")], "/t/a").raise_for_status()
        reads = list(threads.map(tape.get, ["/api/v1/trajectories"] * 45))

        assert {(read.status_code, "lock" in read.text) for read in reads} == {(503, True)}
        assert tape.get("/metrics").status_code == 200

    assert [found["id"] for found in tape.trajectories()] == ["a"]
