"""Entries hold only what is new, and a call that is lost all the same leaves a gap."""

import errno
import os
import random
import resource
import threading
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support.draws import draw
from tests.support.stored import delete_trajectory
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest import drain, entries, ingester, journal
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.model import clock
from tokentape.model.capture import Capture, Links, Lookup
from tokentape.model.exchange import GroupedBy
from tokentape.model.trajectory import Filters


class Rollout:
    """A conversation that grows by 100 tokens a turn, with its tools after its messages."""

    def __init__(self, name, tokens=5000):
        self.name, self.rng, self.calls = name, random.Random(name), []
        self.ids, self.messages = [], []
        self._add(tokens)

    def turn(self, **fields):
        self._add(100)
        request = {"messages": self.messages, "tools": ["look"] * 500}
        experts = np.repeat(np.array(self.ids, np.int16), 2).reshape(-1, 2, 1)
        now = clock.now()
        fields = {"trajectory_id": self.name, "grouped_by": GroupedBy.URL} | fields
        fields |= {"started_at": now, "ended_at": now, "generation": {"routed_experts": experts}}
        self.calls.append(draw(self.ids, [2], request=request, **fields))
        return Capture(self.calls[-1])

    def unnamed_turn(self):
        """As a replica sees it that did not serve the turn before."""
        number, key = len(self.calls), hash(self.name) >> 8
        capture = self.turn(trajectory_id=f"{self.name}-{number}", grouped_by=GroupedBy.NEW)
        capture.links = Links([Lookup(key + number, True, False)][:number], [key + number + 1])
        return capture

    def _add(self, tokens):
        self.ids += (np.frombuffer(self.rng.randbytes(2 * tokens), "<u2") // 2).tolist()
        self.messages.append({"role": "user", "content": self.rng.randbytes(2 * tokens).hex()})


def contents(exchange):
    (generation,) = exchange.generations
    arrays = generation.prompt_token_ids, generation.routed_experts
    return exchange.id, exchange.request_body.raw, *(array.tobytes() for array in arrays)


def stored(database, name):
    with database.reading() as connection:
        return list(map(contents, queries.list_exchanges(connection, name)))


def summary(database):
    with database.reading() as connection:
        found = queries.list_trajectories(connection, Filters())
    return {info.id: (info.exchange_count, info.has_gap) for info in found}


@pytest.fixture
def store(tmp_path):
    with closing(Database(tmp_path / "db")) as database:
        database.check_schema()
        yield database


@pytest.fixture
def process(tmp_path):
    """Gives recorders that share a folder and nothing else."""
    made = []

    def make(database, max_bytes=None):
        made.append(Recorder(Journal(tmp_path / "journal", max_bytes), database))
        return made[-1]

    yield make
    for recorder in made:
        recorder.stop()


def kill(recorder):
    recorder.journal.close()
    recorder._gaps.close()


def written(recorder, capture):
    before = recorder.journal.backlog_bytes
    assert recorder.record(capture)
    return recorder.journal.backlog_bytes - before


def delete(database, name):
    with database.writing() as write:
        assert delete_trajectory(write, name)


def test_a_late_turn_costs_what_is_new_though_its_base_has_left_the_journal(database, process):
    rollout, writer = Rollout("a", 100_000), process(database)
    sizes = []
    for _ in range(3):
        sizes.append(written(writer, rollout.turn()))
        writer.journal.seal()
        process(database).sync()  # It has nothing in memory.
        assert writer.journal.paths() == []

    assert sizes[0] > 1_200_000
    assert max(sizes[1:]) < 6000
    assert stored(database, "a") == list(map(contents, rollout.calls))


def test_sub_agents_in_one_trajectory_each_have_their_parent_as_the_base(store, process):
    writer, agents = process(store), [Rollout("a"), Rollout("b")]
    for agent in agents:
        writer.record(agent.turn(trajectory_id="t"))

    for agent in agents:
        turn = agent.turn(trajectory_id="t", parent_id=agent.calls[-1].id)
        assert written(writer, turn) < 6000


def test_a_backlog_drains_in_bounded_memory_and_by_any_clock(store, process, monkeypatch):
    monkeypatch.setattr(drain, "_BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(journal, "_SEGMENT_BYTES", 300_000)
    writer, rollouts = process(store), [Rollout(name, 20_000) for name in "ab"]
    with monkeypatch.context() as backwards:
        times = iter(range(10**18, 0, -(10**9)))
        for _ in range(60):
            for rollout in rollouts:
                turn = rollout.turn()
                backwards.setattr("time.time_ns", lambda: next(times))
                writer.record(turn)
                backwards.undo()
    assert len(writer.journal.paths()) > 2
    kill(writer)

    tracemalloc.start()
    process(store).sync()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8 << 20  # The calls are 33 MB.
    for rollout in rollouts:
        assert stored(store, rollout.name) == list(map(contents, rollout.calls))


def test_a_segment_waits_while_another_process_drains_the_one_before(store, process):
    rollout, writer, other = Rollout("a"), process(store), process(store)
    for _ in range(2):
        writer.record(rollout.turn())
        writer.journal.seal()
    kill(writer)

    with journal.open_segment(writer.journal.paths()[0], even_if_in_use=False):
        other.stop()
    assert summary(store) == {}

    process(store).sync()
    assert summary(store) == {"a": (2, False)}


def test_a_call_outlives_the_deletion_of_its_base(database, process):
    rollout, writer = Rollout("a"), process(database)
    writer.record(rollout.turn())
    process(database).sync()
    delete(database, "a")
    writer.sync()
    writer.record(rollout.turn())
    writer.journal.seal()

    its_own_drain = threading.Timer(0.15, writer.sync)
    its_own_drain.start()
    process(database).sync()

    assert stored(database, "a") == [contents(rollout.calls[1])]
    assert summary(database) == {"a": (1, False)}
    its_own_drain.join()


def test_with_its_base_deleted_and_its_writer_dead_a_call_is_a_gap(store, process):
    rollout, writer = Rollout("a"), process(store)
    writer.record(rollout.turn())
    writer.sync()
    delete(store, "a")
    writer.record(rollout.turn())
    kill(writer)

    process(store).sync()

    assert summary(store) == {"a": (0, True)}


def test_after_a_loss_the_next_turn_is_written_whole(store, process, monkeypatch):
    monkeypatch.setattr(entries, "_WHOLE_BYTES", 1)
    rollout, writer = Rollout("a"), process(store)
    writer.record(rollout.turn())
    writer.journal.seal()
    os.truncate(writer.journal.paths()[0], 100)
    writer.record(rollout.turn())
    writer.sync()

    writer.record(rollout.turn())
    writer.sync()

    assert stored(store, "a") == [contents(rollout.calls[2])]
    assert (summary(store), writer.lost_calls) == ({"a": (1, True)}, 2)


def flip_a_bit(data, start, end):
    data[(start + end) // 2] ^= 1


def flip_its_length(data, start, _):
    data[start + 5] ^= 1


def zero_it(data, start, end):
    data[start:end] = bytes(end - start)


@pytest.mark.parametrize("damage", [flip_a_bit, flip_its_length, zero_it])
def test_a_damaged_entry_and_all_that_rests_on_it_are_marked(store, process, damage):
    writer, hurt, spared = process(store), Rollout("hurt"), Rollout("spared")
    start = written(writer, hurt.turn())
    end = start + written(writer, hurt.turn())
    (path,) = writer.journal.paths()
    for _ in range(2):
        writer.record(spared.turn())
        writer.journal.seal()
    writer.record(hurt.turn(trajectory_id="fork", parent_id=hurt.calls[-1].id))
    kill(writer)
    damage(data := bytearray(path.read_bytes()), start, end)
    path.write_bytes(data)

    (reader := process(store)).sync()

    assert summary(store) == {"hurt": (1, True), "fork": (0, True), "spared": (2, False)}
    assert reader.lost_calls == 2
    assert len(list(path.parent.glob("rejected/*"))) == 2


def test_damage_to_a_call_that_is_already_stored_is_no_gap(store, process):
    writer = process(store)
    writer.record(Rollout("a").turn())
    process(store).sync()
    kill(writer)
    os.truncate(writer.journal.paths()[0], 100)

    process(store).sync()

    assert summary(store) == {"a": (1, False)}


@pytest.mark.parametrize("lost", [0, 1, 2])
@pytest.mark.parametrize("gap_comes_first", [False, True])
def test_an_unnamed_rollout_gets_the_gap_from_another_replica(
    database, process, tmp_path, lost, gap_comes_first
):
    good, full = process(database), Recorder(Journal(tmp_path / "other", 1), database)
    rollout, bystander = Rollout("a", 10), Rollout("b", 10)
    for number in range(3):
        (full if number == lost else good).record(rollout.unnamed_turn())
        good.record(bystander.unnamed_turn())

    for replica in (full, good) if gap_comes_first else (good, full):
        replica.sync()

    assert summary(database) == {"a-0": (3, True), "b-0": (3, False)}


def test_a_call_that_sql_refuses_marks_its_rollout_and_can_be_tried_again(
    store, process, monkeypatch
):
    rollout, writer = Rollout("a"), process(store)
    turns = [rollout.unnamed_turn() for _ in range(3)]
    row_of = ingester._exchange_row
    with monkeypatch.context() as patch:
        refused = turns[1].exchange.id
        patch.setattr(
            ingester, "_exchange_row", lambda c: 1 / 0 if c.exchange.id == refused else row_of(c)
        )
        for turn in turns:
            writer.record(turn)
        writer.sync()
    assert summary(store) == {"a-0": (3, True)}

    (kept,) = writer.journal.folder.glob("rejected/*")
    kept.rename(writer.journal.folder / kept.name)
    writer.sync()

    assert summary(store) == {"a-0": (4, True)}


@contextmanager
def limited(kind, soft):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_gaps_outlive_restarts_on_a_disk_with_no_room_for_a_new_file(store, process, monkeypatch):
    first = process(store)
    first.start()
    first.stop()
    real = os.pwrite

    def only_in_place(file, data, offset):
        if offset + len(data) > os.fstat(file).st_size:
            raise OSError(28, "No space left on device")
        return real(file, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", only_in_place)
        for name in "ab":
            full = process(store, max_bytes=1)
            full._gaps.reserve()
            rollout = Rollout(name, 10)
            for _ in range(3):
                assert not full.record(rollout.turn())
            kill(full)

    process(store).sync()

    assert summary(store) == {"a": (0, True), "b": (0, True)}


def test_many_lost_calls_of_one_rollout_take_the_room_of_two(store, process):
    full, turn = process(store, max_bytes=1), Rollout("a", 10).turn()
    full._gaps.reserve()

    for _ in range(100):
        full.record(turn)

    (path,) = full.journal.folder.glob("*.reserve")
    assert len(journal.parse(path.read_bytes())[0]) == 2


def test_gaps_that_format_1_left_are_marked(store, process):
    recorder = process(store)
    recorder.journal.create_folder()
    (path := recorder.journal.folder / "reserve_1.gaps").write_bytes(b"a\nb/run\n" + bytes(9))

    recorder.sync()

    assert summary(store) == {"a": (0, True), "b": (0, True)}
    assert not path.exists()


def test_calls_are_written_and_synced_with_no_descriptor_free(store, process, monkeypatch):
    monkeypatch.setattr(journal, "_SEGMENT_BYTES", 1000)
    rollout, writer = Rollout("a"), process(store)
    writer.record(rollout.turn())
    writer.sync()

    with limited(resource.RLIMIT_NOFILE, 0):
        for _ in range(3):
            assert writer.record(rollout.turn())
            writer.journal.seal()
    writer.sync()

    assert writer.journal.failed_up_to == 0
    assert summary(store) == {"a": (4, False)}


def test_a_rollout_that_is_run_again_after_its_deletion_survives_a_kill(store, process):
    writer = process(store)
    writer.record(Rollout("a").turn())
    writer.sync()
    delete(store, "a")
    again = Rollout("a")
    for _ in range(3):
        writer.record(again.turn())
    kill(writer)

    process(store).sync()

    assert summary(store) == {"a": (3, False)}


def test_on_a_disk_that_turns_read_only_a_lost_call_is_marked(store, process, monkeypatch):
    rollout, writer = Rollout("a", 50), process(store)
    writer.record(rollout.turn())
    refusal = mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    with monkeypatch.context() as disk:
        for owner, name in ((journal, "_write"), (Path, "unlink"), (Journal, "_create_segment")):
            disk.setattr(owner, name, refusal)
        assert not writer.record(rollout.turn())
        writer.sync()
        assert summary(store) == {"a": (1, True)}

    writer.sync()
    assert writer.journal.paths() == []


@pytest.mark.parametrize(("free_mb", "kib"), [(5000, 512), (500, 16_384), (16, 2112), (2, 512)])
def test_a_disk_that_is_filling_up_gives_a_share_to_gaps(store, process, monkeypatch, free_mb, kib):
    monkeypatch.setattr("shutil.disk_usage", lambda _: mock.Mock(free=free_mb << 20))
    writer = process(store)
    writer._gaps.reserve()
    (file,) = writer.journal.folder.glob("*.reserve")
    assert file.stat().st_size == kib << 10
