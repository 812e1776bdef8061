import pytest

from tests.support.draws import A, draw
from tests.support.postgres import Postgres
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database, StoreUnavailableError
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.model.capture import Capture


def info(database):
    with database.reading() as connection:
        return queries.get_trajectory(connection, "t")


def test_a_drained_journal_is_empty(database, tmp_path):
    recorder = Recorder(Journal(tmp_path / "journal"), database)
    recorder.record(Capture(draw(*A)))

    recorder.sync()

    assert info(database).exchange_count == 1
    assert recorder.journal.paths() == []


def test_another_process_sees_calls_that_are_still_in_a_live_journal(database, tmp_path):
    serving, reading = (Recorder(Journal(tmp_path / "journal"), database) for _ in range(2))
    serving.record(Capture(draw(*A)))

    reading.sync()
    seen = info(database).exchange_count
    serving.record(Capture(draw(*A)))
    serving.sync()

    assert (seen, info(database).exchange_count) == (1, 2)


def test_a_bad_entry_is_set_aside_and_its_neighbours_are_stored(database, tmp_path):
    recorder = Recorder(Journal(tmp_path / "journal"), database)
    recorder.record(Capture(draw(*A)))
    recorder.journal.append(b"not an entry")
    recorder.record(Capture(draw(*A)))

    recorder.sync()

    assert info(database).exchange_count == 2
    (kept,) = (tmp_path / "journal" / "rejected").iterdir()
    assert kept.read_bytes().endswith(b"not an entry")


def test_an_unwritable_journal_marks_a_gap(database, tmp_path):
    (tmp_path / "journal").write_text("a file where the folder should be")
    recorder = Recorder(Journal(tmp_path / "journal"), database)

    recorder.record(Capture(draw(*A)))
    recorder.sync()

    assert info(database).has_gap
    assert recorder.journal_error


def test_calls_wait_in_the_journal_while_the_database_is_away(tmp_path):
    with Postgres() as server:
        database = Database(server.new_database())
        recorder = Recorder(Journal(tmp_path), database)
        server.stop()
        recorder.record(Capture(draw(*A)))
        with pytest.raises(StoreUnavailableError):
            recorder.sync()

        server.start()
        recorder.sync()

        assert info(database).exchange_count == 1
        database.close()
