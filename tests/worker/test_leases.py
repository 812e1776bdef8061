import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.draws import A, B, draw
from tests.worker.building import builder, change, feed, info, ingest, reader
from tokentape.capture_store import leases
from tokentape.model import clock
from tokentape.tokenization.records import build_outlines
from tokentape.worker.builder import BuildPendingError

HOUR = 3600 * clock.SECOND


def take(database):
    with database.writing() as write:
        return leases.take(write, "t")


def due(database, idle_seconds=0):
    with database.reading() as connection:
        return leases.due(connection, idle_seconds, 10)


def test_a_lease_holds_whatever_the_machines_clock_says(database, monkeypatch):
    ingest(database, draw(*A))
    first, now = take(database), clock.now()

    monkeypatch.setattr(clock, "now", lambda: now + HOUR)
    held = take(database), due(database)
    change(database, leased_until=1)

    assert (first, held, take(database)) == (1, (None, []), 2)


def test_a_lease_from_before_the_databases_clock_was_set_back_is_over(database):
    ingest(database, draw(*A))

    change(database, leased_until=clock.now() + HOUR)

    assert due(database) == ["t"]


def test_readers_of_several_replicas_share_one_build_that_outlasts_its_lease(database, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.6)
    builds = []

    def slow(exchanges):
        builds.append(time.sleep(0.9))
        return build_outlines(exchanges)

    ingest(database, draw(*A))
    replicas = [reader(database, slow) for _ in range(2)]

    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(lambda one: len(one.read("t").records), replicas * 4))

    assert (counts, len(builds)) == ([1] * 8, 1)


def test_a_trajectory_under_which_every_process_dies_leaves_the_queue(database):
    ingest(database, draw(*A))
    for _ in range(leases.TRIES):
        take(database)
        change(database, leased_until=1)

    builder(database).update("t")

    assert "process died" in info(database).build_error
    assert due(database) == []


def test_a_build_that_hangs_keeps_a_feed_waiting_once_and_comes_again(database):
    goes_on = threading.Event()

    def hanging(exchanges):
        if exchanges[0].trajectory_id == "t":
            assert goes_on.wait(60)
        return build_outlines(exchanges)

    ingest(database, draw(*A))
    ingest(database, draw(*A, trajectory_id="u"))
    reader(database).read("u")

    first, position = feed(reader(database, hanging, patience=0.1))
    with pytest.raises(BuildPendingError, match="under way"):
        reader(database, patience=0.1).read("t")
    second, _ = feed(reader(database, patience=300))
    goes_on.set()
    reader(database).read("t")

    assert first == second == [("t", "build_pending"), ("u", 1)]
    assert feed(reader(database), position)[0] == [("t", 1)]


def test_slow_turns_cause_only_a_few_background_builds(database, monkeypatch):
    now, builds = [clock.now()], []
    monkeypatch.setattr(clock, "now", lambda: now[0])

    for turn in range(40):
        ingest(database, draw(*(B if turn else A), started_at=now[0]))
        now[0] += 20 * clock.SECOND
        for key in due(database, 15):
            builds.append(builder(database).update(key))
    waiting = due(database, 15)
    now[0] += 200 * clock.SECOND

    assert (len(builds), waiting, due(database, 15)) == (5, [], ["t"])
