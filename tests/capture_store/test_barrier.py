"""Reads and controls on two replicas that share nothing but PostgreSQL."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import psycopg
import pytest

from tests.support.servers import run, wait_until
from tests.support.toy import user
from tokentape.capture_store.controls import EVERYONE, set_controls
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest import recorder
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.locks import Mode
from tokentape.capture_store.tallies import note_lacking
from tokentape.cluster import membership, replica
from tokentape.cluster.membership import Cluster
from tokentape.cluster.rounds import Rounds


@pytest.fixture
def url(postgres, migrated_template):
    return postgres.new_database(migrated_template)


@pytest.fixture
def pooled(postgres, url):
    with postgres.pooled(url) as address:
        yield address


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def start(upstream, start_tape, tmp_path, monkeypatch):
    """Starts a replica for each address. None of them drains its journal unless it is asked to."""
    monkeypatch.setattr(recorder, "_BATCH_SECONDS", 600)
    return lambda *urls: [
        start_tape(upstream=upstream.url, db=db, data_dir=tmp_path / str(number))
        for number, db in enumerate(urls)
    ]


@pytest.fixture
def listening(start, url, sql, monkeypatch):
    """Two replicas that never poll, so that only notifications can reach them."""
    monkeypatch.setattr(replica, "_MAX_HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(membership.Cluster, "poll_seconds", 600)
    monkeypatch.setattr(membership, "_ANSWER_SECONDS", 60)
    tapes = start(url, url)
    wait_until(lambda: len(listeners(sql)) == 2)
    return tapes


def listeners(sql):
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle'"
    return {pid for (pid,) in sql.execute(f"{query} AND query LIKE 'LISTEN%'")}


def test_a_read_sees_the_other_replicas_call_and_then_writes_nothing(listening, sql):
    one, two = listening
    two.chat([user("Go")], "/t/a")
    assert [found["id"] for found in one.trajectories()] == ["a"]
    state = (
        "SELECT value, (SELECT count(*) FROM controls), (SELECT max(acknowledged) FROM replicas)"
    )

    for tape in [one, two] * 3:
        tape.trajectories()

    assert sql.execute(f"{state} FROM revision_counter").fetchone() == (1, 0, 0)


def test_a_control_reaches_the_other_replica_also_after_its_connection_is_cut(
    listening, sql, upstream
):
    one, two = listening
    for temperature in (0.5, 0.25):
        one.put("/api/v1/pins", json={"temperature": temperature}).raise_for_status()
        two.chat([user("Go")])

        assert upstream.seen[-1].json["temperature"] == temperature
        for pid in listeners(sql):
            sql.execute("SELECT pg_terminate_backend(%s)", [pid])


def test_only_a_control_wakes_the_replicas(url, sql):
    sql.execute(f"LISTEN {EVERYONE}")
    with closing(Database(url)) as database:
        with database.writing() as write:
            note_lacking(write, [], is_all=True)
        with database.writing() as write:
            set_controls(write, {"a": 1})
    sql.execute(f"NOTIFY {EVERYONE}, 'end'")

    heard = [notice.payload for notice in sql.notifies(timeout=60, stop_after=2)]
    assert heard == ["controls", "end"]


def test_resuming_does_not_wait_for_a_drain(start, url, monkeypatch):
    one, two = start(url, url)
    two.chat([user("Go")], "/t/a")
    draining, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(membership, "_ANSWER_SECONDS", 60)
    monkeypatch.setattr(
        recorder.Ingester, "ingest", lambda *_: (draining.set(), may_end.wait(120))[1]
    )
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:
        stack.callback(may_end.set)
        threads.submit(two.trajectories)
        assert draining.wait(60)

        assert one.post("/api/v1/resume", json={"weight_version": "2"}).status_code == 200


def test_agents_that_alternate_between_replicas_continue_their_responses(listening):
    def converse(number):
        previous = None
        for turn in range(2):
            body = {"model": "policy", "input": "Go", "previous_response_id": previous}
            response = listening[(number + turn) % 2].post("/v1/responses", json=body)
            previous = response.raise_for_status().json()["id"]

    # More on each replica than its event loop has threads.
    with ThreadPoolExecutor(72) as threads:
        list(threads.map(converse, range(72)))

    assert [found["exchange_count"] for found in listening[0].trajectories()] == [2] * 72


@pytest.mark.parametrize("is_mixed", [False, True])
def test_reads_and_pauses_work_behind_pgbouncer(pooled, start, url, sql, monkeypatch, is_mixed):
    monkeypatch.setattr(membership, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(membership, "_POLL_SECONDS_ALONE", 0.1)
    one, two = start(url if is_mixed else pooled, pooled)
    for number, (writer, reader) in enumerate([(one, two), (two, one)], 1):
        writer.chat([user("Go")])

        assert len(reader.trajectories()) == number
    assert one.post("/api/v1/pause").json()["paused"]
    assert len(listeners(sql)) == is_mixed


def test_a_lock_behind_pgbouncer_ends_with_its_holder_and_holds_up_no_vacuum(pooled, sql, tmp_path):
    held = "SELECT backend_xmin FROM pg_locks JOIN pg_stat_activity USING (pid) "
    held += "WHERE locktype = 'advisory' AND datname = current_database()"
    with closing(Database(pooled)) as database:
        with database.reading(), database.reading():
            pass  # The pooler has several connections to lend from here on.
        for _ in range(3):
            with database.lock("a", Mode.TRY_EXCLUSIVE) as first:
                with database.lock("a", Mode.TRY_EXCLUSIVE) as second:
                    assert (first, second) == (True, False)
                assert sql.execute(held).fetchall() == [(None,)]

    run("prune", "--older-than=1d", f"--db={pooled}", f"--data-dir={tmp_path}").check_returncode()
    assert sql.execute(held).fetchall() == []


def test_those_who_ask_during_a_round_share_the_next_one():
    begun, may_end = threading.Semaphore(0), threading.Semaphore(0)
    rounds = Rounds(lambda: (begun.release(), may_end.acquire()), "test")
    first = rounds.join()
    assert begun.acquire(timeout=60)

    (second,) = {rounds.join() for _ in range(10)}
    may_end.release()
    first.result(60)

    assert begun.acquire(timeout=60)
    assert not second.done()
    may_end.release()
    second.result(60)


def test_a_replica_with_no_descriptor_left_does_not_take_itself_for_dead(tmp_path, monkeypatch):
    with closing(Database(tmp_path / "db")) as database:
        cluster = Cluster(database, Recorder(Journal(tmp_path / "journal"), database), 60)
        cluster.report(0, 1)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", mock.Mock(side_effect=OSError(errno.EMFILE, "Too many")))
            cluster.report(0, 1)
            assert [row.in_flight for row in cluster.live_replicas()] == [1]
        cluster.leave()
