import threading

import pytest
import sqlalchemy as sa

from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.capture_store import controls, pruning, schema
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.membership import Cluster
from tokentape.model import clock
from tokentape.model.trajectory import Filters


def seen_from(folder, database):
    return Cluster(database, Recorder(Journal(folder), database), 60)


def test_silence_counts_only_while_the_database_could_be_reached(database, tmp_path, monkeypatch):
    now = clock.elapsed()
    monkeypatch.setattr(clock, "elapsed", lambda: now)
    own, other = (seen_from(tmp_path / name, database) for name in "12")
    for member in (own, other):
        member.report(0, 0)

    now += 300 * clock.SECOND
    is_awaited = []
    for _ in range(5):
        is_awaited.append(other.id in [row.id for row in own.live_replicas()])
        own.report(0, 0)
        now += 20 * clock.SECOND

    assert is_awaited == [True, True, True, False, False]


def test_a_replica_is_heard_of_while_it_drains_a_backlog(upstream, start_tape, monkeypatch):
    draining, drained = threading.Event(), threading.Event()
    monkeypatch.setattr(Recorder, "sync", lambda _: (draining.set(), drained.wait(120)))
    tape = start_tape(upstream=upstream.url, replica_timeout=0.4)
    tape.post("/api/v1/pause", json={"timeout": 0})
    assert draining.wait(60)
    heard = set()

    def is_heard_often():
        heard.update(replica["seen_at"] for replica in tape.api("/control")["replicas"])
        return len(heard) > 2

    try:
        wait_until(is_heard_often)
    finally:
        drained.set()


@pytest.mark.parametrize("by_pruning", [False, True])
def test_a_trajectorys_pins_go_with_it(upstream, tape_on_each_db, database, by_pruning):
    tape = tape_on_each_db

    def temperature(name):
        tape.chat([user("Go")], f"/t/{name}")
        return upstream.seen[-1].json.get("temperature")

    for name in ("gone", "kept"):
        tape.put(f"/api/v1/trajectories/{name}/pins", json={"temperature": 0.5})
        tape.label(name, run=name)
    if by_pruning:
        pruning.prune(database, clock.now(), Filters(run="gone"))
        wait_until(lambda: temperature("gone") is None)
    else:
        tape.delete("/api/v1/trajectories/gone")

    assert (temperature("gone"), temperature("kept")) == (None, 0.5)

    def names_after_pruning():
        pruning.prune(database, 0, Filters())
        with database.reading() as connection:
            return connection.scalars(sa.select(schema.controls.c.name)).all()

    wait_until(lambda: names_after_pruning() == ["pins/kept"])


def test_an_unset_control_stays_until_every_replica_has_seen_it(database, tmp_path):
    seen_from(tmp_path, database).report(0, 0)
    with database.writing() as write:
        controls.set_controls(write, {"pins/a": None})
        controls.forget_unset_controls(write)

        assert controls.changed_controls(write.connection, 0)[0] == {"pins/a": None}
