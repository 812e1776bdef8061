import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.api import admission
from tokentape.app import building, metrics
from tokentape.capture_store import queries
from tokentape.capture_store.tallies import RecordCounter
from tokentape.cluster.membership import Cluster
from tokentape.worker.builder import Builder

MORE_THAN_THREADS = 45


@pytest.fixture
def hold(monkeypatch):
    """Makes a function wait until the test lets go. Gives the list of those that entered it."""
    go = threading.Event()

    def hold(owner, name):
        entered, real = [], getattr(owner, name)

        def held(*arguments, **options):
            entered.append(name)
            assert go.wait(60)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, held)
        return entered

    hold.release = go.set
    yield hold
    go.set()


def test_controls_rewards_and_metrics_answer_while_reads_are_stuck(tape, hold):
    entered = hold(queries, "list_trajectories")

    with ThreadPoolExecutor(MORE_THAN_THREADS) as pool:
        reads = [pool.submit(tape.trajectories) for _ in range(MORE_THAN_THREADS)]
        wait_until(lambda: len(entered) >= admission.WORKING)
        answers = [tape.post("/api/v1/pause"), tape.post("/api/v1/resume")]
        answers += [tape.patch("/api/v1/trajectories/a", json={"reward": 1})]
        answers += map(tape.get, ("/healthz", "/readyz", "/metrics", "/api/v1/control"))
        at_work = len(entered)
        hold.release()

    assert [answer.status_code for answer in answers] == [200] * 7
    assert at_work == admission.WORKING
    assert [len(read.result()) for read in reads] == [1] * MORE_THAN_THREADS


def test_reads_that_wait_for_a_build_share_it_and_hold_up_no_other_read(tape, hold, monkeypatch):
    count, waiters, real = 2 * admission.WORKING, [], Builder.update
    monkeypatch.setattr(Builder, "update", lambda *given: waiters.append(1) or real(*given))
    builds = hold(building, "build_outlines")
    tape.chat([user("Go")], "/t/a")

    with ThreadPoolExecutor(count) as pool:
        reads = [pool.submit(tape.records, "a") for _ in range(count)]
        wait_until(lambda: len(waiters) == count and builds)
        (listed,) = tape.trajectories()
        hold.release()

    assert listed["record_count"] is None
    assert ([len(read.result()) for read in reads], len(builds)) == ([1] * count, 1)


def test_metrics_answer_while_the_database_does_not(tape, hold, monkeypatch):
    monkeypatch.setattr(metrics, "_STORE_SECONDS", 0.05)
    entered = hold(RecordCounter, "read")

    texts = [tape.get("/metrics").text for _ in range(3)]
    wait_until(lambda: entered)
    queries_made = len(entered)
    hold.release()

    assert all("tokentape_database_up 0" in t and "journal_writable 1" in t for t in texts)
    assert queries_made == 1
    wait_until(lambda: "tokentape_database_up 1" in tape.get("/metrics").text)


def raw(tape, head, body=""):
    sent = socket.create_connection((tape.base_url.host, tape.base_url.port), timeout=90)
    sent.sendall(f"{head} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 12\r\n\r\n{body}".encode())
    return sent


def test_rewards_that_wait_for_the_barrier_hold_up_no_resume_and_all_succeed(tape, monkeypatch):
    release, joined, join = threading.Event(), [], Cluster.synced

    async def held(self):
        joined.append(True)
        await asyncio.wrap_future(opened)
        await join(self)

    monkeypatch.setattr(Cluster, "synced", held)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        opened = pool.submit(release.wait, 90)
        stack.callback(release.set)
        sent = [
            stack.enter_context(raw(tape, f"PATCH /api/v1/trajectories/{n}", '{"reward":1}'))
            for n in range(100)
        ]
        wait_until(lambda: len(joined) == len(sent))
        assert tape.post("/api/v1/resume").status_code == 200
        release.set()
        assert {one.recv(12) for one in sent} == {b"HTTP/1.1 200"}


def test_an_upload_that_stalls_gives_its_turn_up(tape, monkeypatch):
    monkeypatch.setattr("tokentape.api.parameters._SILENCE_SECONDS", 0.1)
    with raw(tape, "POST /api/v1/import") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"
