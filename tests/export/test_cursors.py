from functools import partial

import pytest

from tests.capture_store.test_linking import serve
from tests.support.draws import A, B, draw
from tests.support.exports import index_of, latest, manifest_of, rows_of, runs_in
from tests.support.stored import delete_trajectory
from tests.support.toy import tool_call, user
from tokentape.capture_store import export_cursors
from tokentape.capture_store.export_cursors import Cursor, CursorBusyError
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.records import mark_stale
from tokentape.capture_store.schema import trajectories
from tokentape.cli.output import CommandError
from tokentape.export import run
from tokentape.export.run import ExportRequest
from tokentape.model import clock
from tokentape.proxy.grouping.grouper import Grouper
from tokentape.tokenization.records import build_outlines
from tokentape.worker.builder import Builder, derive
from tokentape.worker.reader import RecordReader

NIGHTLY = "--cursor=nightly"


def names(folder):
    return [row["trajectory_id"] for row in rows_of(folder)]


def export_while(store, meanwhile, tokenize=build_outlines):
    """Export, and call `meanwhile` after the first trajectory."""
    reader = RecordReader(Builder(store.database, partial(derive, store.database, tokenize)))
    request = ExportRequest(str(store.out), cursor="nightly")
    return run.export(reader, request, lambda done, _: done == 1 and meanwhile())


def test_a_cursor_writes_only_what_is_new_or_changed(store):
    for name in "abc":
        store.add(name, draw(*A))
    first = store.export(NIGHTLY)
    assert store.export(NIGHTLY) is None

    store.add("a", draw(*B))
    store.add("b", reward=1.0)
    store.add("d", draw(*A))
    second = store.export(NIGHTLY)

    assert (names(first), names(second)) == (["a", "b", "c"], ["a", "b", "d"])
    assert sorted(store.out.iterdir()) == sorted([first, second])
    found = [(r["trajectory_id"], len(r["token_ids"]), r["reward"]) for r in latest(store.out)]
    assert found == [("a", 11, None), ("b", 6, 1), ("c", 6, None), ("d", 6, None)]
    assert names(store.export("--cursor=another")) == ["a", "b", "c", "d"]


def test_an_unfinished_trajectory_waits_until_it_is_idle(store, monkeypatch):
    store.add("done", draw(*A))
    store.add("open", draw(*A), finished=False)

    first = store.export(NIGHTLY)
    later = clock.now() + 901 * clock.SECOND
    monkeypatch.setattr(clock, "now", lambda: later)

    assert (names(first), manifest_of(first)["counts"]["waiting"]) == (["done"], 1)
    assert store.export(NIGHTLY, "--idle=3600") is None
    assert names(store.export(NIGHTLY)) == ["open"]


def test_an_old_call_that_arrives_late_or_during_a_run_is_not_missed(store):
    oldest, old = draw(*A), draw(*A)
    store.add("a", draw(*A))
    store.add("b", draw(*A))

    def meanwhile():
        store.add("during", old)
        store.add("a", reward=1.0)

    export_while(store, meanwhile)
    store.add("late", oldest)

    assert names(store.export(NIGHTLY)) == ["late", "during", "a"]


def test_a_new_member_changes_the_advantages_of_its_whole_group(store):
    store.add("a", draw(A[0], [20, 2], [21, 2], [22, 2]), run="r", group="g", reward=1.0)
    store.add("b", draw(*A), run="r", group="g", reward=0.0)
    store.add("c", draw(*A), run="other", group="g", reward=9.0)
    first = store.export(NIGHTLY, "--format=trl-grpo")

    store.add("d", draw(*A), run="r", group="g", reward=5.0)
    second = store.export(NIGHTLY, "--format=trl-grpo")

    assert [row["advantage"] for row in rows_of(first)] == [0.5, 0.5, 0.5, -0.5, 0]
    assert names(second) == ["a", "a", "a", "b", "d"]
    assert [row["advantage"] for row in latest(store.out)] == [-1, -1, -1, -2, 0, 3]
    assert store.export(NIGHTLY, "--format=trl-grpo") is None


def test_rows_that_no_longer_hold_are_withdrawn_and_can_come_back(store, monkeypatch):
    monkeypatch.setattr(export_cursors, "_PAGE", 2)
    monkeypatch.setattr(run, "_MARKS_AT_ONCE", 2)
    options = (NIGHTLY, "--min-reward=1", "--max-tokens=6")
    for name in "abcde":
        store.add(name, draw(*A), reward=1.0)
    store.export(*options)

    store.add("a", reward=0.0)
    store.add("b", draw(*B))
    with store.database.writing() as write:
        delete_trajectory(write, "c")
        delete_trajectory(write, "d")
    second = store.export(*options)

    assert [(e["trajectory_id"], e["withdrawn"], e["left_out"]) for e in index_of(second)] == [
        ("b", None, {"too_long": 1}),
        ("a", "filtered", {}),
        ("c", "deleted", {}),
        ("d", "deleted", {}),
    ]
    assert [row["trajectory_id"] for row in latest(store.out)] == ["e"]
    assert store.export(*options) is None
    store.add("a", reward=2.0)
    store.export(*options)
    assert [row["trajectory_id"] for row in latest(store.out)] == ["a", "e"]


def test_a_turn_whose_parent_drains_late_is_withdrawn_once_they_merge(store):
    reply = {"role": "assistant", "tool_calls": [tool_call("call_8f3a2b7c9d1e")]}
    parent = serve(Grouper(), [user("Go")], reply)
    child = serve(Grouper(), [user("Go"), reply, {"role": "tool", "content": "Seen"}], {})
    Ingester(store.database).ingest([child])
    store.export(NIGHTLY, "--idle=0")

    Ingester(store.database).ingest([parent])
    second = store.export(NIGHTLY, "--idle=0")

    assert manifest_of(second)["withdrawn"] == {"merged": 1}
    assert {row["trajectory_id"] for row in latest(store.out)} == {parent.exchange.trajectory_id}
    assert len(latest(store.out)) == 2


def test_a_trajectory_deleted_during_the_run_that_wrote_it_is_withdrawn(store):
    store.add("a", draw(*A))
    store.add("b", draw(*A))

    def delete():
        with store.database.writing() as write:
            delete_trajectory(write, "a")

    export_while(store, delete)

    assert [row["trajectory_id"] for row in latest(store.out)] == ["b"]


def test_records_that_are_built_again_are_written_again_only_if_they_differ(store):
    def unattributed(exchanges):
        records = build_outlines(exchanges)
        records[0].attribution_failure = "another tokenizer"
        return records

    def requeue():
        with store.database.writing() as write:
            mark_stale(write, trajectories.c.id == "a")

    store.add("a", draw(*A))
    store.export(NIGHTLY)

    requeue()
    assert export_while(store, lambda: None).rows == 0
    requeue()
    assert export_while(store, lambda: None, unattributed).rows == 1
    assert [row["attribution_failure"] for row in latest(store.out)] == ["another tokenizer"]


def test_a_second_run_at_once_is_turned_away_and_the_first_is_unharmed(store):
    store.add("a", draw(*A))

    def second_run():
        with pytest.raises(CommandError, match="Another export is running") as refusal:
            store.export(NIGHTLY)
        assert refusal.value.status == 75
        store.export("--cursor=another")

    export_while(store, second_run)

    assert list(map(names, runs_in(store.out))) == [["a"], ["a"]]
    assert store.export(NIGHTLY) is None


def test_a_run_that_has_lost_its_lock_cannot_write_to_the_cursor(database):
    first, second = Cursor(database, "nightly"), Cursor(database, "nightly")
    with first.held():
        first.save([])
    with second.held():
        second.state.pending = {"location": "elsewhere"}
        second.save([])

    with pytest.raises(CursorBusyError):
        first.end_run(published=True)


def test_a_failed_run_leaves_nothing_and_does_not_move_the_cursor(store):
    store.add("a", draw(*A))
    store.add("b", draw(*A, model="judge"))

    with pytest.raises(CommandError, match="Choose one with the model filter"):
        store.export(NIGHTLY, "--format=verl")

    assert list(store.out.iterdir()) == []
    assert names(store.export(NIGHTLY, "--format=verl", "--model=policy")) == ["a"]


def test_a_cursor_keeps_its_settings_and_its_model(sqlite_store):
    sqlite_store.add("a", draw(*A))
    sqlite_store.export(NIGHTLY, "--format=verl")
    sqlite_store.add("b", draw(*A, model="judge"))

    with pytest.raises(CommandError, match='made with format "verl", not "records"'):
        sqlite_store.export(NIGHTLY)
    with pytest.raises(CommandError, match='made with file_type "parquet", not "jsonl"'):
        sqlite_store.export(NIGHTLY, "--format=verl", "--file-type=jsonl")
    with pytest.raises(CommandError, match="made with filters"):
        sqlite_store.export(NIGHTLY, "--format=verl", "--run=r")
    with pytest.raises(CommandError, match="'policy' and 'judge'"):
        sqlite_store.export(NIGHTLY, "--format=verl")


def test_a_run_that_may_repeat_what_its_folder_holds_says_so(sqlite_store, capsys):
    def warning(*options):
        sqlite_store.add("a", draw(*A))
        sqlite_store.export(*options)
        return capsys.readouterr().err

    assert (warning(NIGHTLY), warning(NIGHTLY)) == ("", "")
    assert "also holds 2 earlier exports" in warning()
    assert "also holds 3 earlier exports" in warning("--cursor=another")


def test_a_call_that_was_just_answered_is_in_the_export(store, tape_on_each_db):
    tape_on_each_db.chat([user("Go")], "/t/a")

    assert names(store.export(NIGHTLY, "--idle=0")) == ["a"]
