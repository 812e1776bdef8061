"""Wall clocks that are set back, or that differ between replicas."""

import time
from contextlib import closing, contextmanager

import pytest

from tests.capture_store.test_cluster import seen_from
from tests.capture_store.test_linking import members, serve
from tests.support.draws import A, draw
from tests.support.stored import delete_trajectory
from tests.support.toy import user
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import restart
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.proxy.grouping.grouper import Grouper

HOUR = 3600 * clock.SECOND
REPLY = {"role": "assistant", "content": "Hi"}


@pytest.fixture
def machine(db_url, monkeypatch):
    """Starts a process on a machine whose wall clock is off. On SQLite, that is one machine."""

    @contextmanager
    def start(error):
        monkeypatch.setattr(clock, "wall", lambda: time.time_ns() // 1000 + error)
        monkeypatch.setattr(clock, "_clock", clock._Clock())
        with closing(Database(db_url)) as database:
            database.check_schema()
            yield database

    return start


def stamped(capture):
    capture.exchange.started_at, capture.exchange.ended_at = clock.now(), clock.now()
    return capture


def test_unnamed_turns_are_linked_and_in_order(machine):
    messages, ids = [user("Go")], []
    for error in (0, -HOUR, HOUR, 0):
        with machine(error) as database:
            capture = stamped(serve(Grouper(), list(messages), REPLY))
            Ingester(database).ingest([capture])
            found = members(database)
        messages += [REPLY, user("On")]
        ids.append(capture.exchange.id)

    assert found == [ids]
    assert ids == sorted(ids)


def test_a_call_after_a_restart_is_not_set_aside(machine):
    with machine(HOUR) as database:
        Ingester(database).ingest([stamped(Capture(draw(*A)))])
        with database.writing() as write:
            restart(write, "t", "again")

    with machine(0) as database:
        Ingester(database).ingest([later := stamped(Capture(draw(*A)))])
        with database.reading() as connection:
            assert [e.id for e in queries.list_exchanges(connection, "t")] == [later.exchange.id]


def test_a_tombstone_stops_the_calls_before_it_and_no_others(machine):
    with machine(2 * HOUR) as database:
        Ingester(database).ingest([earlier := stamped(Capture(draw(*A)))])
    with machine(HOUR) as database, database.writing() as write:
        delete_trajectory(write, "t")

    with machine(0) as database:
        later = stamped(Capture(draw(*A)))
        assert [Ingester(database).ingest([one]) for one in (earlier, later)] == [0, 1]


def test_a_command_waits_for_a_replica_whose_clock_differs(machine, tmp_path, db_url):
    with machine(-HOUR if db_url.startswith("postgres") else HOUR) as database:
        (other := seen_from(tmp_path / "other", database)).report(0, 0)

    with machine(0) as database:
        assert [row.id for row in seen_from(tmp_path, database).live_replicas()] == [other.id]
    other.leave()


def test_a_replica_does_not_seem_silent_when_the_time_leaps(database, tmp_path):
    own, other = (seen_from(tmp_path / name, database) for name in "12")
    for member in (other, own):
        member.report(0, 0)

    clock.follow(*[clock.now() + HOUR] * 2)

    assert other.id in [row.id for row in own.live_replicas()]


def test_a_clock_that_is_ahead_runs_slow_and_never_back(monkeypatch):
    passed = 0
    monkeypatch.setattr(clock, "elapsed", lambda: passed)
    monkeypatch.setattr(clock, "_clock", clock._Clock())
    clock.follow(HOUR, HOUR)

    clock.follow(HOUR - clock.SECOND, HOUR - clock.SECOND)
    leads = []
    for passed in (0, 500 * clock.SECOND, 2000 * clock.SECOND):
        leads.append(clock.now() - (HOUR - clock.SECOND + passed))

    assert leads == [clock.SECOND, clock.SECOND // 2, 0]
