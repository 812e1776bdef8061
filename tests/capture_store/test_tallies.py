from contextlib import contextmanager

import sqlalchemy as sa

from tests.support.draws import A, B, draw
from tests.support.stored import delete_trajectory
from tests.worker.building import info, ingest, reader
from tokentape.capture_store.controls import changed_controls
from tokentape.capture_store.schema import controls
from tokentape.capture_store.tallies import RecordCounter
from tokentape.capture_store.trajectories import restart
from tokentape.worker.requeuer import Requeuer


@contextmanager
def statements():
    seen = []

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


def build(database, name, *calls):
    ingest(database, *(draw(*call, trajectory_id=name) for call in calls))
    reader(database).read(name)


def forget_notes(database):
    """As in a store of the first release."""
    with database.writing() as write:
        write.connection.execute(controls.delete())


def test_the_count_of_records_follows_every_change_without_reading_them(database):
    split = ([*B[0][:-2], 12, 3], [23, 2])
    for name in "abc":
        build(database, name, A, B, split)
    forget_notes(database)
    with database.reading() as connection:
        first = (counter := RecordCounter()).read(connection)

    build(database, "a", ([5, 3], [2]))
    build(database, "d", A)
    with database.writing() as write:
        delete_trajectory(write, "b")
        restart(write, "c", "again")

    with database.reading() as connection:
        with statements() as seen:
            followed = counter.read(connection)
        assert followed == RecordCounter().read(connection)
        assert changed_controls(connection, 0)[0] == {}
    assert (first.total(), followed.total()) == (6, 4)
    assert [statement for statement in seen if "FROM controls" not in statement] == []


class Shelf:
    is_filled = False

    def has(self, *_):
        return self.is_filled


def test_the_requeuer_looks_through_an_old_store_once_and_then_reads_only_its_notes(database):
    build(database, "old", A)
    forget_notes(database)
    Requeuer(database, shelf := Shelf()).requeue()
    ingest(database, draw(*A, trajectory_id="new", model="other"))
    reader(database).read("new")

    with statements() as seen:
        Requeuer(database, shelf).requeue()
    shelf.is_filled = True
    Requeuer(database, shelf).requeue()

    assert [s for s in seen if "FROM records" in s or "FROM exchanges" in s] == []
    assert [info(database, name).record_count for name in ("old", "new")] == [None, None]
