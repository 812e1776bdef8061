import asyncio

import pytest

from tests.support.disk import Disk
from tests.support.draws import A, draw
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.model.capture import Capture

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def store(tmp_path):
    database = Database(tmp_path / "db")
    yield database
    database.close()


@pytest.fixture
def recorder(store, tmp_path):
    recorder = Recorder(Journal(tmp_path / "journal"), store)
    recorder.journal.create_folder()
    yield recorder
    recorder.stop()


def call(recorder):
    recorder.record(capture := Capture(draw(*A)))
    return asyncio.ensure_future(recorder.synced(capture))


def has_gap(recorder, store):
    recorder.sync()
    with store.reading() as connection:
        return queries.get_trajectory(connection, "t").has_gap


async def test_those_who_wait_together_share_one_sync(recorder, disk):
    assert await call(recorder)
    assert disk.synced == ["file", "folder"]

    assert all(await asyncio.gather(*(call(recorder) for _ in range(50))))
    assert disk.synced == ["file", "folder", "file"]


async def test_a_call_that_comes_during_a_sync_waits_for_the_next(recorder, disk):
    disk.free.clear()
    first = call(recorder)
    await asyncio.to_thread(disk.reached.wait)
    second = call(recorder)
    await asyncio.sleep(0.01)
    assert not first.done()

    disk.free.set()

    assert await asyncio.gather(first, second) == [True, True]
    assert disk.synced == ["file", "folder", "file"]


async def test_a_failed_sync_is_a_gap_even_if_its_waiter_has_gone(recorder, store, disk):
    disk.free.clear()
    disk.fails = True
    gone, waiting = call(recorder), call(recorder)
    await asyncio.to_thread(disk.reached.wait)
    gone.cancel()
    disk.free.set()

    assert not await waiting
    disk.fails = False
    assert await call(recorder)
    assert recorder.lost_calls == 2
    assert has_gap(recorder, store)


async def test_a_sync_that_failed_before_the_call_waited_still_counts(recorder, store, disk):
    recorder.record(capture := Capture(draw(*A)))
    disk.fails = True
    recorder.journal.seal()
    disk.fails = False

    assert not await recorder.synced(capture)
    assert has_gap(recorder, store)


async def test_syncing_can_be_turned_off(store, tmp_path, disk):
    recorder = Recorder(Journal(tmp_path / "journal", syncs=False), store)

    assert await call(recorder)
    recorder.stop()

    assert disk.synced == []
